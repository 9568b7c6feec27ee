"""Is a result right? docs/judging.md gives the allowance and how its factors were set."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from evaluator.shared.poison import bits, poison

ELEMENT_FACTOR = 4.0
RMS_FACTOR = 2.0
RMS_OF_ROUNDING = 0.3  # of the unit, on normal values
REORDERING = 128  # in float32 and float64 the order of a sum, or a fast exp, matters more than the last rounding
TF32_UNIT = 2**-9  # both factors of a product are cut to 10 bits, not rounded
DIVERGED = 0.25  # a native error past this is overflow or underflow, not rounding
CHUNK = 2**24
SHORTEST_ROW = 8


@dataclass
class Comparison:
    """A result's errors, as shares of the allowance: at most 1 passes."""

    element: float
    rms: float
    allowance: float  # for one element, relative to its local magnitude
    floor: torch.Tensor | None = None  # of a gradient, by row: the least that the local magnitude was taken to be

    @property
    def passed(self) -> bool:
        return self.element <= 1 and self.rms <= 1


def unit(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps / 2 * (REORDERING if dtype.itemsize >= 4 else 1)


def is_discrete(native: torch.Tensor, exact: torch.Tensor | None) -> bool:
    """Integers, and 8-bit floats that the exact run has rounded too, are right only if they are equal."""
    return not native.is_floating_point() or (exact is not None and exact.itemsize == 1)


def as_rows(tensor: torch.Tensor) -> torch.Tensor:
    width = 1
    for size in reversed(tensor.shape):
        width *= size
        if width >= SHORTEST_ROW:
            break
    return tensor.reshape(-1, width)


def errors(
    got: torch.Tensor,
    exact: torch.Tensor,
    native: torch.Tensor,
    discrete: bool = False,
    floor: torch.Tensor | None = None,
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Chunk by chunk: the candidate's and the native reference's error, each relative to the local magnitude."""
    rows = [as_rows(tensor) for tensor in (got, exact, native)]
    rows += [] if floor is None else [floor]
    for ours, right, theirs, *least in zip(
        *(each.split(max(1, CHUNK // rows[0].shape[1])) for each in rows), strict=True
    ):
        if discrete or not native.is_floating_point():
            if native.is_floating_point():
                ours, right, theirs = (
                    each.float().nan_to_num(2**20, math.inf, -math.inf) for each in (ours, right, theirs)
                )
            wrong = ((ours != right) & (ours != theirs)).double()
            yield wrong, torch.zeros_like(wrong)
            continue
        info = torch.finfo(native.dtype)
        right, both = right.double(), torch.stack([ours.double(), theirs.double()])
        size = right.nan_to_num(0, 0, 0).abs_()
        row_rms = torch.linalg.vector_norm(size, dim=1, keepdim=True) / math.sqrt(size.shape[1])
        row_rms = row_rms.maximum(least[0]) if least else row_rms
        scale = torch.maximum(size, row_rms.clamp_min_(info.smallest_normal))
        error = (both - right).abs_().div_(scale)
        if error.amax() <= DIVERGED:  # not so if anything is NaN or infinite
            yield error[0], error[1]
            continue
        # An infinity stands for every value that rounds to it.
        error = torch.where(
            both.isinf() & right.isfinite(), (info.max - right * both.sign()).clamp_min(0) / scale, error
        )
        error = error.masked_fill_((both == right) | (both.isnan() & right.isnan()), 0).nan_to_num_(math.inf, math.inf)
        diverged = error[1] > DIVERGED
        like_native = diverged & torch.where(
            both[1].isfinite(), (both[0] == both[1]) | (error[0] < error[1]) & error[1].isfinite(), ~both[0].isfinite()
        )
        if least:  # a gradient is rounded several times, in an order that is the kernel's own
            native_rms = torch.linalg.vector_norm(both[1], dim=1, keepdim=True) / math.sqrt(size.shape[1])
            near = 2 * ELEMENT_FACTOR * unit(native.dtype) * torch.maximum(both[1].abs(), native_rms)
            in_diverged_row = diverged.any(1, keepdim=True)  # where one of PyTorch's elements may be right by chance
            like_native |= in_diverged_row & near.isfinite() & ((both[0] - both[1]).abs() <= near)
        yield error[0].masked_fill(like_native, 0), error[1].masked_fill(diverged, 0)


def compare(
    got: torch.Tensor,
    exact: torch.Tensor | None,
    native: torch.Tensor,
    widen: float = 1,
    tf32: bool = False,
    floor: torch.Tensor | None = None,
) -> Comparison:
    if not native.numel():
        return Comparison(0, 0, 0)
    chunks = [
        torch.stack([figure for error in pair for figure in (error.amax(), torch.linalg.vector_norm(error))])
        for pair in errors(got, native if exact is None else exact, native, is_discrete(native, exact), floor)
    ]
    our_most, our_norms, their_most, their_norms = torch.stack(chunks).T.tolist()
    if is_discrete(native, exact):
        return Comparison(math.inf if max(our_most) else 0, 0, 0)
    root = math.sqrt(native.numel())
    rounding = unit(native.dtype) * (2 if exact is None else 1)  # the native result has been rounded too
    rounding = TF32_UNIT if tf32 and native.dtype == torch.float32 else rounding
    allowance = ELEMENT_FACTOR * widen * max(rounding, *their_most)
    chance = 1 + 4 / root  # the RMS of a few errors varies
    rms_allowance = RMS_FACTOR * widen * chance * max(RMS_OF_ROUNDING * rounding, math.hypot(*their_norms) / root)
    return Comparison(max(our_most) / allowance, math.hypot(*our_norms) / root / rms_allowance, allowance, floor)


def largest_difference(got: torch.Tensor, right: torch.Tensor) -> float:
    pairs = zip(got.reshape(-1).split(CHUNK), right.reshape(-1).split(CHUNK), strict=True)
    return max(float((ours.double() - theirs.double()).nan_to_num_(0, 0, 0).abs_().amax()) for ours, theirs in pairs)


def spelled(element: torch.Tensor) -> str:
    return f"{float(element):.6g}" if element.is_floating_point() else str(element.item())


def explain(
    name: str,
    got: torch.Tensor,
    exact: torch.Tensor | None,
    native: torch.Tensor,
    found: Comparison,
    shown: torch.Tensor | None = None,
) -> str:
    """Which element is wrong, where the wrong ones lie, and what that suggests.

    `shown` is the result as the candidate gave it, if `got` has had its valid differences taken out.
    """
    right = native if exact is None else exact
    masks, worst, worst_at, start = [], -1.0, 0, 0
    for error, _ in errors(got, right, native, is_discrete(native, exact), found.floor):
        masks.append((error > found.allowance).flatten())
        if (most := float(error.amax())) > worst:
            worst, worst_at = most, start + int(error.argmax())
        start += error.numel()
    got = got if shown is None else shown
    wrong = torch.cat(masks).view(got.shape)
    index = tuple(worst_at // math.prod(got.shape[dim + 1 :]) % size for dim, size in enumerate(got.shape))
    text = f"{name}[{', '.join(map(str, index))}] is {spelled(got[index])}, expected {spelled(right[index])}"
    if found.element <= 1:
        text += f"; the RMS error is {found.rms:.1f} times the allowance"
    else:
        text += f"; {int(torch.count_nonzero(wrong)):,} of {got.numel():,} elements are wrong, in {name}[{box(wrong)}]"
        poisoned = bits(got) == poison(got.dtype)
        if poisoned[index] and not (got.itemsize == 1 and (wrong & ~poisoned).any()):  # one byte may be so by chance
            return text + f"; {name}[{box(poisoned & wrong)}] was never written"
    if not is_discrete(native, exact) and (found.element <= 1 or worst < 0.02):
        text += ". Errors of this size come from a bias, or from lost precision: TF32, or sums and products in 16 bits"
    return text


def box(mask: torch.Tensor) -> str:
    """The smallest slices that hold every marked element."""
    slices = []
    for dim, size in enumerate(mask.shape):
        others = [other for other in range(mask.dim()) if other != dim]
        marked = (mask.any(dim=others) if others else mask).nonzero()
        first, last = int(marked[0]), int(marked[-1])
        slices.append(str(first) if first == last else ":" if last - first + 1 == size else f"{first}:{last + 1}")
    return ", ".join(slices)
