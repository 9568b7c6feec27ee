"""Renders kernels/<op>/: the winning sources as judged, an entry point, and the run-time helpers."""

import hashlib
import json
import textwrap
from typing import Any

from agent.history.routes import Routes
from agent.history.store import History
from agent.library.routes import read_table
from agent.templating import render_template
from agent.workspace import Workspace, present
from evaluator import RUNTIME, Candidate, InputError, Op, Spec


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def seal(table: dict[str, Any]) -> str:
    return digest(json.dumps({key: item for key, item in table.items() if key != "seal"}, sort_keys=True))


def sizing(spec: Spec) -> list[str]:
    """The tensors whose shapes, with the scalars, fix every axis of a call."""
    known, names = set(spec.args), []
    for name, arg in spec.tensors.items():
        if new := {axis for axis in spec.free if axis in (arg.shape or [])} - known:
            known |= new
            names.append(name)
    return names


def entry_point(workspace: Workspace, op: Op) -> str:
    spec = op.spec
    optional = [arg.none_means is not None for arg in spec.args.values()]
    parameters, described = [], []
    for at, (name, arg) in enumerate(spec.args.items()):
        annotation = (arg.type or "torch.Tensor") + (" | None" if optional[at] else "")
        parameters.append(f"{name}: {annotation}" + (" = None" if all(optional[at:]) else ""))
        if name in spec.tensors:
            dtype = spec.signature["args"][name]["dtype"]
            shape = ", ".join(
                str(spec.axes[dim] if dim in spec.axes.keys() - spec.free else dim) for dim in arg.shape or []
            )
            text = f"[{shape}], {' or '.join(spec.dtypes.get(dtype, [dtype]))}" + (
                ", written in place" if arg.in_place else ""
            )
        else:
            text = f"{arg.type}" + (f"; None means {arg.none_means}" if optional[at] else "")
        described.append(f"{name}: {text}.")
    summary = " ".join(spec.description.split()).replace("\\", "\\\\").replace('"""', "'''") or f"The op {op.name}."
    return render_template(
        "entry.py.j2",
        op=op.name,
        package=workspace.settings.package,
        spec=spec,
        summary=textwrap.fill(summary, 112, subsequent_indent="    "),
        parameters=parameters,
        described=described,
        sizing=sizing(spec),
        fresh=[name for name in spec.returns if name not in spec.args],
        twin=f"{op.name}_" in workspace.op_names(),
    )


def render(workspace: Workspace, op: Op, archs: dict[str, Routes], sources: dict[str, Candidate]) -> dict[str, str]:
    """By path inside kernels/<op>/, in an order in which the folder can be imported after each write."""
    files = {f"{folder}/{name}": text for folder, each in sources.items() for name, text in each.files.items()}
    files |= {f"_runtime/{path.name}": path.read_text() for path in sorted(RUNTIME.glob("*.py"))}
    files |= {"reference.py": op.reference, "py.typed": ""}
    entry = entry_point(workspace, op)
    table = {
        "op": op.name,
        "spec_hash": op.hash,
        "archs": {arch: routes.model_dump() for arch, routes in sorted(archs.items())},
        "signature": op.spec.signature,
        "files": {name: digest(text) for name, text in (files | {"__init__.py": entry}).items()},
    }
    table = json.loads(json.dumps(table))
    return files | {"routes.json": json.dumps(table | {"seal": seal(table)}, indent=1) + "\n", "__init__.py": entry}


def changes(workspace: Workspace, op: Op, files: dict[str, str], everything: bool = False) -> dict[str, str | None]:
    """Write these files and delete those that we wrote before, or with `everything` all others."""
    there = present(workspace.kernels(op.name))
    ours = there if everything else read_table(workspace, op.name).get("files", {})
    gone: dict[str, str | None] = {name: None for name in there if name in ours and name not in files}
    return {f"kernels/{op.name}/{name}": text for name, text in {**files, **gone}.items()}


def edits(workspace: Workspace, op: str) -> list[str]:
    """How kernels/<op>/ differs from what was written there."""
    folder = workspace.kernels(op)
    if not (folder / "routes.json").exists():
        return [f"kernels/{op}/routes.json is missing"] if present(folder) else []
    read_table(workspace, op)
    table = json.loads((folder / "routes.json").read_text())
    if table.get("seal") != seal(table):
        return [f"kernels/{op}/routes.json was edited"]
    now = {
        name: digest((folder / name).read_text(errors="replace")) for name in present(folder) if name != "routes.json"
    }
    how = dict.fromkeys(now.keys() - table["files"].keys(), "was added")
    how |= {
        name: "was edited" if name in now else "is missing"
        for name, was in table["files"].items()
        if now.get(name) != was
    }
    return [f"kernels/{op}/{name} {what}" for name, what in sorted(how.items())]


def promotion(
    workspace: Workspace, op: Op, archs: dict[str, Routes], new: dict[str, Candidate], everything: bool = False
) -> dict[str, str | None]:
    """The change to the work tree that makes these the op's routes. `new` has sources not yet in candidates/."""
    history = History(workspace, op.name)
    sources = {
        kernel.folder: new.get(kernel.folder) or history.sources(kernel.folder, kernel.entry, kernel.source_hash)
        for routes in archs.values()
        for kernel in routes.kernels.values()
    }
    return changes(workspace, op, render(workspace, op, archs, sources), everything)


def refuse_to_overwrite_edits(workspace: Workspace, op: str) -> None:
    if edited := [edit for edit in edits(workspace, op) if edit.endswith("was edited")]:
        raise InputError(
            f"{edited[0]} by hand, and a promotion would overwrite that. Copy your change out and submit it, "
            f"after `agent verify --op {op} --restore`"
        )
