"""Looking after what is promoted: verify it, restore it, revert it."""

from collections.abc import Iterator
from dataclasses import dataclass

from agent import promote
from agent.commit import Committer
from agent.history import History
from agent.jobs import Jobs, replay
from agent.merges import preceding
from agent.pages import commit_message
from agent.record import Entry, Iteration
from agent.routes import Routes, all_routes, no_routes
from agent.workspace import Workspace
from evaluator import Executor, InputError, Op


@dataclass
class Finding:
    op: str
    subject: str
    status: str
    reason: str = ""

    @property
    def failed(self) -> bool:
        return self.status not in ("passed", "unchecked")


def recorded_routes(history: History) -> dict[str, Routes]:
    latest = history.latest_routes()
    return {arch: routes for arch, each in latest.items() if (routes := history.whole(each).routes)}


def has_promotions(workspace: Workspace, op: str) -> bool:
    return workspace.kernels(op).is_dir() or bool(recorded_routes(History(workspace, op)))


def verify(workspace: Workspace, op: Op, executor: Executor) -> Iterator[Finding]:
    yield verify_files(workspace, op)
    yield from verify_kernels(workspace, op, executor)


def verify_files(workspace: Workspace, op: Op) -> Finding:
    try:
        problems = promote.edits(workspace, op.name)
        if not problems and all_routes(workspace, op.name) != recorded_routes(History(workspace, op.name)):
            problems = [f"the routes in kernels/{op.name} are not those that the history ends with"]
    except InputError as error:
        return Finding(op.name, "files", "edited", str(error))
    if problems:
        return Finding(
            op.name, "files", "edited", f"{'; '.join(problems)}. `agent verify --op {op.name} --restore` undoes that"
        )
    return Finding(op.name, "files", "passed")


def verify_kernels(workspace: Workspace, op: Op, executor: Executor) -> Iterator[Finding]:
    """Judge each kernel of this machine's architecture again, under the spec as it is now."""
    history, arch = History(workspace, op.name), executor.machine().arch
    recorded = recorded_routes(history)
    for other in recorded.keys() - {arch}:
        yield Finding(op.name, other, "unchecked", f"this machine judges for {arch}")
    jobs = Jobs(op, no_routes(op), history, workspace.settings)
    for name, kernel in recorded[arch].kernels.items() if arch in recorded else ():
        found = executor.evaluate(jobs.clearance(history.sources(kernel.folder, kernel.entry, kernel.source_hash)))
        status, reason = str(found.status), found.reason
        if found.rejected:
            reason += "\n" + replay(op.name, f"candidates/{op.name}/{kernel.folder}", found.seed, sanitize=True)
        elif unguarded := [limit for limit in found.limits if limit not in kernel.guards]:
            status, reason = (
                "unguarded",
                f"it now has limits that the entry point does not guard: {', '.join(unguarded)}",
            )
        elif recorded[arch].spec_hash != op.hash:
            reason = f"the spec has changed; `agent iterate --op {op.name}` on a GPU promotes under the new one"
        yield Finding(op.name, name, status, reason)


def restore(workspace: Workspace, op: Op) -> None:
    """Write kernels/<op>/ again from the history, with this release's entry point and helpers."""
    committer = Committer(workspace.root)
    with committer.locked():
        archs = recorded_routes(History(workspace, op.name))
        if not any(routes.spec_hash == op.hash for routes in archs.values()):
            raise InputError(
                f"nothing has been promoted under the present spec of {op.name}. "
                f"Use `git restore kernels/{op.name}`, or run `agent iterate --op {op.name}` on a GPU"
            )
        files = promote.promotion(workspace, op, archs, {}, everything=True)
        committer.commit(files, f"{op.name}: write the promoted kernels again from the history")


def revert(workspace: Workspace, op: Op, arch: str, to: int | str | None, reason: str, author: str) -> Iteration:
    """`to` names the win whose routes come back; 0 is PyTorch, and None is the champion before the present one."""
    history, committer = History(workspace, op.name), Committer(workspace.root)
    with committer.locked():
        promote.refuse_to_overwrite_edits(workspace, op.name)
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
