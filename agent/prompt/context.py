"""What a proposer may know, and what it is asked for."""

from dataclasses import dataclass, field
from functools import cached_property

from agent.history.record import Entry, Iteration, Purpose
from agent.history.routes import Routes
from agent.prompt.holes import holes
from evaluator import Candidate, Machine, Op, RaceTimes


@dataclass(frozen=True)
class Direction:
    """What one prompt asks for."""

    purpose: Purpose
    parent: int | None = None
    language: str | None = None
    focus: tuple[str, ...] = ()  # workloads
    lane: int = 0  # replies that are written at one time each have their own


@dataclass(frozen=True)
class Context:
    """All that a proposer may know of an op, its history and the machine."""

    op: Op
    machine: Machine
    routes: Routes
    iterations: list[Iteration]  # those that matter now, whole and oldest first: the latest, and possible parents
    sources: dict[int, Candidate]  # theirs
    starts: list[Candidate]
    language: str | None = None  # that the user asks for
    objective: str = "gpu"
    entries: list[Entry] = field(default_factory=list)  # every iteration but the surveys
    lessons: list[Entry] = field(default_factory=list)  # from other ops
    baselines: RaceTimes | None = None
    generated: str = ""
    hint: str = ""
    busy: tuple[Direction, ...] = ()  # what has been asked for, and not yet judged
    prompt_tokens: int = 32_000
    demoted: set[str] = field(default_factory=set)  # the folders of wins that turned out wrong
    no_more_memory: bool = False

    @cached_property
    def holes(self) -> list[str]:
        """Where PyTorch still serves."""
        return holes(self.op.spec, self.routes)

    @property
    def champions(self) -> list[Iteration]:
        """Those that hold the most routes first."""
        held = [route.kernel for route in self.routes.routes]
        return sorted((each for each in self.iterations if each.name in held), key=lambda each: -held.count(each.name))


def speaks(candidate: Candidate, language: str | None) -> bool:
    return language is None or language == candidate.form.asked_as
