"""The candidates that wait for a GPU, and are judged before anything new is asked for."""

from collections.abc import Callable, Iterator

from agent.history.lineage import heads
from agent.history.record import Iteration
from agent.history.store import History
from agent.judging.knobs import family
from agent.library.routes import all_routes
from agent.prompt import context
from agent.proposers import tuner
from agent.proposers.base import Proposal
from agent.workspace import Workspace
from evaluator import Candidate, Machine, Op


def waiting(
    workspace: Workspace,
    op: Op,
    history: History,
    machine: Machine,
    language: str | None,
    compiles: Callable[[Candidate], bool] = lambda candidate: True,
) -> list[Proposal]:
    """Champions from a merge or an earlier spec, and what was logged without a GPU.

    Until something else has won on this architecture, also the other ones' champions and the starting candidates.
    """
    if not machine.gpu:
        return []
    iterations, promoted = history.entries(), all_routes(workspace, op.name).get(machine.arch)
    folders = {kernel.folder for kernel in promoted.kernels.values()} if promoted else set()
    here = [each for each in iterations if each.gpu and (each.arch, each.spec_hash) == (machine.arch, op.hash)]
    again = [each for each in iterations if each.rerouted and each.folder in folders]
    timed_once = {each.source_hash for each in iterations if each.gpu}
    timed_once |= {each.parent_hash for each in iterations if each.gpu and each.swept}  # under other knobs
    again += [each for each in iterations if each.verdict == "UNTIMED" and each.source_hash not in timed_once]
    proposals = [
        Proposal(
            **each.model_dump(include={"author", "idea", "predicted_gain"}),
            candidate=history.candidate(each),
            parent=each.iter,
            parent_hash=each.source_hash,
            tune=each.verdict == "UNTIMED" and history.whole(each).reply is not None,
        )
        for each in again
    ]
    proposals += differentiable(workspace, op) if op.training else []
    judged = {each.source_hash for each in here}
    elsewhere = list(champions_elsewhere(workspace, op, history, machine.arch))
    starts = [*elsewhere, *map(tuner.starting, workspace.starts(op.name))]
    families = {family(each.candidate) for each in starts if each.candidate}
    if all(each.family in families for each in here if each.verdict == "WIN"):
        swept = {each.family for each in here if each.swept}  # and logged under the knobs that were best
        judged |= {each.candidate.hash for each in elsewhere if each.candidate and family(each.candidate) in swept}
        starts = [each for each in starts if each.candidate and context.speaks(each.candidate, language)]
        proposals += fitting(starts, judged, compiles)
    unjudged: dict[str, Proposal] = {}
    for each in proposals:
        if each.candidate and each.candidate.hash not in judged:
            unjudged.setdefault(each.candidate.hash, each)
    return contenders(history, machine.arch) + list(unjudged.values())


def differentiable(workspace: Workspace, op: Op) -> Iterator[Proposal]:
    """The candidates for inference whose backward was right too."""
    history = History(workspace, op.folder)
    for each in history.where(status="passed", spec_hash=workspace.op(op.folder).hash):
        if (whole := history.whole(each)).evaluation and whole.evaluation.has_backward:
            yield for_training(whole, history)


def for_training(iteration: Iteration, history: History) -> Proposal:
    return Proposal(author=iteration.author, idea=iteration.idea, candidate=history.candidate(iteration))


def champions_elsewhere(workspace: Workspace, op: Op, history: History, arch: str) -> Iterator[Proposal]:
    """Their knobs were chosen on another card, so a few are tried."""
    for other, routes in all_routes(workspace, op.name).items():
        for kernel in routes.kernels.values() if other != arch else ():
            if won := history.find(kernel.iter, kernel.source_hash):
                yield Proposal(
                    author=won.author,
                    idea=f"A champion on {other}. {won.idea}",
                    candidate=history.candidate(won),
                    parent=kernel.iter,
                    parent_hash=kernel.source_hash,
                    tune=True,
                )


def fitting(starts: list[Proposal], judged: set[str | None], compiles: Callable[[Candidate], bool]) -> list[Proposal]:
    """Those that compile for this card. If none does they all get their verdicts, for a model to start from."""
    if len(starts) < 2:
        return starts
    return [
        each for each in starts if each.candidate and (each.candidate.hash in judged or compiles(each.candidate))
    ] or starts


def contenders(history: History, arch: str | None = None) -> list[Proposal]:
    """After a merge, one side's routes are in force. The other side's champions contend for them."""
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
