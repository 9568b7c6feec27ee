import torch
import triton
import triton.language as tl
from parts.activations import silu
from sizes import BLOCK


@triton.jit(do_not_specialize=["n"])
def swiglu(G, U, Y, n, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(G + at, mask=at < n).to(tl.float32)
    tl.store(Y + at, silu(gate) * tl.load(U + at, mask=at < n), mask=at < n)


class SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gate, up):
        y = torch.empty_like(gate)
        swiglu[(triton.cdiv(y.numel(), BLOCK),)](gate, up, y, y.numel(), BLOCK)
        return y


def run(gate, up):
    return SwiGLU.apply(gate.contiguous(), up.contiguous())
