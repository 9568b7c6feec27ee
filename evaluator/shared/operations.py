"""Which of PyTorch's operations do arithmetic, and which only allocate, fill, view or copy."""

from typing import Any

import torch

UNWRITTEN = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
FILLED = {"zeros", "ones", "full", "zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}
COPIED = {
    "clone",
    "_to_copy",
    "cat",
    "stack",
    "repeat",
    "constant_pad_nd",
    "lift_fresh_copy",
    "arange",
    "scalar_tensor",
    "slice_backward",
    "select_backward",
}
HARMLESS = {
    *("fill_", "zero_", "copy_", "_unsafe_view", "set_", "resize_", "record_stream", "_local_scalar_dense"),
    *("is_pinned", "_pin_memory", "is_same_size", "detach_", "unsafe_split", "_record_function_enter_new"),
}
FAMILIES = {"matmul": ["mm", "bmm", "addmm", "baddbmm", "mv", "addmv", "dot", "_scaled_mm"]}  # as dispatch sees it


def is_arithmetic(func: Any) -> bool:
    viewing = func.is_view or torch.Tag.inplace_view in func.tags or func.namespace in ("prim", "profiler")
    name = func.overloadpacket.__name__
    return not (viewing or any(name in names for names in (UNWRITTEN, FILLED, COPIED, HARMLESS)))
