import torch
import triton
import triton.language as tl


@triton.jit
def softmax(X, Y, N: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * N + tl.arange(0, BLOCK)
    most = tl.full((), -1e30, tl.float32)
    total = tl.zeros((), tl.float32)
    for start in range(0, N, BLOCK):
        x = tl.load(X + at + start).to(tl.float32)
        higher = tl.maximum(most, tl.max(x))
        total = total * tl.exp(most - higher) + tl.sum(tl.exp(x - higher))
        most = higher
    for start in range(0, N, BLOCK):
        x = tl.load(X + at + start).to(tl.float32)
        tl.store(Y + at + start, tl.exp(x - most) / total)


def run(x):
    x = x.contiguous()
    y = torch.empty_like(x)
    softmax[(x.shape[0],)](x, y, x.shape[1], BLOCK=8192, num_warps=16)
    return y
