"""The routes in force, as kernels/<op>/routes.json has them."""

import json
from typing import Any

from agent.history.routes import Routes, no_routes
from agent.workspace import Workspace
from evaluator import InputError, Op, read_text


def read_table(workspace: Workspace, op: str) -> dict[str, Any]:
    """kernels/<op>/routes.json as it stands; empty if nothing is promoted."""
    path = workspace.kernels(op) / "routes.json"
    if not path.exists():
        return {}
    try:
        table = json.loads(read_text(path, 10**8, "a table of routes"))
        return table | {"archs": {arch: Routes.model_validate(each) for arch, each in table["archs"].items()}}
    except (ValueError, LookupError, TypeError, AttributeError):
        raise InputError(
            f"{path} is damaged. Run `agent verify --op {op} --restore`, or after a merge `agent settle`"
        ) from None


def all_routes(workspace: Workspace, op: str) -> dict[str, Routes]:
    return read_table(workspace, op).get("archs", {})


def current_routes(workspace: Workspace, op: Op, arch: str) -> Routes:
    """A kernel that was judged under another spec is no champion until it has been judged under this one."""
    routes = all_routes(workspace, op.name).get(arch)
    return routes if routes and routes.spec_hash == op.hash else no_routes(op)
