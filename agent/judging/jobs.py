"""The jobs that the commands hand to an executor, for one op against its champions."""

import itertools
import secrets
import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool
from typing import Any, TypeVar

from agent.history.routes import Routes
from agent.history.store import History
from agent.workspace import Settings
from evaluator import Candidate, Contest, Evaluation, Executor, Job, Op, Point, between, distance

Item = TypeVar("Item")
Result = TypeVar("Result")
AHEAD = 8  # builds that may be asked for before their turn


def side_by_side(executor: Executor, work: Callable[[Item], Result], items: list[Item]) -> Iterator[Result]:
    """In order, with twice as many under way as there are cards, so that none waits for a build."""
    if (cards := getattr(executor, "cards", 1)) == 1:
        yield from map(work, items)
        return
    with ThreadPool(2 * cards) as threads:  # unlike an executor's, its threads do not hold up an exit
        yield from threads.imap(work, items)


def in_turn(executor: Executor, jobs: list[Job]) -> Iterator[Evaluation]:
    """In order. With one card, the next are compiled on spare cores meanwhile."""
    if getattr(executor, "cards", 1) > 1:
        yield from side_by_side(executor, executor.evaluate, jobs)
        return
    for job in jobs[:AHEAD]:
        executor.prepare(job)
    for job, later in itertools.zip_longest(jobs, jobs[AHEAD:]):
        yield executor.evaluate(job)
        if later:
            executor.prepare(later)


def fresh_seed() -> int:
    return secrets.randbits(31)


def replay(op: str, path: str, seed: int, sanitize: bool = False) -> str:
    return f"Replay: agent eval --op {op} {shlex.quote(path)} --seed {seed}" + (" --sanitize" if sanitize else "")


@dataclass
class Jobs:
    """Makes the jobs that set a candidate against one op's champions."""

    op: Op
    routes: Routes
    history: History
    settings: Settings

    def job(self, candidate: Candidate, points: list[Point], **options: Any) -> Job:
        contests = [Contest(point=point, champion=self.routes.champion(self.op.spec, point)) for point in points]
        champions = {
            name: self.history.sources(kernel.folder, kernel.entry, kernel.source_hash)
            for name, kernel in self.routes.kernels.items()
            if any(contest.champion == name for contest in contests)
        }
        limits: dict[str, Any] = self.settings.model_dump(include={"objective", "timeout", "memory_gb"}) | {
            "seed": fresh_seed()
        }
        return Job(op=self.op, candidate=candidate, contests=contests, champions=champions, **limits | options)

    def first(self, candidate: Candidate, **options: Any) -> Job:
        return self.job(candidate, self.op.spec.points, diagnose=options.get("check", True), **options)

    def second(self, candidate: Candidate, workloads: list[str]) -> Job:
        """A fresh measurement of the workloads that it seemed to win, and of the sizes half-way to their neighbours."""
        points = [point for point in self.op.spec.points if self.op.spec.label(point) in workloads]
        return self.job(candidate, points + self.beside(workloads), check=False)

    def clearance(self, candidate: Candidate) -> Job:
        smallest = min(self.op.spec.points, key=self.op.spec.elements)
        return self.job(candidate, [smallest], probe=True, sanitize=True)

    def beside(self, workloads: list[str]) -> list[Point]:
        """The half-way points that lie next to one of these workloads."""
        spec = self.op.spec

        def neighbours(half: Point) -> list[Point]:
            alike = [point for point in spec.points if distance(spec.signature, half, point)[0] == 0]
            below = [point for point in alike if spec.elements(point) <= spec.elements(half)]
            above = [point for point in alike if spec.elements(point) > spec.elements(half)]
            return sorted(below, key=spec.elements)[-1:] + sorted(above, key=spec.elements)[:1]

        return [half for half in between(spec) if any(spec.label(point) in workloads for point in neighbours(half))]
