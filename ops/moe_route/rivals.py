"""Other libraries' kernels for this op. `agent bench` times each whose package is installed."""

from collections.abc import Callable

import torch


def topk_in_bfloat16() -> Callable:
    """PyTorch's selection makes half as many passes over 16 bits."""

    def run(logits, k):
        top, experts = logits.topk(k, dim=-1)
        return top.softmax(-1, dtype=torch.float32), experts

    return run
