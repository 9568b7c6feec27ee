"""Other libraries' kernels for this op. `agent bench` times each whose package is installed."""

from collections.abc import Callable


def liger() -> Callable:
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    loss = LigerFusedLinearCrossEntropyLoss(reduction="none")
    return lambda x, w, target: loss(w, x, target)
