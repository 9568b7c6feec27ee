"""Tells whether a call's tensors are like those that a plan was made for, and whether it needs a derivative.

PyTorch's quickest ways are private, so each has a public one behind it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad


def traits(tensor: torch.Tensor) -> tuple[Any, ...]:
    return type(tensor), tensor.dtype, tensor.device, tensor.shape, tensor.stride(), tensor.is_neg()


def alike(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """A test that other tensors have the type, dtype, device, shape and strides of these.

    The one that torch.compile uses takes a fifth of the time that Python needs to read them.
    """
    try:
        from torch._C._dynamo.guards import TensorGuards

        test = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
        if test(*tensors) is True:
            return test
    except (ImportError, AttributeError, TypeError):
        pass
    wanted = list(map(traits, tensors))
    return lambda *given: all(map(torch.is_tensor, given)) and list(map(traits, given)) == wanted


def are_plain(*tensors: Any) -> bool:
    """Not so under vmap or in forward mode, nor for a subclass."""
    given = [each for each in tensors if each is not None]
    is_plain = all(type(each) in (torch.Tensor, torch.nn.Parameter) for each in given)
    return (
        is_plain
        and not any(map(torch._C._functorch.is_functorch_wrapped_tensor, given))
        and not in_forward_mode(*given)
    )


def in_forward_mode(*tensors: torch.Tensor | None) -> bool:
    level = getattr(forward_ad, "_current_level", None)
    if level is None:
        return any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors if tensor is not None)
    return level >= 0
