"""A tiled product, with the bias and GELU applied to each tile before it is stored."""

import triton
import triton.language as tl

KNOBS = {"ROWS": [64, 128], "DEPTH": [32, 64], "STAGES": [3, 4]}
ROWS = 128
DEPTH = 32
STAGES = 3


@triton.jit(do_not_specialize=["M"])
def linear_gelu(x, w, bias, out, M, N: tl.constexpr, K: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr):
    m = (tl.program_id(0) // (N // 128)).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    n = tl.program_id(0) % (N // 128) * 128 + tl.arange(0, 128)[None, :]
    k = tl.arange(0, DEPTH)
    total = tl.zeros((ROWS, 128), tl.float32)
    for start in range(0, K, DEPTH):
        a = tl.load(x + start + (m * K + k[None, :]), mask=m < M, other=0.0)
        total = tl.dot(a, tl.load(w + start + (n * K + k[:, None])), total)
    total += tl.load(bias + n).to(tl.float32)
    tl.store(out + m * N + n, 0.5 * total * (1 + tl.erf(total * 0.7071067811865476)), mask=m < M)


def run(x, fc1_weight, fc1_bias):
    M, (N, K) = x.shape[0] * x.shape[1], fc1_weight.shape
    out = x.new_empty(*x.shape[:2], N)
    grid = (triton.cdiv(M, ROWS) * (N // 128),)
    linear_gelu[grid](x, fc1_weight, fc1_bias, out, M, N, K, ROWS, DEPTH, num_warps=8, num_stages=STAGES)
    return out
