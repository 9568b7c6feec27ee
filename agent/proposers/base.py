"""The seam between the loop and whoever has the ideas."""

from dataclasses import dataclass
from typing import Any, Protocol

from pydantic import BaseModel

from agent.record import Iteration, Tokens
from agent.reply import ReplyError, parse_reply
from agent.routes import Routes
from evaluator import Candidate, InputError, Machine, Op, candidate_from


@dataclass(frozen=True)
class Context:
    op: Op
    machine: Machine
    routes: Routes
    iterations: list[Iteration]  # oldest first
    sources: dict[int, Candidate]  # of the champions and of the latest iterations
    starts: list[Candidate]
    language: str | None = None  # that the user asks for
    objective: str = "gpu"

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
        author=author, candidate=candidate, idea=reply.idea, predicted_gain=reply.predicted_gain, reply=text
    )


def from_sources(candidate: Candidate, author: str) -> Proposal:
    """The main file's docstring serves as the idea."""
    text = candidate.files[candidate.main]
    idea = text.split('"""')[1] if text.startswith('"""') else ""
    return Proposal(author=author, candidate=candidate, idea=" ".join(idea.split()))
