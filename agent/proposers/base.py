"""The seam between the loop and whoever has the ideas."""

from typing import Any, Protocol, Self

from pydantic import BaseModel

from agent.history.record import Purpose, Tokens
from agent.prompt.context import Context, Direction
from agent.proposers.reply import ReplyError, parse_reply
from evaluator import Candidate, InputError, candidate_from


class Proposal(BaseModel):
    """A candidate with its idea and its origin; or a reply that held none."""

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
    """The seam for whoever has the ideas: a context in, proposals out."""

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
