"""Other libraries' kernels for this op. `agent bench` times each whose package is installed."""

from collections.abc import Callable


def liger() -> Callable:
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    def run(x, w, target, ignore_index, reduction):
        return LigerFusedLinearCrossEntropyLoss(ignore_index=ignore_index, reduction=reduction)(w, x, target)

    return run
