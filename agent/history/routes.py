"""Routes: for one GPU architecture, which kernel runs at which point. A win's record holds them."""

from typing import Any

from pydantic import BaseModel, ConfigDict

from evaluator import BASELINE, Limit, Op, Point, Spec, nearest


class Kernel(BaseModel):
    """A promoted candidate, and the limits that the entry point guards for it."""

    iter: int
    folder: str  # the same under candidates/<op>/ and kernels/<op>/
    entry: str
    source_hash: str
    guards: list[Limit]


class Route(BaseModel):
    """The kernel that serves at one point, and at the sizes nearest to it."""

    model_config = ConfigDict(ser_json_inf_nan="constants")

    point: dict[str, Any]
    kernel: str  # a key of `kernels`, or BASELINE


class Routes(BaseModel):
    """One architecture's routes, and the kernels that they name."""

    model_config = ConfigDict(ser_json_inf_nan="constants")

    spec_hash: str
    dense_results: bool = True
    kernels: dict[str, Kernel] = {}
    routes: list[Route]

    def champion(self, spec: Spec, point: Point) -> str:
        return self.routes[nearest(spec.signature, point, [route.point for route in self.routes])].kernel

    def champions(self, spec: Spec, points: list[Point]) -> list[str]:
        """Most points have a route of their own, and need no search for the nearest."""
        own = {spec.label(route.point): route.kernel for route in reversed(self.routes)}
        return [own.get(spec.label(point)) or self.champion(spec, point) for point in points]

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
