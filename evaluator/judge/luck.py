"""Where one rounding decides a row's error, as between two large scores, PyTorch's own may be small by luck.

The allowance is made from that error. So a few rows are judged against many draws of it. docs/judging.md has the rule.
"""

import contextlib
import itertools
import math
from collections.abc import Iterator

import torch

from evaluator.judge.compare import ELEMENT_FACTOR, RMS_FACTOR, as_rows, errors, is_discrete, unit
from evaluator.judge.oracle import Expected, Oracle, PassedOver
from evaluator.shared.inputs import Tensors
from evaluator.spec import cases
from evaluator.spec.errors import InputError

DRAWS = 64
FLOAT32_DRAWS = 16  # these keep every near tie, so fewer will do
FLOAT32_MOST = 1  # the error of a row of zeros: float32's rounding excuses only less
STEPS = (1, 1, 2, 4)  # of an input's last bit: few keep a near tie, and more outlast a sum with something larger
FEW_ROWS, FEW_OF_MANY = 2, 1 / 32  # over more rows than that, luck evens out
UNEVEN = 3  # the worst draw over the best; the errors of many roundings together vary less


def without_bad_luck(oracle: Oracle, results: Tensors, expected: Expected, widen: float) -> Tensors | None:
    """The results, with PyTorch's rows in place of the few where its error may be as large. None if that can't help."""
    if not expected.exact:
        return None
    exact, native, suspects = expected.exact, expected.rounded or expected.native, Tensors()
    for name, got in results.items():
        if oracle.compare(got, name, expected, widen).passed:
            continue
        if is_discrete(native[name], exact[name]):
            return None
        ours = row_errors(got, exact[name], native[name].dtype)
        suspects[name] = ours.topk(min(len(ours), max(FEW_ROWS, int(FEW_OF_MANY * len(ours))))).indices
        if not oracle.compare(with_rows(got, native[name], suspects[name]), name, expected, widen).passed:
            return None

    def at_suspects(found: Tensors, right: Tensors) -> Tensors:
        return {name: row_errors(found[name], right[name], native[name].dtype)[at] for name, at in suspects.items()}

    excused, our_errors = dict(results), at_suspects(results, exact)
    for itemsize, count, most in [(2, DRAWS, math.inf), (4, FLOAT32_DRAWS, FLOAT32_MOST)]:
        draws = [at_suspects(native, exact)]
        with contextlib.suppress(torch.OutOfMemoryError, PassedOver, InputError):  # fewer draws only excuse less
            for other in nearby(oracle, expected, itemsize, count):
                if other.exact and all(other.native[name].shape == native[name].shape for name in suspects):
                    draws.append(at_suspects(other.rounded or other.native, other.exact))
        for name, ours in our_errors.items():
            best, worst = torch.stack([each[name] for each in draws]).nan_to_num(posinf=0).aminmax(dim=0)
            by_luck = (worst > UNEVEN * best) & (worst > ELEMENT_FACTOR * unit(native[name].dtype))
            rows = suspects[name][by_luck & (ours <= RMS_FACTOR * worst) & (ours < most)]
            excused[name] = with_rows(excused[name], native[name], rows)
    return excused


def row_errors(got: torch.Tensor, exact: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The worst of each row."""
    return torch.cat([error.amax(dim=1) for error, _ in errors(got, exact, exact.to(dtype))])


def with_rows(got: torch.Tensor, native: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    return as_rows(got).index_copy(0, rows, as_rows(native)[rows].to(got.dtype)).view(got.shape)


def nearby(oracle: Oracle, expected: Expected, itemsize: int, count: int) -> Iterator[Expected]:
    """The case again with other last bits in its inputs of that size, so that every rounding falls anew.

    A last bit of 16 parts two sums that float32 can hardly tell apart. So for size 4, 16-bit inputs become float32.
    """
    assert expected.case
    generator = torch.Generator(oracle.device).manual_seed(0)
    tensors = {
        name: each.float() if itemsize == 4 and each.dtype in (torch.float16, torch.bfloat16) else each
        for name, each in expected.tensors.items()
    }
    names = [name for name in cases.varied(oracle.spec, expected.case.point) if tensors[name].itemsize == itemsize]

    def changed(tensor: torch.Tensor, steps: int) -> torch.Tensor:
        most, factors = steps * torch.finfo(tensor.dtype).eps, torch.empty_like(tensor, dtype=torch.float32)
        return factors.uniform_(1 - most, 1 + most, generator=generator).mul_(tensor).to(tensor.dtype)

    for steps in itertools.islice(itertools.cycle(STEPS), count if names else 0):
        others = {name: changed(tensors[name], steps) for name in names}
        yield oracle.expected(expected.case, tensors | others, hurry=False)
