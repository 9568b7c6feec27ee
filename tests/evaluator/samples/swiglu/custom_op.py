import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit(do_not_specialize=["n"])
def swiglu(G, U, Y, n, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(G + at, mask=at < n).to(tl.float32)
    tl.store(Y + at, gate / (1 + libdevice.exp(-gate)) * tl.load(U + at, mask=at < n), mask=at < n)


@torch.library.custom_op("samples::swiglu", mutates_args=())
def fused(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    y = torch.empty_like(gate)
    swiglu[(triton.cdiv(y.numel(), 1024),)](gate, up, y, y.numel(), BLOCK=1024)
    return y


@fused.register_fake
def shape_only(gate, up):
    return torch.empty_like(gate)


def run(gate, up):
    return fused(gate.contiguous(), up.contiguous())
