"""Checks what is promoted against the history and the evaluator, restores it, and demotes what fails."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from agent.history.record import Iteration
from agent.history.routes import Routes, no_routes
from agent.history.store import History
from agent.judging.jobs import Jobs, in_turn, replay
from agent.library import manifest, promote
from agent.library.amend import commit_routes
from agent.library.routes import all_routes
from agent.vcs.commit import Committer
from agent.workspace import Workspace
from evaluator import Executor, InputError, Limit, Op


@dataclass
class Finding:
    """What `agent verify` found of an op's files, or of one of its kernels."""

    op: str
    subject: str
    status: str
    reason: str = ""
    folder: str = ""  # of a kernel
    unguarded: list[Limit] = field(default_factory=list)

    @property
    def failed(self) -> bool:
        return self.status not in ("passed", "unchecked")


def recorded_routes(history: History) -> dict[str, Routes]:
    latest = history.latest_routes()
    return {arch: routes for arch, each in latest.items() if (routes := history.whole(each).routes)}


def has_promotions(workspace: Workspace, op: str) -> bool:
    return workspace.is_promoted(op) or bool(recorded_routes(History(workspace, op)))


def verify(workspace: Workspace, op: Op, executor: Executor) -> Iterator[Finding]:
    yield verify_files(workspace, op)
    yield from verify_kernels(workspace, op, executor)


def verify_files(workspace: Workspace, op: Op) -> Finding:
    try:
        problems = manifest.edits(workspace, op.name)
        if not problems and all_routes(workspace, op.name) != recorded_routes(History(workspace, op.name)):
            problems = [f"the routes in kernels/{op.name} are not those that the history ends with"]
    except InputError as error:
        return Finding(op.name, "files", "edited", str(error))
    if problems:
        return Finding(
            op.name, "files", "edited", f"{'; '.join(problems)}. `agent verify --op {op.name} --restore` undoes that"
        )
    if added := manifest.strays(workspace, op.name):
        return Finding(op.name, "files", "edited", f"{added[0]} was added among a kernel's sources. Move it out")
    return Finding(op.name, "files", "passed")


def verify_kernels(workspace: Workspace, op: Op, executor: Executor) -> Iterator[Finding]:
    """Judge each kernel of this machine's architecture again, under the spec as it is now."""
    history, arch = History(workspace, op.name), executor.machine().arch
    recorded = recorded_routes(history)
    for other in recorded.keys() - {arch}:
        yield Finding(op.name, other, "unchecked", f"this machine judges for {arch}")
    jobs = Jobs(op, no_routes(op), history, workspace.settings)
    kernels = recorded[arch].kernels if arch in recorded else {}
    sources = [history.sources(kernel.folder, kernel.entry, kernel.source_hash) for kernel in kernels.values()]
    evaluations = in_turn(executor, [jobs.clearance(source, survey=False) for source in sources])
    for (name, kernel), found in zip(kernels.items(), evaluations, strict=True):
        status, reason, unguarded = str(found.status), found.reason, []
        if found.rejected:
            reason += "\n" + replay(op.name, f"candidates/{op.name}/{kernel.folder}", found.seed, sanitize=True)
        elif unguarded := [limit for limit in found.limits if limit not in (*kernel.guards, "no_gradient")]:
            status, reason = (
                "unguarded",
                f"it now has limits that the entry point does not guard: {', '.join(unguarded)}",
            )
        elif recorded[arch].spec_hash != op.hash:
            reason = f"the spec has changed; `agent iterate --op {op.name}` on a GPU promotes under the new one"
        yield Finding(op.name, name, status, reason, kernel.folder, unguarded)


def demote(workspace: Workspace, op: Op, arch: str, findings: list[Finding], author: str) -> Iteration | None:
    """Kernels that failed lose their routes, and those with new limits get the guards. None if there are none."""
    if not (failed := [each for each in findings if each.failed and each.folder]):
        return None
    committer = Committer(workspace.root)
    with committer.locked():
        routes = recorded_routes(History(workspace, op.name))[arch]
        if routes.spec_hash != op.hash:
            raise InputError(
                f"the kernels of {op.name} won under another spec, and can't be demoted under this one. "
                f"`agent revert --op {op.name} --to 0 --reason TEXT` hands all its routes to PyTorch"
            )
        serving = {kernel.folder for kernel in routes.kernels.values()}  # another command may have promoted
        wrong = [each for each in failed if each.folder in serving and not each.unguarded]
        limited = [each for each in failed if each.folder in serving and each.unguarded]
        if not wrong and not limited:
            return None
        for each in limited:
            routes = routes.learning(each.folder, {}, each.unguarded)
        done = [f"{each.subject} failed when judged again, and lost its routes to PyTorch." for each in wrong]
        done += [f"{each.subject} is now guarded for {', '.join(each.unguarded)}." for each in limited]
        return commit_routes(
            workspace,
            committer,
            op,
            arch,
            verdict="DEMOTED",
            status=wrong[0].status if wrong else "passed",
            idea=" ".join(done),
            reason="\n".join(f"{each.subject}: {each.reason}" for each in wrong),
            author=author,
            routes=routes.without([each.folder for each in wrong]),
            demoted=[each.folder for each in wrong],
            limits=list(dict.fromkeys(limit for each in limited for limit in each.unguarded)),
        )


def restore(workspace: Workspace, op: Op) -> None:
    """Write kernels/<op>/ again from the history, with this release's entry point and runtime."""
    committer = Committer(workspace.root)
    with committer.locked():
        archs = recorded_routes(History(workspace, op.name))
        if not any(routes.spec_hash == op.hash for routes in archs.values()):
            raise InputError(
                f"nothing has been promoted under the present spec of {op.name}. "
                f"`agent settle --restore` still drops edits; `agent iterate --op {op.name}` on a GPU promotes"
            )
        manifest.edited(manifest.on_disk(workspace), op.name)  # raises if a later release wrote them
        files = promote.promotion(workspace, op, archs, {}, everything=True)
        committer.commit(files, f"{op.name}: write the promoted kernels again from the history")
