"""Builds that are made on a machine without a GPU, and sent to the one that runs the job."""

import base64
import functools
import json
from concurrent.futures import Future
from pathlib import Path

from pydantic import BaseModel

from evaluator.candidate import Candidate
from evaluator.records import Job, Machine
from evaluator.worker.builds import Build, Builds, Report
from evaluator.worker.evaluation import start_builds
from evaluator.worker.station import Station

NEEDED = ("*.cubin", "*.json", "*.so", "kernel", "built")
MOST_BYTES = 2**23  # of one build; a larger one is made again where it is needed


class Parcel(BaseModel):
    candidate: Candidate
    reports: dict[str, Report]
    files: dict[str, str]  # in base64, by their paths in the build's output


class Shipment(BaseModel):
    parcels: list[Parcel] = []


@functools.cache
def builds_for(station: Station, machine: str) -> Builds:
    return Builds(station.forks, Machine.model_validate_json(machine))


def build_for(station: Station, machine: Machine, job: Job) -> Shipment:
    """What does not build is left out: the card's own machine then meets the fault, and its word counts."""
    if any(machine.versions[name] != station.machine.versions[name] for name in ("python", "torch", "triton")):
        return Shipment()
    builds, parcels = builds_for(station, machine.model_dump_json()), []
    for candidate, run in zip([job.candidate, *job.champions.values()], start_builds(builds, job), strict=False):
        build = builds.of(candidate)
        if run.exception() is None and (files := packed(build)) is not None:
            reports = {key: run.result() for key, each in build.runs.items() if each is run}
            parcels.append(Parcel(candidate=candidate, reports=reports, files=files))
    return Shipment(parcels=parcels[:4])


def packed(build: Build) -> dict[str, str] | None:
    paths = [path for pattern in NEEDED for path in build.out.glob(f"*/{pattern}")]
    paths = [path for path in paths if path.is_file() and path.resolve() == path]  # a candidate could leave a link
    if sum(path.stat().st_size for path in paths) > MOST_BYTES:
        return None
    return {str(path.relative_to(build.out)): base64.b64encode(path.read_bytes()).decode() for path in paths}


def receive(station: Station, shipment: Shipment) -> None:
    for parcel in shipment.parcels:
        build = station.builds.of(parcel.candidate)
        for name, text in parcel.files.items():
            if not (path := build.out / name).exists() and path.resolve() == path:
                path.parent.mkdir(exist_ok=True)
                path.write_bytes(base64.b64decode(text))
        for group in (build.out / name for name in parcel.files if "/__grp__" in name):
            if group.resolve() == group:
                group.write_bytes(regrouped(group))
        for key, report in parcel.reports.items():
            build.runs[key] = Future()
            build.runs[key].set_result(report)


def regrouped(group: Path) -> bytes:
    """Triton lists a kernel's files by their absolute paths."""
    files = {path.name: str(path) for path in group.parent.iterdir() if not path.name.startswith("__grp__")}
    return json.dumps({"child_paths": files}).encode()
