"""Other libraries' kernels for this op. `agent bench` times each whose package is installed."""

from collections.abc import Callable

import torch


def grouped_mm() -> Callable:
    return lambda x, w, ends: torch._grouped_mm(x, w.transpose(1, 2), ends)
