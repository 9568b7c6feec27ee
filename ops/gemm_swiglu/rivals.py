"""Other libraries' kernels for this op. `agent bench` times each whose package is installed."""

from collections.abc import Callable

import torch


def max_autotune() -> Callable:
    """Inductor's own products, with the activation fused into one of them, where they beat cuBLAS's."""

    def run(x, gate, up):
        return torch.nn.functional.silu(x @ gate.T) * (x @ up.T)

    return torch.compile(run, dynamic=False, mode="max-autotune-no-cudagraphs")


def liger() -> Callable:
    from liger_kernel.ops.swiglu import LigerSiLUMulFunction

    return lambda x, gate, up: LigerSiLUMulFunction.apply(x @ gate.T, x @ up.T)
