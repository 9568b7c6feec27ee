"""A plain tiled product on tensor cores. A is read once, so its lines are marked to leave L2 first."""

import triton
import triton.language as tl

KNOBS = {"ROWS": [64, 128], "DEPTH": [64, 128], "WARPS": [4, 8], "STAGES": [3, 4]}
ROWS = 128
DEPTH = 128
WARPS = 8
STAGES = 3


@triton.jit(do_not_specialize=["M"])
def multiply(A, B, C, M, N: tl.constexpr, K: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr):
    m = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    n = tl.arange(0, N)[None, :]
    k = tl.arange(0, DEPTH)
    total = tl.zeros((ROWS, N), tl.float32)
    for start in range(0, K, DEPTH):
        a = tl.load(A + m * K + start + k[None, :], mask=m < M, other=0.0, eviction_policy="evict_first")
        b = tl.load(B + n * K + start + k[:, None])
        total = tl.dot(a, b, total)
    tl.store(C + m * N + n, total, mask=m < M)


def run(A, B):
    (M, K), N = A.shape, B.shape[0]
    C = A.new_empty(M, N)
    multiply[(triton.cdiv(M, ROWS),)](A, B, C, M, N, K, ROWS, DEPTH, num_warps=WARPS, num_stages=STAGES)
    return C
