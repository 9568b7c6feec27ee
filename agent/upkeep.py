"""Looking after what is promoted: verify it, restore it, revert it."""

from collections.abc import Iterator
from dataclasses import dataclass

from agent import promote
from agent.commit import Committer
from agent.history import History
from agent.jobs import Jobs, replay
from agent.pages import commit_message
from agent.record import Iteration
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


def revert(workspace: Workspace, op: Op, arch: str, to: int | None, reason: str, author: str) -> Iteration:
    """`to` is the iteration whose routes come back; 0 is PyTorch, and None is the champion before the present one."""
    history, committer = History(workspace, op.name), Committer(workspace.root)
    with committer.locked():
        promote.refuse_to_overwrite_edits(workspace, op.name)
        states = {each.iter: history.whole(each) for each in history.entries() if each.rerouted and each.arch == arch}
        if not states:
            raise InputError(f"nothing of {op.name} has been promoted for {arch}; --arch names another architecture")
        last = states[max(states)]
        to = before(states, last) if to is None else to
        wins = [number for number, each in states.items() if each.verdict == "WIN"]
        if to and to not in wins:
            raise InputError(
                f"iter-{to} was no win on {arch}; --to takes {', '.join(map(str, wins))}, or 0 for PyTorch"
            )
        routes = states[to].routes if to else no_routes(op)
        assert routes
        if routes.spec_hash != op.hash:
            raise InputError(
                f"iter-{to} was judged under another spec; submit candidates/{op.name}/{states[to].folder}"
            )
        if routes.kernels == (last.routes and last.routes.kernels):
            raise InputError(f"{f'iter-{to}' if to else 'PyTorch'} is what runs already; there is nothing to revert")
        iteration = Iteration(
            op=op.name,
            iter=0,
            verdict="REVERTED",
            status="passed",
            reason=f"The routes of {f'iter-{to}' if to else 'PyTorch'} are back, in place of those of {last.name}.",
            idea=reason,
            author=author,
            parent=last.iter,
            spec_hash=op.hash,
            arch=arch,
            routes=routes,
            restores=to,
        )
        history.enter(iteration, reroutes=True)
        kernels = promote.promotion(workspace, op, all_routes(workspace, op.name) | {arch: routes}, {})
        committer.commit(history.files(iteration, None, kernels), commit_message(iteration))
    return iteration


def before(states: dict[int, Iteration], last: Iteration) -> int:
    """The win whose routes were in force when the present routes first won."""
    origin = last.iter if last.restores is None else last.restores
    earlier = [each for number, each in states.items() if number < origin]
    return 0 if not earlier else earlier[-1].iter if earlier[-1].restores is None else earlier[-1].restores
