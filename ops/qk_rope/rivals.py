"""Other libraries' kernels for this op. `agent bench` times each whose package is installed."""

from collections.abc import Callable


def liger() -> Callable:
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction
    from liger_kernel.transformers.rope import liger_rotary_pos_emb

    def run(q, k, cos, sin, q_gain, k_gain, eps):
        q, k = (
            x if gain is None else LigerRMSNormFunction.apply(x, gain, eps) for x, gain in [(q, q_gain), (k, k_gain)]
        )
        return liger_rotary_pos_emb(q.transpose(1, 2), k.transpose(1, 2), cos, sin)

    return run
