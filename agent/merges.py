"""After a merge, one side's routes are in force. The other side's champions contend for them."""

from agent.history import History
from agent.proposers.base import Proposal
from agent.record import Entry


def heads(entries: list[Entry]) -> list[Entry]:
    """The changes of routes that no other has followed. Each architecture has one, unless histories were merged."""
    changes = [each for each in entries if each.rerouted]
    followed = {each.after for each in changes}
    for at, each in enumerate(changes):
        if each.after is None:  # an older record, which followed the one before it
            earlier = [other.file for other in changes[:at] if other.arch == each.arch and other.iter < each.iter]
            followed.update(earlier[-1:])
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
