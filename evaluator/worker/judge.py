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

from evaluator.channel import Channel
from evaluator.errors import InputError, MachineError
from evaluator.op import Op
from evaluator.records import Examples, Job, Machine, Problem, Race, Sampling, Setup
from evaluator.worker import sanitizer, shipping
from evaluator.worker.evaluation import Evaluating, start_builds
from evaluator.worker.examples import observe
from evaluator.worker.faults import TooLarge
from evaluator.worker.problems import study
from evaluator.worker.race import run_race
from evaluator.worker.session import Session
from evaluator.worker.spec_tests import sample, test_spec
from evaluator.worker.station import Station


def main(channel: Channel, control: socket.socket, root: Path, settings: dict[str, Any]) -> None:
    torch.set_grad_enabled(False)
    station = Station(control, root, settings, say=lambda text: channel.send({"progress": text}))
    while True:
        try:
            request = channel.receive()
        except EOFError:
            return
        try:
            result = serve(station, request["do"], request["about"])
            channel.send({"result": result and result.model_dump()})
        except Exception as error:
            channel.send({"error": explained(error), "users_fault": isinstance(error, InputError)})


def serve(station: Station, what: str, about: Any) -> BaseModel | None:
    if what == "machine":
        return station.machine
    if what == "setup":
        return setup(station)
    if what == "race":
        return run_race(station, Race.model_validate(about))
    if what == "observe":
        return observe(Examples.model_validate(about))
    if what == "test_spec":
        return test_spec(station, Op.model_validate(about))
    if what == "study":
        return study(Problem.model_validate(about), station.machine)
    if what == "sample":
        return sample(station, Sampling.model_validate(about))
    if what == "evaluate":
        return Evaluating(station, Job.model_validate(about)).run()
    if what == "build":
        return shipping.build_for(station, Machine.model_validate(about["machine"]), Job.model_validate(about["job"]))
    if what == "receive":
        shipping.receive(station, shipping.Shipment.model_validate(about))
    else:
        start_builds(station.builds, Job.model_validate(about))
    return None


def explained(error: Exception) -> str:
    if isinstance(error, InputError | MachineError):
        return str(error)
    if isinstance(error, torch.OutOfMemoryError | TooLarge):
        return "the GPU ran out of memory; is another program using it, or is a workload too large for it?"
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return "the disk that holds the temporary folder is full; free some space, or set TMPDIR"
    return f"a fault in the evaluator, not in the candidate:\n{traceback.format_exc(limit=-6)}"


def setup(station: Station) -> Setup:
    with station.locked():
        runner = Session(station, seconds=60, memory_gb=16)
        runner.await_start()
        timer = runner.ask("timer")
        runner.end()
    nvcc = shutil.which("nvcc") or shutil.which("nvcc", path=f"{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/bin")
    tools = {"NVRTC": nvrtc_version(), "nvcc": nvcc, "ninja": shutil.which("ninja")}
    tools |= {"C compiler": shutil.which(os.environ.get("CC", "gcc")), "compute-sanitizer": sanitizer.find()}
    tools |= {"Nsight Compute": sanitizer.find("ncu")}
    return Setup(machine=station.machine, timer=timer, protections=runner.child.protections, tools=tools)


def nvrtc_version() -> str | None:
    try:
        from cuda.bindings import nvrtc

        return "{1}.{2}".format(*nvrtc.nvrtcVersion())
    except (ImportError, RuntimeError):
        return None
