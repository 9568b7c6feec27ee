"""A library's promoted ops, as the backend sees them: where each wins, and an operator that runs it."""

import builtins
import functools
import json
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from .custom_op import parameters, tell_inductor
from .dispatch import Dispatcher
from .load import execute
from .matching import Sought
from .results import as_list, as_result
from .routing import BASELINE, Router
from .signature import Point, distance, label
from .training import Training

ENOUGH = 1.0  # speed over torch.compile
MOST_APART = 16  # times its lead: the ratio, on any axis, up to which a workload speaks for another size
NAMESPACE = "kernelyard_backend"
OWN_GRADIENT = re.compile(rb"detach|no_grad|\.data\b|autograd")  # in a reference: its calls do not tell its gradient

Order = tuple[int, ...]  # a tensor's dimensions, from the outermost in memory


class Installed(Sought):
    """One promotion of an op. It is read from its folder, so a process sees the next promotion too."""

    def __init__(self, folder: Path, table: dict[str, Any]) -> None:
        self.seal, self.over_compile = table["seal"], table.get("over_compile", {})
        module = execute(f"{NAMESPACE}_{self.seal}", folder / "reference.py", vars(builtins))
        gradients, baseline = table.get("gradients", ()), getattr(module, table.get("baseline", "run"))
        self.dispatcher = Training(folder, module.run) if gradients else Dispatcher(folder, module.run, baseline)
        self.is_findable = not (gradients and OWN_GRADIENT.search((folder / "reference.py").read_bytes()))
        self.archs = {name: each for name, each in table["archs"].items() if each["spec_hash"] == table["spec_hash"]}
        self.routers = {name: Router(table["signature"], each) for name, each in self.archs.items()}
        points = [route["point"] for arch in self.archs.values() for route in arch["routes"]]
        super().__init__(table["op"], table["signature"], module.run, points, gradients)

    def objection(self, point: Point, arch: str | None) -> str | None:
        """Why Inductor should keep a place of these sizes, if it should."""
        if arch not in self.archs:
            return f"it has no kernel for {arch or 'the CPU'}"
        if (kernel := self.routers[arch].serving(point)) == BASELINE:
            return "no kernel is known to beat PyTorch at these sizes; `agent survey --at` measures them"
        speeds = self.over_compile.get(arch, {}).get(kernel, {})
        timed = [each for each in self.routers[arch].points if label(each) in speeds]
        if not timed:
            return "its kernel has no time beside torch.compile's here; `agent settle` brings those from the history"
        nearest = min(timed, key=lambda each: distance(self.signature, point, each))
        if (speed := speeds[label(nearest)]) <= ENOUGH:
            return f"it has {speed:.2f}x the speed of torch.compile at the nearest workload, {label(nearest)}"
        for name in nearest.keys() & self.signature["axes"].keys():
            low, high = sorted(math.prod(tree_leaves(each[name])) for each in (point, nearest))
            if high > MOST_APART * speed * low:
                return f"{name}={point[name]} is too far from any workload for its times to hold"
        return None

    def operator(self, orders: Sequence[Order]) -> Any:
        """It returns each new result contiguous, with its dimensions in that order, whichever kernel runs.

        Its name is that of this promotion, so what Inductor has cached for another is not used.
        """
        name = "_".join([self.name, self.seal, *("".join(map(str, order)) for order in orders)])
        if not hasattr(getattr(torch.ops, NAMESPACE), name):
            self.define(name, orders)
        return getattr(getattr(torch.ops, NAMESPACE), name).default

    def define(self, name: str, orders: Sequence[Order]) -> None:
        """Not by `custom_op`, whose wrappers for autograd and for writes would run in Python at each call."""
        dispatcher = self.dispatcher
        fresh = [at for at, each in enumerate(dispatcher.returns) if each not in dispatcher.args]
        moved = [(at, order != tuple(sorted(order)) and order) for at, order in zip(fresh, orders, strict=True)]

        def arranged(result: Any) -> Any:
            if type(result) is torch.Tensor and moved == [(0, False)]:
                return result.contiguous()
            results = as_list(result, dispatcher.returns)
            return as_result(
                [(results[at].permute(order) if order else results[at]).contiguous() for at, order in moved]
            )

        def sketch(*args: Any) -> Any:
            tell_inductor(getattr(getattr(torch.ops, NAMESPACE), name).default)
            with torch._C._DisableAutocast():
                return arranged(dispatcher.reference(*args))

        schema = f"({', '.join(parameters(dispatcher.args))}) -> ({', '.join(['Tensor'] * len(fresh))})"
        torch.library.define(full := f"{NAMESPACE}::{name}", schema, tags=[torch.Tag.needs_exact_strides])
        if isinstance(dispatcher, Training):
            trained = dispatcher.operator
            torch.library.impl(full, "CompositeImplicitAutograd", lambda *args: arranged(trained(*args)))
            return
        torch.library.impl(full, "default", lambda *args: arranged(dispatcher.call(args)))
        torch.library.register_fake(full, sketch)


@functools.cache
def read(folder: Path, text: bytes) -> Installed:
    return Installed(folder, json.loads(text))


def installed(library: Path) -> list[Installed]:
    ops = (read(path.parent, path.read_bytes()) for path in sorted(library.glob("*/routes.json")))
    return [op for op in ops if op.is_findable]
