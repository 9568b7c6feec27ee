"""Other libraries' kernels for this op. Each packs the weights once, in its own way, and that is not timed."""

from collections.abc import Callable

import torch


def cublas_bfloat16() -> tuple[Callable, Callable]:
    """The model before it was quantised: four times the bytes."""

    def prepare(packed, scales):
        values = torch.stack([packed & 15, packed >> 4], dim=-1).view(len(packed), -1, 128)
        return ((values.to(scales.dtype) - 8) * scales[:, :, None]).flatten(1)

    return prepare, lambda x, packed, scales, weights: x @ weights.T


def int4pack_mm() -> tuple[Callable, Callable]:
    """PyTorch's tinygemm. It wants a byte's first column in the high half, and an offset beside each scale."""

    def prepare(packed, scales):
        tiles = torch._convert_weight_to_int4pack(packed << 4 | packed >> 4, 8)
        return tiles, torch.stack([scales.T, torch.zeros_like(scales.T)], dim=-1)

    return prepare, lambda x, packed, scales, ready: torch._weight_int4pack_mm(x, ready[0], 128, ready[1])
