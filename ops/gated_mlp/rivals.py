"""Other libraries' kernels for this op. `agent bench` times each whose package is installed."""

from collections.abc import Callable


def liger() -> Callable:
    from liger_kernel.ops.swiglu import LigerSiLUMulFunction

    return lambda x, gate, up, down: LigerSiLUMulFunction.apply(x @ gate.T, x @ up.T) @ down.T
