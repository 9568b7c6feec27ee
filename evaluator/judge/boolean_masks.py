"""Makes a boolean mask keep its keys out of the reference's attention, whatever their scores.

For cuDNN, which it prefers on an H100, PyTorch 2.11 turns False into -65504, and a larger score outweighs that.
A result so far off would widen the allowance, and excuse a kernel with the same fault.
"""

import contextlib
import math
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

SPELLINGS = (
    torch.nn.functional.scaled_dot_product_attention,
    torch.ops.aten.scaled_dot_product_attention,
    torch.ops.aten.scaled_dot_product_attention.default,
)


class InfiniteMasks(TorchFunctionMode):
    """A mode that hands attention -inf for False, as PyTorch does for its other backends."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def attention(query: torch.Tensor, key: Any, value: Any, attn_mask: Any = None, *rest: Any, **more: Any) -> Any:
            if attn_mask is not None and attn_mask.dtype == torch.bool:
                attn_mask = torch.where(attn_mask, query.new_zeros(()), -math.inf)
            return func(query, key, value, attn_mask, *rest, **more)

        return (attention if func in SPELLINGS else func)(*args, **kwargs or {})


def infinite_masks(reference: str) -> contextlib.AbstractContextManager[Any]:
    """A mode slows every call of PyTorch's, so a reference without attention gets none."""
    return InfiniteMasks() if "scaled_dot_product_attention" in reference else contextlib.nullcontext()
