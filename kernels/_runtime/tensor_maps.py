"""Tensor maps, which tell the copy engine (TMA) a tensor's shape and the box to move."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import torch

from .libcuda import INVALID_CONTEXT, check, driver, enter_context

SIZE, ALIGNMENT = 128, 64  # of a CUtensorMap
SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}  # CUtensorMapSwizzle, by bytes
PROMOTIONS = {0: 0, 64: 1, 128: 2, 256: 3}  # CUtensorMapL2promotion, by bytes
# CUtensorMapDataType. Only a reducing store tells one type from another of its width.
TYPES = {torch.int32: 3, torch.int64: 5, torch.float16: 6, torch.float32: 7, torch.float64: 8, torch.bfloat16: 9}
UNSIGNED = {1: 0, 2: 1, 4: 2, 8: 4}
Room = ctypes.c_char * (SIZE + ALIGNMENT)


def tensor_map(tensor: torch.Tensor, box: Sequence[int], swizzle: int = 0, l2: int = 128) -> bytes:
    """An argument for a `const __grid_constant__ CUtensorMap` parameter. It does not keep the tensor alive.

    `box` is in the tensor's order of dimensions; a kernel gives its coordinates innermost first.
    `swizzle` and `l2`, the unit in which L2 is filled, are in bytes.
    """
    return encoded(
        tensor.data_ptr(), tensor.get_device(), tensor.dtype, tensor.shape, tensor.stride(), (*box,), swizzle, l2
    )


@functools.lru_cache(maxsize=4096)
def encoded(
    address: int,
    device: int,
    dtype: torch.dtype,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    box: tuple[int, ...],
    swizzle: int,
    l2: int,
) -> bytes:
    kind, rank, rest = described(address % 16, dtype, shape, strides, box, swizzle, l2)
    if device < 0:  # in a build, where nothing is launched
        return bytes(SIZE)
    room = Room()
    start = -ctypes.addressof(room) % ALIGNMENT
    given = ctypes.byref(room, start), kind, rank, ctypes.c_void_p(address), *rest
    if (code := driver().cuTensorMapEncodeTiled(*given)) == INVALID_CONTEXT:
        enter_context(device)
        code = driver().cuTensorMapEncodeTiled(*given)
    if code:
        check(code, f"making a tensor map with the box {list(box)} over {list(shape)}")
    return room.raw[start : start + SIZE]


@functools.lru_cache(maxsize=4096)
def described(
    offset: int,
    dtype: torch.dtype,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    box: tuple[int, ...],
    swizzle: int,
    l2: int,
) -> tuple[int, int, tuple[Any, ...]]:
    """The driver's arguments besides the address. They take most of a map's host time, and a new tensor shares them."""
    # The stride of a size of 1 is never used, and PyTorch leaves it arbitrary.
    steps = [stride * dtype.itemsize if size > 1 else 16 for size, stride in zip(shape[:-1], strides, strict=False)]
    if problem := misfit(offset, dtype.itemsize, shape, strides, steps, box, swizzle, l2):
        raise ValueError(
            f"no tensor map has the box {list(box)} over {list(shape)} with strides {list(strides)}: {problem}"
        )
    rank = len(shape)
    wide, narrow = ctypes.c_uint64 * rank, ctypes.c_uint32 * rank
    sizes = wide(*shape[::-1]), wide(*steps[::-1]), narrow(*box[::-1]), narrow(*[1] * rank)
    return TYPES.get(dtype, UNSIGNED[dtype.itemsize]), rank, (*sizes, 0, SWIZZLES[swizzle], PROMOTIONS[l2], 0)


def misfit(
    address: int,
    width: int,
    shape: Sequence[int],
    strides: Sequence[int],
    steps: Sequence[int],
    box: Sequence[int],
    swizzle: int,
    l2: int,
) -> str | None:
    """The driver would say only "invalid argument", and only on a GPU."""
    if not 1 <= len(shape) <= 5 or len(box) != len(shape):
        return "both need the same number of dimensions, from 1 to 5"
    rules = {
        "swizzle is 0, 32, 64 or 128": swizzle in SWIZZLES,
        "l2 is 0, 64, 128 or 256": l2 in PROMOTIONS,
        "each size must be from 1 to 2**32": all(1 <= size <= 2**32 for size in shape),
        "each side of the box must be from 1 to 256": all(1 <= side <= 256 for side in box),
        "the last stride must be 1": strides[-1] == 1 or shape[-1] == 1,
        "the address and the other strides must be multiples of 16 bytes": not any(n % 16 for n in (address, *steps)),
        "the box's rows must be a multiple of 16 bytes": box[-1] * width % 16 == 0,
        f"the box's rows may be no wider than the swizzle, {swizzle} bytes": not swizzle or box[-1] * width <= swizzle,
    }
    return next((rule for rule, holds in rules.items() if not holds), None)
