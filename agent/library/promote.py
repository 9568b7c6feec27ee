"""Renders kernels/<op>/: the winning sources as judged, their routes, and an entry point."""

from agent.history.record import Iteration
from agent.history.routes import Kernel, Routes
from agent.history.store import History
from agent.judging.baselines import COMPILE
from agent.library.entry import entry_point
from agent.library.manifest import listed, manifest_of, refuse_to_overwrite_edits, sealed, written
from agent.library.routes import all_routes
from agent.library.runtime import runtime_files
from agent.workspace import Workspace
from evaluator import RUNTIME_VERSION, Candidate, Op


def over_compile(history: History, kernel: Kernel, win: Iteration | None) -> dict[str, float]:
    """Its speed over torch.compile at each workload, as its win measured that. `win` is not yet in the history."""
    record = win if win and win.folder == kernel.folder else history.find(kernel.iter, kernel.source_hash)
    timings = record.evaluation.timings if record and record.evaluation else []
    return {
        timing.workload: round(theirs.mean / timing.candidate_times.mean, 3)
        for timing in timings
        if record and (theirs := record.baselines.get(timing.workload, {}).get(COMPILE))
    }


def render(
    workspace: Workspace, op: Op, archs: dict[str, Routes], sources: dict[str, Candidate], win: Iteration | None = None
) -> dict[str, str]:
    """By path inside kernels/<op>/, in an order in which the folder can be imported after each write."""
    history = History(workspace, op.name)
    files = {f"{folder}/{name}": text for folder, each in sources.items() for name, text in each.files.items()}
    files |= {"reference.py": op.hashed_reference, "py.typed": ""}
    entry = {"__init__.py": entry_point(workspace, op)}
    table = {
        "op": op.name,
        "spec_hash": op.hash,
        "runtime": RUNTIME_VERSION,
        "archs": {arch: routes.model_dump() for arch, routes in sorted(archs.items())},
        "signature": op.spec.signature,
        "baseline": op.spec.baseline,
        "over_compile": {
            arch: {name: over_compile(history, kernel, win) for name, kernel in routes.kernels.items()}
            for arch, routes in sorted(archs.items())
        },
    }
    table |= {"gradients": op.spec.gradients} if op.training else {}
    return files | {"routes.json": sealed(table, files | entry)} | entry


def changes(workspace: Workspace, op: Op, files: dict[str, str], everything: bool = False) -> dict[str, str | None]:
    """Write these files, and delete those of the last promotion; with `everything`, of any promotion."""
    ours = listed(workspace, manifest_of(op.name))
    if everything:
        ours += written(workspace, op.name)
    gone: dict[str, str | None] = {name: None for name in ours if name not in files}
    return {f"kernels/{op.name}/{name}": text for name, text in {**files, **gone}.items()}


def op_files(
    workspace: Workspace,
    op: Op,
    archs: dict[str, Routes],
    new: dict[str, Candidate],
    everything: bool = False,
    win: Iteration | None = None,
) -> dict[str, str | None]:
    """`new` has sources that are not yet in candidates/."""
    history = History(workspace, op.name)
    sources = {
        kernel.folder: new.get(kernel.folder) or history.sources(kernel.folder, kernel.entry, kernel.source_hash)
        for routes in archs.values()
        for kernel in routes.kernels.values()
    }
    return changes(workspace, op, render(workspace, op, archs, sources, win), everything)


def promotion(
    workspace: Workspace,
    op: Op,
    archs: dict[str, Routes],
    new: dict[str, Candidate],
    everything: bool = False,
    win: Iteration | None = None,
) -> dict[str, str | None]:
    """The change to the work tree that makes these the op's routes, on this release's runtime."""
    files = op_files(workspace, op, archs, new, everything, win)
    if op.training:  # users call the op itself, whose entry point must exist and know of this one
        refuse_to_overwrite_edits(workspace, op.folder)
        files |= op_files(workspace, workspace.op(op.folder), all_routes(workspace, op.folder), {})
    return runtime_files(workspace, but=[op.name, op.folder]) | files
