"""What is particular to judging gradients: their cases, and their allowance. docs/training.md has the rules."""

import math
from types import SimpleNamespace
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from evaluator.judge.compare import DIVERGED, Comparison, as_rows, compare, unit
from evaluator.judge.oracle import Expected, Oracle
from evaluator.judge.steering import following
from evaluator.shared.backward import COMPILED, GRAD, USUAL, WithBackward
from evaluator.shared.inputs import Tensors
from evaluator.shared.operations import is_arithmetic
from evaluator.shared.training import USE, TrainingOp
from evaluator.spec import cases
from evaluator.spec.cases import Case

JITTER = 2.0**-30  # far above float64's rounding, and small enough to act linearly
JITTERS = 3  # one draw may leave a row as it was, by chance
RESCALED = 0.75  # no power of 2, so that every rounding falls anew
CANCELLED = 8  # times a row's size: terms that are larger have cancelled in it


class Jitter(TorchDispatchMode):
    """A mode that disturbs each computed value in float64 at random, as a rounding would."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def disturbed(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.dtype != torch.float64:
                return tensor
            return torch.randn_like(tensor).mul_(JITTER).add_(1).mul_(tensor)  # in place, as logits may take 8 GB

        if "backward" in func.__name__ and func in decomposition_table:  # terms cancel inside these too
            with self:
                return decomposition_table[func](*args, **(kwargs or {}))
        result = func(*args, **(kwargs or {}))
        is_new = is_arithmetic(func) and not func._schema.is_mutable
        return tree_map_only(torch.Tensor, disturbed, result) if is_new else result


def row_sizes(tensor: torch.Tensor) -> torch.Tensor:
    rows = as_rows(tensor).nan_to_num(0, 0, 0)
    return torch.linalg.vector_norm(rows, dim=1, keepdim=True) / math.sqrt(rows.shape[1])


def is_far_off(native: torch.Tensor, right: torch.Tensor) -> bool:
    """In any row."""
    return bool((row_sizes(native.double() - right.double()) > DIVERGED * row_sizes(right.double())).any())


def remainders(tensor: torch.Tensor) -> torch.Tensor:
    """By row: the size whose allowance is what a sum in float32 leaves of terms as large as the whole tensor's RMS."""
    sizes = row_sizes(tensor.double())
    return (sizes.square().mean().sqrt() * min(1, unit(torch.float32) / unit(tensor.dtype))).expand_as(sizes)


class TrainingOracle(Oracle):
    """Its gradients are autograd's, through the reference."""

    def __init__(self, op: TrainingOp, device: torch.device) -> None:
        super().__init__(op, device)
        self.incoming, names = op.spec.incoming, op.spec.names_for_backward
        both = {name: WithBackward(getattr(self.module, name), **names) for name in ("run", op.spec.baseline)}
        self.module = SimpleNamespace(**vars(self.module) | both)  # type: ignore[assignment]

    def own_cases(self, gpu: bool) -> list[Case]:
        """The caller of a backward is autograd, so no guard can spare it these."""
        spec = self.spec
        points = [cases.small(spec, cases.smallest(spec)), *([max(spec.points, key=spec.elements)] if gpu else [])]
        found = [case for case in cases.relaid_cases(spec, gpu) if case.tensor in self.incoming]
        found += [Case(points[0], kind, name) for name in self.incoming for kind in ("huge", "zeros", "nonfinite")]
        return found + [
            Case(point | {USE: use}) for point in points for use in self.module.run.uses if use not in (USUAL, COMPILED)
        ]

    def call(self, case: Case, tensors: Tensors, function: str = "run") -> Tensors:
        """A gradient has its argument's strides, as autograd would copy it into those."""
        results = super().call(case, tensors, function)
        for name in (name for name in self.spec.gradients if name in tensors):
            like = torch.empty_like(tensors[name], dtype=results[name + GRAD].dtype)
            results[name + GRAD] = like.copy_(results[name + GRAD])
        return results

    def compare(self, got: torch.Tensor, name: str, expected: Expected, widen: float = 1) -> Comparison:
        found = super().compare(got, name, expected, widen)
        if found.passed or not got.is_floating_point():
            return found
        right, native = expected.right[name], (expected.rounded or expected.native)[name]
        if name.endswith(GRAD) and not right.isfinite().all():  # NaNs lie by the formula; an overflow must show
            overflowed = not all(each.isfinite().all() for key, each in expected.tensors.items() if key.endswith(GRAD))
            return found if overflowed and got.isfinite().all() else Comparison(0, 0, found.allowance)
        may_cancel = name.endswith(GRAD) or is_far_off(native, right)  # else a result can be had without that loss
        if not may_cancel or (floor := self.cancelled_terms(expected).get(name)) is None:
            return found
        if expected.exact:
            return compare(got, right, native, self.widen * widen, self.spec.tf32, floor)
        found = compare(got, None, native, self.widen * widen, self.spec.tf32, floor)
        if found.passed or widen > 1 or expected.hurried:
            return found
        return compare(got, native, self.rounded_otherwise(expected, name), self.widen, self.spec.tf32, floor)

    def rounded_otherwise(self, expected: Expected, name: str) -> torch.Tensor:
        """PyTorch's gradient from scaled incoming ones, and scaled back. Without float64, this shows its own error."""
        assert expected.case
        scaled = {key: each * RESCALED for key, each in expected.tensors.items() if key in self.incoming}
        return self.native(expected.case, expected.tensors | scaled)[name] / RESCALED

    def cancelled_terms(self, expected: Expected) -> Tensors:
        """By row of each result and gradient: the size of its terms where those cancel, and elsewhere 0.

        Attention's gradient to a lone key is 0 by one formula and a rounding's remainder by another. Both are right.
        """
        if expected.floors or not expected.case:
            return expected.floors
        exact, terms = expected.exact or {}, Tensors()
        names = [name for name, each in expected.native.items() if each.is_floating_point() and each.numel()]
        for _ in range(JITTERS if exact else 0):
            with Jitter():
                other = self.steered(expected.case, expected.tensors, True, following(expected.decisions))[0] or {}
            for name in names if other else []:
                sizes = row_sizes(other[name] - exact[name]) / JITTER
                terms[name] = terms.get(name, sizes).maximum(sizes)
        for name, each in terms.items():
            expected.floors[name] = each.where(each > CANCELLED * row_sizes(exact[name]), 0)
        if not terms:  # float64 does not fit in memory, or a disturbed run does not
            expected.floors = {name: remainders(expected.native[name]) for name in names}
        return expected.floors
