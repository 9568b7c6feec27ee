"""Other libraries' kernels for this op. `agent bench` times each whose package is installed."""

from collections.abc import Callable

import torch


def scaled_mm() -> Callable:
    return lambda a, b, a_scale, b_scale: torch._scaled_mm(
        a, b.T, a_scale, b_scale.view(1, -1), out_dtype=torch.bfloat16
    )
