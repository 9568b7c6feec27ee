"""Gives a kernel's result the form and the strides of the reference's."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

Strides = Sequence[Sequence[int] | None]  # for each result; None stands for contiguous


def as_list(result: Any, names: Sequence[str]) -> list[Any]:
    """A result may be a tensor, a tuple, a list, or a dict by the names in the spec."""
    if not names:
        return []
    if isinstance(result, dict):
        return [result[name] for name in names] if set(result) == set(names) else list(result.values())
    return list(result) if isinstance(result, tuple | list) else [result]


def as_result(tensors: Sequence[Any]) -> Any:
    return tuple(tensors) if len(tensors) > 1 else tensors[0] if tensors else None


def restrided(tensor: torch.Tensor, strides: Sequence[int] | None) -> torch.Tensor:
    if strides is None:
        return tensor.contiguous()
    if tensor.stride() == tuple(strides):
        return tensor
    if all(size == 1 or a == b for size, a, b in zip(tensor.shape, tensor.stride(), strides, strict=True)):
        return tensor.as_strided(tensor.shape, strides)
    if 0 in strides:  # the reference returns an expanded view, which can't be written
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def conformed(result: Any, names: Sequence[str], strides: Strides) -> Any:
    """Returns `result` itself if it needs no change."""
    given = as_list(result, names)
    tensors = [restrided(tensor, wanted) for tensor, wanted in zip(given, strides, strict=True)]
    same = all(a is b for a, b in zip(given, tensors, strict=True))
    return result if same and type(result) is type(as_result(tensors)) else as_result(tensors)


def conforming(run: Callable[..., Any], names: Sequence[str], strides: Strides) -> Callable[..., Any]:
    return lambda *args: conformed(run(*args), names, strides)
