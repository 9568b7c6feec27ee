"""Other libraries' kernels for this op. `agent bench` times each whose package is installed."""

from collections.abc import Callable


def liger() -> Callable:
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction

    return LigerRMSNormFunction.apply
