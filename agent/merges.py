"""After a merge, one side's routes are in force. The other side's champions contend for them."""

from agent.history import History
from agent.proposers.base import Proposal
from agent.record import Entry, Summary


def preceding(changes: list[Entry], change: Summary) -> str:
    """The record whose routes this change found in force, or "" for none."""
    if change.after is not None:
        return change.after
    earlier = [each.file for each in changes if each.arch == change.arch and each.iter < change.iter]
    return earlier[-1] if earlier else ""  # an older record, which followed the one before it


def heads(entries: list[Entry]) -> list[Entry]:
    """The changes of routes that no other has followed. Each architecture has one, unless histories were merged."""
    changes = [each for each in entries if each.rerouted]
    followed = {preceding(changes, each) for each in changes}
    return [each for each in changes if each.file not in followed]


def contenders(history: History, arch: str | None = None) -> list[Proposal]:
    entries, latest = history.entries(), history.latest_routes()
    settled, proposals = {(each.settles, each.source_hash) for each in entries if each.verdict != "UNTIMED"}, []
    for head in (each for each in heads(entries) if each != latest[each.arch] and arch in (None, each.arch)):
        theirs, ours = history.whole(head).routes, history.whole(latest[head.arch]).routes
        assert theirs and ours
        running = {kernel.source_hash for kernel in ours.kernels.values()}
        proposals += [
            Proposal(
                author=(won := history.get(kernel.iter, kernel.source_hash)).author,
                idea=f"A champion from the other side of a merge. {won.idea}",
                candidate=history.candidate(won),
                parent=kernel.iter,
                parent_hash=kernel.source_hash,
                again=True,
                settles=head.file,
            )
            for kernel in theirs.kernels.values()
            if (head.file, kernel.source_hash) not in settled and kernel.source_hash not in running
        ]
    return proposals
