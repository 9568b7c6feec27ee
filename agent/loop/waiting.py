"""After a merge, one side's routes are in force. The other side's champions contend for them."""

from agent.history.lineage import heads
from agent.history.store import History
from agent.proposers.base import Proposal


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
