import torch
import triton
import triton.language as tl


@triton.jit
def product(a, b, a_scale, b_scale, out, M, N: tl.constexpr, K: tl.constexpr):
    rows = tl.program_id(0).to(tl.int64) * 64 + tl.arange(0, 64)[:, None]
    columns, inner = tl.arange(0, N)[None, :], tl.arange(0, K)
    left = tl.load(a + rows * K + inner[None, :], mask=rows < M, other=0.0).to(tl.float16)
    right = tl.load(b + columns * K + inner[:, None]).to(tl.float16)
    scaled = tl.dot(left, right) * tl.load(a_scale + rows, mask=rows < M) * tl.load(b_scale)
    tl.store(out + rows * N + columns, scaled, mask=rows < M)


def run(*args, **kwargs):
    A, B, a_scale, b_scale = args
    C = torch.empty(len(A), len(B), dtype=torch.bfloat16, device=A.device)
    product[(triton.cdiv(len(A), 64),)](A, B, a_scale, b_scale, C, len(A), *B.shape)
    return {"C": C}
