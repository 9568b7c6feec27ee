"""The three products in one launch. Blocks that share rows run together, so x is read from memory once."""

import triton
import triton.language as tl

KNOBS = {"ROWS": [64, 128], "DEPTH": [32, 64], "STAGES": [3, 4]}
ROWS = 128
DEPTH = 32
STAGES = 3


@triton.jit(do_not_specialize=["M"])
def project(x, wq, bq, q, wk, bk, k, wv, bv, v, M, SIZE: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr):
    TILES: tl.constexpr = SIZE // 128
    which = tl.program_id(0) // TILES % 3
    if which == 0:
        w, bias, out = wq, bq, q
    elif which == 1:
        w, bias, out = wk, bk, k
    else:
        w, bias, out = wv, bv, v
    m = (tl.program_id(0) // (3 * TILES)).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    n = tl.program_id(0) % TILES * 128 + tl.arange(0, 128)[None, :]
    inner = tl.arange(0, DEPTH)
    total = tl.zeros((ROWS, 128), tl.float32)
    for start in range(0, SIZE, DEPTH):
        a = tl.load(x + start + (m * SIZE + inner[None, :]), mask=m < M, other=0.0)
        total = tl.dot(a, tl.load(w + start + (n * SIZE + inner[:, None])), total)
    tl.store(out + m * SIZE + n, total + tl.load(bias + n).to(tl.float32), mask=m < M)


def run(x, wq, bq, wk, bk, wv, bv):
    M, size = x.shape[0] * x.shape[1], x.shape[2]
    q, k, v = (x.new_empty(x.shape) for _ in range(3))
    grid = (triton.cdiv(M, ROWS) * 3 * (size // 128),)
    project[grid](x, wq, bq, q, wk, bk, k, wv, bv, v, M, size, ROWS, DEPTH, num_warps=8, num_stages=STAGES)
    return q, k, v
