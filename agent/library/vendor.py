"""A copy of one promoted op that brings its own runtime, and so can be put into any project."""

from agent.library.manifest import RUNTIME_FOLDER, RUNTIME_MANIFEST, manifest_of, on_disk, unsealed
from agent.library.runtime import OWN_IMPORT, SHARED_IMPORT
from agent.workspace import Workspace
from evaluator import InputError


def self_contained(workspace: Workspace, op: str) -> dict[str, str]:
    """The files of a package, as they are on disk."""
    if not workspace.is_promoted(op):
        raise InputError(f"nothing of {op} is promoted yet; run `agent iterate --op {op}` on a GPU")
    read = on_disk(workspace)
    table, runtime = unsealed(read, manifest_of(op)), unsealed(read, RUNTIME_MANIFEST)
    files = {name: read(f"kernels/{op}/{name}") for name in [*table.get("files", ()), "routes.json"]}
    if "runtime" in table:
        files |= {f"_runtime/{name}": read(f"{RUNTIME_FOLDER}/{name}") for name in runtime.get("files", ())}
    whole = {name: text for name, text in files.items() if text is not None}
    if len(whole) < len(files) or "_runtime/__init__.py" not in whole:
        raise InputError(f"kernels/{op} or its runtime is not whole; see `agent verify --op {op}`")
    return whole | {"__init__.py": whole["__init__.py"].replace(SHARED_IMPORT, OWN_IMPORT)}
