"""The seam between the loop and whatever runs its jobs."""

import abc
from typing import Any, Protocol, Self

from pydantic import BaseModel

from evaluator.spec.op import Op
from evaluator.spec.records import (
    Evaluation,
    Examples,
    Job,
    Machine,
    Observation,
    Problem,
    ProblemInfo,
    Race,
    RaceTimes,
    Sample,
    Samples,
    Sampling,
    Setup,
    SpecTest,
)


class Executor(Protocol):
    """The seam for whatever runs jobs: a job in, an evaluation out."""

    def machine(self) -> Machine: ...

    def prepare(self, job: Job) -> None:
        """A hint that this job comes soon, so that its build may start."""

    def evaluate(self, job: Job) -> Evaluation: ...

    def race(self, race: Race) -> RaceTimes: ...


class JudgeClient(abc.ABC):
    """An executor that puts each question to a judge, with the other questions that a judge answers."""

    known: Machine | None = None
    cards = 1  # how many jobs it can run at once

    @abc.abstractmethod
    def send(self, what: str, about: Any) -> Any:
        """Plain data there, and plain data back."""

    @abc.abstractmethod
    def close(self) -> None: ...

    def ask(self, what: str, about: BaseModel | None = None) -> Any:
        return self.send(what, about and about.model_dump())

    def machine(self) -> Machine:
        self.known = self.known or Machine.model_validate(self.ask("machine"))
        return self.known

    def setup(self) -> Setup:
        return Setup.model_validate(self.ask("setup"))

    def prepare(self, job: Job) -> None:
        self.ask("prepare", job)

    def evaluate(self, job: Job) -> Evaluation:
        return Evaluation.model_validate(self.ask("evaluate", job))

    def race(self, race: Race) -> RaceTimes:
        return RaceTimes.model_validate(self.ask("race", race))

    def observe(self, examples: Examples) -> Observation:
        return Observation.model_validate(self.ask("observe", examples))

    def test_spec(self, op: Op) -> SpecTest:
        return SpecTest.model_validate(self.ask("test_spec", op))

    def study(self, problem: Problem) -> ProblemInfo:
        return ProblemInfo.model_validate(self.ask("study", problem))

    def sample(self, sampling: Sampling) -> list[Sample]:
        return Samples.model_validate(self.ask("sample", sampling)).samples

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
