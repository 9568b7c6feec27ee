"""Routes: for one GPU architecture, which kernel runs at which point."""

import json
from typing import Any

from pydantic import BaseModel, ConfigDict

from agent.workspace import Workspace
from evaluator import BASELINE, InputError, Limit, Op, Point, Spec, nearest, read_text


class Kernel(BaseModel):
    iter: int
    folder: str  # the same under candidates/<op>/ and kernels/<op>/
    entry: str
    source_hash: str
    guards: list[Limit]


class Route(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="constants")

    point: dict[str, Any]
    kernel: str  # a key of `kernels`, or BASELINE


class Routes(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="constants")

    spec_hash: str
    dense_results: bool = True
    kernels: dict[str, Kernel] = {}
    routes: list[Route]

    def champion(self, spec: Spec, point: Point) -> str:
        return self.routes[nearest(spec.signature, point, [route.point for route in self.routes])].kernel

    def taken(self, spec: Spec, kernel: Kernel, points: list[Point], kept: list[Point]) -> "Routes":
        """With `points` routed to a new kernel, and `kept` pinned to the kernels that they have now."""
        name = f"iter-{kernel.iter}"
        table = {spec.label(route.point): route for route in self.routes}
        table |= {spec.label(point): Route(point=point, kernel=self.champion(spec, point)) for point in kept}
        table |= {spec.label(point): Route(point=point, kernel=name) for point in points}
        routes = sorted(table.values(), key=lambda route: spec.elements(route.point))
        used = {route.kernel for route in routes}
        kernels = {key: each for key, each in (self.kernels | {name: kernel}).items() if key in used}
        return self.model_copy(update={"kernels": kernels, "routes": routes})


def no_routes(op: Op) -> Routes:
    return Routes(spec_hash=op.hash, routes=[Route(point=point, kernel=BASELINE) for point in op.spec.points])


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
