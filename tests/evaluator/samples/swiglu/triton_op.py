import torch
import triton
import triton.language as tl


@triton.jit(do_not_specialize=["n"])
def swiglu(G, U, Y, n, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(G + at, mask=at < n).to(tl.float32)
    tl.store(Y + at, (gate * tl.sigmoid(gate)).to(tl.bfloat16) * tl.load(U + at, mask=at < n), mask=at < n)


@torch.library.triton_op("samples::swiglu", mutates_args=())
def fused(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    y = torch.empty_like(gate)
    launcher = torch.library.wrap_triton(swiglu)
    launcher[lambda meta: (triton.cdiv(y.numel(), meta["BLOCK"]),)](gate, up, y, y.numel(), BLOCK=1024)
    return y


def run(gate, up):
    return fused(gate.contiguous(), up.contiguous())
