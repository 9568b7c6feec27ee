import torch
import triton
import triton.language as tl


@triton.jit
def relu(X, Y, n, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(X + at, mask=at < n)
    tl.store(Y + at, tl.maximum(x, 0.0), mask=at < n)


def run(x):
    x = x.contiguous()
    y = torch.empty_like(x)
    relu[(triton.cdiv(x.numel(), 1024),)](x, y, x.numel(), BLOCK=1024)
    return y
