"""Which files under kernels/ the tool wrote, and whether they are still as it wrote them.

An op's routes.json, and the runtime's manifest.json, list the digest of every file that was written with them.
Any other file is the user's, and is never removed, overwritten or committed.
"""

import contextlib
import hashlib
import json
from collections.abc import Callable
from pathlib import PurePosixPath
from typing import Any

from agent.history.store import History
from agent.library.routes import read_table
from agent.workspace import Workspace, present, text_of
from evaluator import RUNTIME, RUNTIME_VERSION, InputError, is_source_name

RUNTIME_FOLDER = "kernels/_runtime"
RUNTIME_MANIFEST = f"{RUNTIME_FOLDER}/manifest.json"
GENERATED = ("__init__.py", "reference.py", "routes.json", "py.typed")  # in every op's folder
EDITED = "was edited"

Reader = Callable[[str], str | None]  # a file's text by its path in the workspace: from the disk, or from a commit


def on_disk(workspace: Workspace) -> Reader:
    return lambda name: text_of(workspace.root / name)


def manifest_of(op: str) -> str:
    return f"kernels/{op}/routes.json"


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def seal(table: dict[str, Any]) -> str:
    return digest(json.dumps({key: item for key, item in table.items() if key != "seal"}, sort_keys=True))


def sealed(table: dict[str, Any], files: dict[str, str]) -> str:
    """The text of a manifest for these files."""
    table = json.loads(json.dumps(table | {"files": {name: digest(text) for name, text in files.items()}}))
    return json.dumps(table | {"seal": seal(table)}, indent=1) + "\n"


def unsealed(read: Reader, manifest: str) -> dict[str, Any]:
    """Empty unless the manifest is there, and as it was written."""
    with contextlib.suppress(ValueError, AttributeError):
        if (table := json.loads(read(manifest) or "")).get("seal") == seal(table):
            return table
    return {}


def altered(read: Reader, manifest: str) -> dict[str, str]:
    """By path, what has happened to a manifest or to the files that it lists."""
    if not (table := unsealed(read, manifest)):
        return {} if read(manifest) is None else {manifest: EDITED}
    if table.get("runtime", 1) > RUNTIME_VERSION:
        raise InputError(f"{manifest} has runtime {table['runtime']}, which is newer than this Kernelyard; upgrade it")
    written = {str(PurePosixPath(manifest).parent / name): was for name, was in table["files"].items()}
    now = {name: read(name) for name in written}
    return {
        name: "is missing" if text is None else EDITED
        for name, text in now.items()
        if text is None or digest(text) != written[name]
    }


def is_generated(name: str) -> bool:
    """Whether every promotion writes a file of this name in kernels/<op>/, or did when each op had its own runtime."""
    folder, _, rest = name.partition("/")
    return name in GENERATED or (folder == "_runtime" and (RUNTIME / rest).is_file() and rest.endswith(".py"))


def written(workspace: Workspace, op: str) -> list[str]:
    """The files in kernels/<op>/ that some promotion wrote, by the history: after a merge, no manifest lists all."""
    history, there = History(workspace, op), present(workspace.kernels(op))
    wins = [each for each in history.where(verdict="WIN") if (workspace.kernels(op) / each.folder).is_dir()]
    judged = {f"{win.folder}/{name}" for win in wins if (source := history.candidate(win)) for name in source.files}
    return [name for name in there if is_generated(name) or name in judged]


def listed(workspace: Workspace, manifest: str) -> list[str]:
    return list(unsealed(on_disk(workspace), manifest).get("files", ()))


def as_written(read: Reader, manifest: str) -> set[str]:
    """A whole manifest, and those of its files that are unchanged."""
    names = unsealed(read, manifest).get("files")
    paths = {manifest, *(str(PurePosixPath(manifest).parent / name) for name in names)} if names else set()
    return paths - altered(read, manifest).keys()


def strays(workspace: Workspace, op: str) -> list[str]:
    """Sources that have been put among a kernel's own, where it could import or compile them."""
    names = listed(workspace, manifest_of(op))
    folders = {name.partition("/")[0] for name in names if "/" in name}
    found = (name for name in present(workspace.kernels(op)) if name.partition("/")[0] in folders)
    return [f"kernels/{op}/{name}" for name in found if is_source_name(name) and name not in names]


def edits(workspace: Workspace, op: str) -> list[str]:
    """How the files that an op runs on differ from what was written."""
    read, table = on_disk(workspace), read_table(workspace, op)
    if not table:
        return [f"{manifest_of(op)} is missing"] if History(workspace, op).latest_routes() else []
    found = altered(read, manifest_of(op))
    if "runtime" in table:
        found |= altered(read, RUNTIME_MANIFEST) if read(RUNTIME_MANIFEST) else {RUNTIME_MANIFEST: "is missing"}
    return [f"{name} {what}" for name, what in sorted(found.items())]


def edited(read: Reader, op: str) -> list[str]:
    """The files that a promotion of this op would write, and that somebody has changed."""
    found = altered(read, manifest_of(op)) | altered(read, RUNTIME_MANIFEST)
    return sorted(name for name, what in found.items() if what == EDITED)


def refuse_to_overwrite_edits(workspace: Workspace, op: str) -> None:
    if not read_table(workspace, op):
        if History(workspace, op).latest_routes():  # a slower kernel would be taken for the first
            raise InputError(f"{manifest_of(op)} is missing, though the op has champions. `agent settle` writes it")
        if there := [name for name in GENERATED if (workspace.kernels(op) / name).exists()]:
            raise InputError(f"kernels/{op}/{there[0]} is yours, and a promotion would overwrite it. Rename it")
    if names := edited(on_disk(workspace), op):
        which = "" if names[0].startswith(f"{RUNTIME_FOLDER}/") else f" --op {op}"
        raise InputError(
            f"{names[0]} was edited by hand, and a promotion would overwrite that. Copy your change out and submit it, "
            f"after `agent verify{which} --restore`"
        )
