"""Gives a kernel's entry what it relies on its caller for: packed weights, and an allocator for Triton."""

import contextvars
from collections.abc import Sequence
from typing import Any

import torch

from .prepared import Prepared, Run


def equipped(module: Any, function: str, constants: Sequence[int], makes_descriptors: bool) -> Run:
    wrap = with_allocator if makes_descriptors else lambda each: each
    run, prepare = wrap(getattr(module, function)), getattr(module, "prepare", None) if constants else None
    return Prepared(run, wrap(prepare), constants) if callable(prepare) else run


def allocate(size: int, alignment: int, stream: int | None) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def with_allocator(function: Run) -> Run:
    """`tl.make_tensor_descriptor` needs one. It is set for the call alone, so the caller's own stays."""
    import triton  # CUDA kernels never need it

    def call(*args: Any) -> Any:
        triton.set_allocator(allocate)
        return function(*args)

    return lambda *args: contextvars.copy_context().run(call, *args)
