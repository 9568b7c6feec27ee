"""Builds that are made on a machine without a GPU, and sent to the one that runs the job."""

import base64
import functools
import json
from concurrent.futures import Future
from pathlib import Path

from pydantic import BaseModel

from evaluator.judge.builds import Build, Builds, Report
from evaluator.judge.evaluation import start_builds
from evaluator.judge.node import Node
from evaluator.spec.candidate import Candidate
from evaluator.spec.records import Job, Machine

NEEDED = ("*.cubin", "*.json", "*.so", "kernel", "built")
MOST_BYTES = 2**23  # of one build; a larger one is made again where it is needed


class PackedBuild(BaseModel):
    """One candidate's build, as data that can travel."""

    candidate: Candidate
    reports: dict[str, Report]
    files: dict[str, str]  # in base64, by their paths in the build's output


class PackedBuilds(BaseModel):
    """The builds of a job's candidate and champions."""

    builds_sent: list[PackedBuild] = []


@functools.cache
def builds_for(node: Node, machine: str) -> Builds:
    return Builds(node.forks, Machine.model_validate_json(machine))


def build_for(node: Node, machine: Machine, job: Job) -> PackedBuilds:
    """What does not build is left out: the card's own machine then meets the fault, and its word counts."""
    if any(machine.versions[name] != node.machine.versions[name] for name in ("python", "torch", "triton")):
        return PackedBuilds()
    builds, builds_sent = builds_for(node, machine.model_dump_json()), []
    for candidate, run in zip([job.candidate, *job.champions.values()], start_builds(builds, job), strict=False):
        build = builds.of(candidate)
        if run.exception() is None and (files := packed(build)) is not None:
            reports = {key: run.result() for key, each in build.runs.items() if each is run}
            builds_sent.append(PackedBuild(candidate=candidate, reports=reports, files=files))
    return PackedBuilds(builds_sent=builds_sent[:4])


def packed(build: Build) -> dict[str, str] | None:
    paths = [path for pattern in NEEDED for path in build.out.glob(f"*/{pattern}")]
    paths = [path for path in paths if path.is_file() and path.resolve() == path]  # a candidate could leave a link
    if sum(path.stat().st_size for path in paths) > MOST_BYTES:
        return None
    return {str(path.relative_to(build.out)): base64.b64encode(path.read_bytes()).decode() for path in paths}


def receive(node: Node, packed_builds: PackedBuilds) -> None:
    for received in packed_builds.builds_sent:
        build = node.builds.of(received.candidate)
        for name, text in received.files.items():
            if not (path := build.out / name).exists() and path.resolve() == path:
                path.parent.mkdir(exist_ok=True)
                path.write_bytes(base64.b64decode(text))
        for group in (build.out / name for name in received.files if "/__grp__" in name):
            if group.resolve() == group:
                group.write_bytes(regrouped(group))
        for key, report in received.reports.items():
            build.runs[key] = Future()
            build.runs[key].set_result(report)


def regrouped(group: Path) -> bytes:
    """Triton lists a kernel's files by their absolute paths."""
    files = {path.name: str(path) for path in group.parent.iterdir() if not path.name.startswith("__grp__")}
    return json.dumps({"child_paths": files}).encode()
