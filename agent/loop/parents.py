"""Finds the parent of a candidate that came from outside the loop."""

from agent.prompt.context import Context
from agent.prompt.direction import direct
from agent.proposers.base import Proposal
from evaluator import Candidate

LEAST_SHARED = 0.6  # of two sources' lines, for one to count as an edit of the other


def with_parent(proposal: Proposal, context: Context) -> Proposal:
    """A reply answers the context's prompt. Bare sources descend only from an iteration that they are an edit of."""
    if proposal.reply is not None or proposal.candidate is None:
        return proposal.answering(context, direct(context))
    ours = telling_lines(proposal.candidate)

    def shared(number: int) -> float:
        theirs = telling_lines(context.sources[number])
        return 2 * len(ours & theirs) / max(len(ours) + len(theirs), 1)

    closest = max(reversed(context.sources), key=shared, default=None)
    if closest is None or shared(closest) < LEAST_SHARED:
        return proposal
    return proposal.model_copy(update={"parent": closest, "parent_hash": context.sources[closest].hash})


def telling_lines(candidate: Candidate) -> set[str]:
    """Without those that any two kernels have in common."""
    lines = {line.strip() for text in candidate.files.values() for line in text.splitlines()}
    usual = ("import ", "from ", "@", "#", "//", "def run(", "return ")
    return {line for line in lines if len(line) > 8 and not line.startswith(usual)}
