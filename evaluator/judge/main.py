"""The judge: it holds the references and the expected results, and never runs a candidate's code."""

import errno
import os
import shutil
import socket
import traceback
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel

from evaluator.judge import remote_builds
from evaluator.judge.evaluation import start_builds
from evaluator.judge.examples import observe
from evaluator.judge.node import Node
from evaluator.judge.problems import study
from evaluator.judge.race import run_race
from evaluator.judge.session import Session
from evaluator.judge.spec_tests import sample, test_spec
from evaluator.judge.training import evaluate, judged_job, judged_race
from evaluator.shared import nvidia_tools
from evaluator.shared.channel import Channel
from evaluator.shared.faults import TooLarge
from evaluator.spec.errors import InputError, MachineError
from evaluator.spec.op import Op
from evaluator.spec.records import Examples, Job, Machine, Problem, Race, Sampling, Setup


def serve_jobs(channel: Channel, control: socket.socket, root: Path, settings: dict[str, Any]) -> None:
    torch.set_grad_enabled(False)
    node = Node(control, root, settings, say=lambda text: channel.send({"progress": text}))
    while True:
        try:
            request = channel.receive()
        except EOFError:
            return
        try:
            result = serve(node, request["do"], request["about"])
            channel.send({"result": result and result.model_dump()})
        except Exception as error:
            channel.send({"error": explained(error), "users_fault": isinstance(error, InputError)})


def serve(node: Node, what: str, about: Any) -> BaseModel | None:
    if what == "machine":
        return node.machine
    if what == "setup":
        return setup(node)
    if what == "race":
        return run_race(node, judged_race(node, Race.model_validate(about)))
    if what == "observe":
        return observe(Examples.model_validate(about))
    if what == "test_spec":
        return test_spec(node, node.judged(Op.model_validate(about)))
    if what == "study":
        return study(Problem.model_validate(about), node.machine)
    if what == "sample":
        return sample(node, Sampling.model_validate(about))
    if what == "evaluate":
        return evaluate(node, Job.model_validate(about))
    if what == "build":
        job = judged_job(node, Job.model_validate(about["job"]))
        return remote_builds.build_for(node, Machine.model_validate(about["machine"]), job)
    if what == "receive":
        remote_builds.receive(node, remote_builds.PackedBuilds.model_validate(about))
    else:
        start_builds(node.builds, judged_job(node, Job.model_validate(about)))
    return None


def explained(error: Exception) -> str:
    if isinstance(error, InputError | MachineError):
        return str(error)
    if isinstance(error, torch.OutOfMemoryError | TooLarge):
        return "the GPU ran out of memory; is another program using it, or is a workload too large for it?"
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return "the disk that holds the temporary folder is full; free some space, or set TMPDIR"
    return f"a fault in the evaluator, not in the candidate:\n{traceback.format_exc(limit=-6)}"


def setup(node: Node) -> Setup:
    with node.locked():
        runner = Session(node, seconds=60, memory_gb=16)
        runner.await_start()
        timer = runner.ask("timer")
        runner.end()
    nvcc = shutil.which("nvcc") or shutil.which("nvcc", path=f"{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/bin")
    tools = {"NVRTC": nvrtc_version(), "nvcc": nvcc, "ninja": shutil.which("ninja")}
    tools |= {"C compiler": shutil.which(os.environ.get("CC", "gcc")), "compute-sanitizer": nvidia_tools.find()}
    tools |= {"Nsight Compute": nvidia_tools.find("ncu")}
    return Setup(machine=node.machine, timer=timer, protections=runner.child.protections, tools=tools)


def nvrtc_version() -> str | None:
    try:
        from cuda.bindings import nvrtc

        return "{1}.{2}".format(*nvrtc.nvrtcVersion())
    except (ImportError, RuntimeError):
        return None
