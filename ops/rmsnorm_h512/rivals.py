"""Other libraries' kernels for this op. `agent bench` times each whose package is installed."""

from collections.abc import Callable


def liger() -> Callable:
    from liger_kernel.ops.rms_norm import rms_norm_forward

    # Its "gemma" mode does all of the arithmetic in float32, as the reference does.
    return lambda x, weight: rms_norm_forward(x, weight, 1e-6, 0.0, "gemma", None)[0]


def flashinfer() -> Callable:
    from flashinfer.norm import rmsnorm

    return lambda x, weight: rmsnorm(x, weight, 1e-6)
