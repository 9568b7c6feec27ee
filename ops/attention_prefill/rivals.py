"""Other libraries' kernels for this op. `agent bench` times each whose package is installed."""

from collections.abc import Callable

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel


def _by(backend: SDPBackend) -> Callable:
    def run(q, k, v):
        with sdpa_kernel(backend):
            return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    return run


def cudnn() -> Callable:
    return _by(SDPBackend.CUDNN_ATTENTION)


def flash_attention_2() -> Callable:
    return _by(SDPBackend.FLASH_ATTENTION)
