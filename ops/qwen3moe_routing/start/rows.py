"""Several tokens to a block, and four maxima of each one's logits in registers. The full softmax's sum cancels."""

import torch
import triton
import triton.language as tl

KNOBS = {"ROWS": [16, 32, 64]}
ROWS = 32


@triton.jit(do_not_specialize=["tokens"])
def route(x, experts, weights, tokens, ROWS: tl.constexpr):
    t = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    e, place = tl.arange(0, 32)[None, :], tl.arange(0, 4)[None, :]
    logits = tl.load(x + t * 32 + e, t < tokens, 0.0).to(tl.float32)
    shares = tl.exp(logits - tl.max(logits, 1)[:, None])
    is_nan = tl.sum(shares, 1)[:, None] != tl.sum(shares, 1)[:, None]
    left = tl.where(is_nan, 0.0, shares)
    chosen, top = tl.zeros((ROWS, 4), tl.int32), tl.zeros((ROWS, 4), tl.float32)
    for rank in tl.static_range(4):
        best, at = tl.max(left, 1, return_indices=True, keep_dims=True)
        chosen, top = tl.where(place == rank, at, chosen), tl.where(place == rank, best, top)
        left = tl.where(e == at, -1.0, left)
    tl.store(experts + t * 4 + place, chosen, t < tokens)
    tl.store(weights + t * 4 + place, tl.where(is_nan, float("nan"), top / tl.sum(top, 1)[:, None]), t < tokens)


def run(x):
    experts, weights = x.new_empty(len(x), 4, dtype=torch.int64), x.new_empty(len(x), 4)
    route[(triton.cdiv(len(x), ROWS),)](x, experts, weights, len(x), ROWS)
    return experts, weights
