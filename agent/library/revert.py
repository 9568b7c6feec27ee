"""Brings an earlier champion back, as a new iteration."""

from agent.history.lineage import preceding
from agent.history.pages import commit_message
from agent.history.record import Entry, Iteration
from agent.history.routes import no_routes
from agent.history.store import History
from agent.library import manifest, promote
from agent.library.routes import all_routes
from agent.vcs.commit import Committer
from agent.workspace import Workspace
from evaluator import InputError, Op


def revert(workspace: Workspace, op: Op, arch: str, to: int | str | None, reason: str, author: str) -> Iteration:
    """`to` names the win whose routes come back; 0 is PyTorch, and None is the champion before the present one."""
    history, committer = History(workspace, op.name), Committer(workspace.root)
    with committer.locked():
        manifest.refuse_to_overwrite_edits(workspace, op.name)
        changes = history.where(rerouted=True, arch=arch)
        if not changes:
            raise InputError(f"nothing of {op.name} has been promoted for {arch}; --arch names another architecture")
        last = history.whole(changes[-1])
        win = win_before(history, changes, last) if to is None else named_win(history, changes, to)
        name, routes = (win.name, win.routes) if win else ("PyTorch", no_routes(op))
        assert routes
        if win and routes.spec_hash != op.hash:
            raise InputError(f"{name} was judged under another spec; submit candidates/{op.name}/{win.folder}")
        if routes.kernels == (last.routes and last.routes.kernels):
            raise InputError(f"{name} is what runs already; there is nothing to revert")
        iteration = Iteration(
            op=op.name,
            iter=0,
            verdict="REVERTED",
            status="passed",
            reason=f"The routes of {name} are back, in place of those of {last.name}.",
            idea=reason,
            author=author,
            parent=last.iter,
            spec_hash=op.hash,
            arch=arch,
            routes=routes,
            restores=win.iter if win else 0,
        )
        history.enter(iteration, reroutes=True)
        kernels = promote.promotion(workspace, op, all_routes(workspace, op.name) | {arch: routes}, {})
        committer.commit(history.files(iteration, None, kernels), commit_message(iteration))
    return iteration


def named_win(history: History, changes: list[Entry], name: int | str) -> Iteration | None:
    if str(name) == "0":
        return None
    found, wins = history.named(name), [each for each in changes if each.verdict == "WIN"]
    if not any(each.file == found.file for each in wins):
        numbers = ", ".join(dict.fromkeys(str(each.iter) for each in wins))
        raise InputError(f"{found.name} was no win on {changes[0].arch}; --to takes {numbers}, or 0 for PyTorch")
    return found


def win_before(history: History, changes: list[Entry], last: Iteration) -> Iteration | None:
    """The win whose routes were in force when the present routes first won."""
    present = origin(history, last)
    earlier = present and preceding(changes, present)
    return origin(history, history.record(earlier)) if earlier else None


def origin(history: History, change: Iteration) -> Iteration | None:
    """The win that first had these routes. None is PyTorch."""
    if change.restores is None:
        return change
    namesakes = map(history.record, history.numbered(change.restores) if change.restores else [])
    return next((each for each in namesakes if each.routes == change.routes), None)
