"""The judge's pool of builds, which run on spare cores while the GPU is busy."""

import hashlib
import os
import shutil
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from evaluator.judge.child import Child, Forks
from evaluator.shared.faults import Rejected
from evaluator.shared.inputs import arguments
from evaluator.shared.messages import Launch
from evaluator.spec.candidate import Candidate
from evaluator.spec.cases import Case
from evaluator.spec.records import Compiled, Job, Machine

KEPT_BUILDS = 64
EXTENSION_SECONDS = 900


class Report(BaseModel):
    """What a builder compiled, and what it could not."""

    compiled: list[Compiled] = []
    launches: dict[str, list[Launch]] = {}
    errors: list[str] = []
    raised: int = 0  # calls in which the launcher raised
    cause: str = ""  # of the first of those
    idle: int = 0  # calls that returned without a launch


@dataclass
class Build:
    """One candidate's folder of sources and binaries, and the builders that were run on it."""

    folder: Path
    runs: dict[str, Future[Report]] = field(default_factory=dict)

    @property
    def sources(self) -> Path:
        return self.folder / "sources"

    @property
    def out(self) -> Path:
        return self.folder / "out"


def was_cut_short(run: Future[Report]) -> bool:
    """By a full disk or a kill, say, which the next attempt need not meet."""
    error = run.exception() if run.done() else None
    return error.status == "crashed" if isinstance(error, Rejected) else error is not None


class Builds:
    """Starts builders, and keeps their latest results."""

    def __init__(self, forks: Forks, machine: Machine) -> None:
        self.forks, self.machine = forks, machine
        self.pool = ThreadPoolExecutor(max(1, len(os.sched_getaffinity(0)) // 4))
        self.reader = ThreadPoolExecutor(1)
        self.kept: OrderedDict[str, Build] = OrderedDict()

    def of(self, candidate: Candidate) -> Build:
        if (key := candidate.hash) not in self.kept:
            build = Build(self.forks.root / f"build-{key}")
            build.out.mkdir(parents=True, exist_ok=True)
            candidate.write(build.sources)
            self.kept[key] = build
        self.kept.move_to_end(key)
        if len(self.kept) > KEPT_BUILDS:
            shutil.rmtree(self.kept.popitem(last=False)[1].folder, ignore_errors=True)
        return self.kept[key]

    def start(self, candidate: Candidate, job: Job, cases: list[Case], studied: bool = False) -> Future[Report]:
        """Compile what these cases will launch, unless that has been asked for. `studied` reads the workloads' code."""
        spec, build = job.op.spec, self.of(candidate)

        def call(case: Case) -> list[Any]:
            point = case.point
            shapes = {
                name: {"shape": spec.shape(name, point), "dtype": spec.dtype(name, point)}
                | {"strides": spec.strides(name, point)}
                for name in spec.given(point)
            }
            return arguments(spec, case, shapes)

        points = spec.points if self.machine.gpu else [max(spec.points, key=spec.elements)]  # where nothing is timed
        workloads = {spec.label(point): call(Case(point)) for point in points if studied}
        others = {repr(each): each for each in map(call, cases) if each not in workloads.values()}
        distinct = [*workloads.values(), *others.values()]
        calls = None if candidate.form.built_on_load else distinct
        key = "" if calls is None else hashlib.sha256(repr((calls, job.timeout, studied)).encode()).hexdigest()
        if key not in build.runs or was_cut_short(build.runs[key]):
            build.runs[key] = self.pool.submit(self.run, candidate, build, job, calls, list(workloads))
        return build.runs[key]

    def run(
        self, candidate: Candidate, build: Build, job: Job, calls: list[list[Any]] | None, labels: list[str]
    ) -> Report:
        seconds = max(job.timeout, EXTENSION_SECONDS) if candidate.form.built_on_load else job.timeout
        child = Child(self.forks, "builder", seconds, job.memory_gb, writable=[build.out])
        try:
            places: dict[str, Any] = {"folder": str(build.sources), "entry": candidate.entry, "out": str(build.out)}
            places["constants"] = [*job.op.spec.constants.values()]
            report = Report.model_validate(
                child.ask("build", **places, machine=self.machine.model_dump(), calls=calls, labels=labels)
            )
            child.check_disk()
            return report
        except ValidationError:
            raise Rejected("rule_broken", "the candidate wrote to the evaluator's channel") from None
        finally:
            child.end()

    def read(self, job: Job, report: Report) -> Future[dict[str, list[Compiled]]]:
        """Each workload's launches, with their instructions if the disassembler gives them."""
        out, binaries = (
            self.of(job.candidate).out,
            {each.binary for found in report.launches.values() for each in found},
        )

        def launches(read: dict[str, Any]) -> dict[str, list[Compiled]]:
            return {
                label: [
                    Compiled(**each.model_dump() | read.get(each.binary, {}).get(each.symbol, {})) for each in found
                ]
                for label, found in report.launches.items()
                if found
            }

        def disassembled() -> dict[str, list[Compiled]]:
            if not binaries:
                return {}
            child = Child(self.forks, "disassembler", job.timeout, job.memory_gb)
            try:
                return launches(child.ask("disassemble", out=str(out), binaries=sorted(binaries)))
            except Rejected:
                return launches({})
            finally:
                child.end()

        return self.reader.submit(disassembled)
