"""Other libraries' kernels for this op. `agent bench` times each whose package is installed."""

from collections.abc import Callable


def liger() -> Callable:
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    def run(x, w, target, ignore_index, reduction):
        return LigerFusedLinearCrossEntropyLoss(ignore_index=ignore_index, reduction=reduction)(w, x, target)

    return run


def liger_wide() -> Callable:
    """With chunks that may take 32 times the memory of x, and not as much as x."""
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

    def run(x, w, target, ignore_index, reduction):
        how = {"ignore_index": ignore_index, "reduction": reduction, "chunk_mem_const": 32}
        return liger_fused_linear_cross_entropy(x, w, target, **how)

    return run
