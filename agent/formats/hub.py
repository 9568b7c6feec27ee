"""Promoted ops as a repository for Hugging Face's `kernels` package."""

import base64
import hashlib
import json
import re
import tomllib
from pathlib import Path
from typing import Any

from agent.formats.card import section
from agent.formats.export import Files, as_json
from agent.library.manifest import RUNTIME_FOLDER, RUNTIME_MANIFEST, edits, listed, manifest_of
from agent.library.routes import read_table
from agent.templating import render_template
from agent.workspace import Workspace, present
from evaluator import REQUIRES, TRAINING, InputError, read_text

VARIANT = "build/torch-cuda"  # nothing is compiled ahead of time, so one variant serves every release of torch
METADATA = "metadata.json"
MODULES = ("layers", "ops")  # the package's own, beside its functions
NAMESPACE = re.compile(r'(?<=^custom_op = _custom_op\.register\()"\w+"', re.MULTILINE)


def repository(workspace: Workspace, ops: list[str]) -> Files:
    """By path below the repository's folder."""
    sources: dict[str, str] = {}
    for op in ops:
        sources |= {f"ops/{op}/{name}": text for name, text in op_package(workspace, op).items()}
        if workspace.folder_of(trained := op + TRAINING) == op and workspace.is_promoted(trained):
            sources |= {f"ops/{trained}/{name}": text for name, text in judged_files(workspace, trained).items()}
    for name in listed(workspace, RUNTIME_MANIFEST):
        sources[f"ops/_runtime/{name}"] = (workspace.root / RUNTIME_FOLDER / name).read_text("utf-8")
    layers = {op: layers_of(read_table(workspace, op)) for op in ops}
    sources["ops/__init__.py"] = '"""A package for each op, and the runtime that they share."""\n'
    sources["__init__.py"] = render_template("hub_init.py.j2", ops=ops)
    sources["layers.py"] = render_template("hub_layers.py.j2", layers=layers)
    package = {name: text.encode() for name, text in sources.items()}
    about = metadata(workspace, package)
    sections = [section(workspace, op, list(layers[op])) for op in ops]
    card = render_template("hub_card.md.j2", about=about, sections=sections, requires=REQUIRES)
    package[METADATA] = as_json(about)
    return {"README.md": card.encode()} | {f"{VARIANT}/{name}": data for name, data in package.items()}


def judged_files(workspace: Workspace, op: str) -> dict[str, str]:
    if found := edits(workspace, op):
        raise InputError(f"{found[0]}, so it is not what was judged; see `agent verify --op {op}`")
    names = [*listed(workspace, manifest_of(op)), "routes.json"]
    return {name: (workspace.kernels(op) / name).read_text("utf-8") for name in names}


def op_package(workspace: Workspace, op: str) -> dict[str, str]:
    """kernels/<op>/, with its custom op in the namespace of the loaded module, which is the export's id."""
    if not workspace.is_promoted(op):
        raise InputError(f"nothing of {op} is promoted yet; run `agent iterate --op {op}` on a GPU")
    if op in MODULES:
        raise InputError(f"a `kernels` repository has a module `{op}`, so no op can have that name. Choose with --op")
    files = judged_files(workspace, op)
    entry, renamed = NAMESPACE.subn('__name__.partition(".")[0]', files["__init__.py"])
    if not renamed or "runtime" not in read_table(workspace, op):
        raise InputError(f"an earlier release wrote kernels/{op}; `agent settle` writes it again")
    return files | {"__init__.py": entry}


def layers_of(table: dict[str, Any]) -> dict[str, int]:
    """Names, each with the arguments of the forward that it replaces, which `kernelize` counts.

    A spec does not say which tensors a module holds as weights, so there is a layer for each count.
    """
    op, args, axes = table["op"], table["signature"]["args"], table["signature"]["axes"]
    writes = any(arg.get("in_place") for arg in args.values())
    if writes or len(table["signature"]["returns"]) != 1 or args.keys() & axes.keys() or op == "swap":
        return {}  # it can't be swapped in
    tensors = sum("shape" in arg for arg in args.values())
    return {op: 1} | {f"{op}_{count}_inputs": count for count in range(2, tensors + 1)}


def metadata(workspace: Workspace, package: Files) -> dict[str, Any]:
    """It names no `archs`: `kernels` would refuse the other cards, on which the references run."""
    hashes = {name: base64.b64encode(hashlib.sha256(package[name]).digest()).decode() for name in sorted(package)}
    name = "-".join(re.findall(r"[a-z0-9]+", workspace.settings.package.lower()))
    name = name if re.match(r"[a-z].", name) else "kernels"
    project = tomllib.loads(read_text(workspace.root / "pyproject.toml", 10**6, "a pyproject.toml")).get("project", {})
    return {
        "name": name,
        "id": f"_{name.replace('-', '_')}_cuda_{hashlib.sha256(as_json(hashes)).hexdigest()[:12]}",
        "version": 1,
        "license": project["license"] if isinstance(project.get("license"), str) else "unknown",
        "python-depends": [],
        "backend": {"type": "cuda"},
        "digest": {"algorithm": "sha256", "files": hashes},
    }


def left_over(out: Path, files: Files) -> list[Path]:
    """An earlier export's files that this one lacks. They must go: `kernels` refuses a file outside the digest."""
    try:
        earlier = set(json.loads((out / VARIANT / METADATA).read_bytes())["digest"]["files"])
    except (OSError, ValueError, LookupError, TypeError):
        earlier = set()
    others = [name for name in present(out / VARIANT) if f"{VARIANT}/{name}" not in files]
    if foreign := [name for name in others if name not in earlier]:
        raise InputError(f"{out / VARIANT / foreign[0]} is no part of an export. Move it, or choose another --out")
    return [out / VARIANT / name for name in others]
