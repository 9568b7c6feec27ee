"""The seam between the loop and whoever has the ideas."""

from dataclasses import dataclass, field
from typing import Any, Protocol, Self

from pydantic import BaseModel

from agent.record import Entry, Iteration, Purpose, Tokens
from agent.reply import ReplyError, parse_reply
from agent.routes import Routes
from evaluator import Candidate, InputError, Machine, Op, Standings, candidate_from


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
    op: Op
    machine: Machine
    routes: Routes
    iterations: list[Iteration]  # those that matter now, whole and oldest first: the latest, and possible parents
    sources: dict[int, Candidate]  # theirs
    starts: list[Candidate]
    language: str | None = None  # that the user asks for
    objective: str = "gpu"
    entries: list[Entry] = field(default_factory=list)  # every iteration
    lessons: list[Entry] = field(default_factory=list)  # from other ops
    baselines: Standings | None = None
    generated: str = ""
    hint: str = ""
    busy: tuple[Direction, ...] = ()  # what has been asked for, and not yet judged
    prompt_tokens: int = 16_000

    @property
    def champions(self) -> list[Iteration]:
        """Those that hold the most routes first."""
        held = [route.kernel for route in self.routes.routes]
        return sorted((each for each in self.iterations if each.name in held), key=lambda each: -held.count(each.name))


class Proposal(BaseModel):
    author: str
    candidate: Candidate | None = None
    problem: str | None = None  # why there is no candidate
    idea: str = ""
    predicted_gain: float | None = None
    parent: int | None = None
    sweep: list[dict[str, Any]] = []  # configurations of the candidate, of which the best is judged
    prompt: str | None = None
    reply: str | None = None
    tokens: Tokens | None = None
    purpose: Purpose | None = None
    tune: bool = False  # sweep a few of its knobs first, if it is right and promising
    again: bool = False  # evaluate it even if it has been seen
    parent_hash: str | None = None
    settles: str | None = None

    def answering(self, context: Context, direction: Direction) -> Self:
        source = context.sources.get(direction.parent or 0)
        asked = {"parent": direction.parent, "parent_hash": source and source.hash, "purpose": direction.purpose}
        return self.model_copy(update=asked)


class Proposer(Protocol):
    def propose(self, context: Context) -> list[Proposal]:
        """An empty list ends the run."""


def from_reply(text: str, author: str) -> Proposal:
    try:
        reply = parse_reply(text)
        candidate = candidate_from(reply.files)
    except (ReplyError, InputError) as error:
        return Proposal(author=author, problem=str(error), reply=text)
    return Proposal(
        author=author, candidate=candidate, idea=reply.idea, predicted_gain=reply.predicted_gain, reply=text, tune=True
    )


def from_sources(candidate: Candidate, author: str) -> Proposal:
    """The main file's docstring serves as the idea."""
    text = candidate.files[candidate.main]
    idea = text.split('"""')[1] if text.startswith('"""') else ""
    return Proposal(author=author, candidate=candidate, idea=" ".join(idea.split()))
