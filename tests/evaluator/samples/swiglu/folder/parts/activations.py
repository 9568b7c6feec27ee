import triton
import triton.language as tl
from sizes import ONE

UNIT = tl.constexpr(ONE)


@triton.jit
def silu(x):
    return x / (UNIT + tl.exp(-x))
