"""One kernel in place of the chain of casts, products, stack and cat. The copied tail is fused in by a mask."""

import torch
import triton
import triton.language as tl

KNOBS = {"HEADS": [4, 8, 16, 32], "WARPS": [2, 4, 8]}
HEADS = 8
WARPS = 4


@triton.jit(do_not_specialize=["seq_len", "heads"])
def rotate(x, cos, sin, out, seq_len, heads, PAIRS: tl.constexpr, WIDTH: tl.constexpr, HEADS: tl.constexpr):
    groups = tl.cdiv(heads, HEADS)
    token = (tl.program_id(0) // groups).to(tl.int64)
    head = tl.program_id(0) % groups * HEADS + tl.arange(0, HEADS)[:, None]
    pair = tl.arange(0, WIDTH)[None, :]
    inside = (head < heads) & (pair < PAIRS)
    even = ((token * heads + head) * PAIRS + pair) * 2
    real = tl.load(x + even, mask=inside).to(tl.float32)
    imaginary = tl.load(x + even + 1, mask=inside).to(tl.float32)
    turns = token < seq_len
    c = tl.load(cos + token * PAIRS + pair, mask=turns & (pair < PAIRS))
    s = tl.load(sin + token * PAIRS + pair, mask=turns & (pair < PAIRS))
    tl.store(out + even, tl.where(turns, real * c - imaginary * s, real), mask=inside)
    tl.store(out + even + 1, tl.where(turns, real * s + imaginary * c, imaginary), mask=inside)


def run(x, cos, sin, seq_len=None):
    tokens, heads, width = x.shape
    out = torch.empty_like(x)
    rotate[(tokens * triton.cdiv(heads, HEADS),)](
        x, cos, sin, out, cos.shape[0], heads, width // 2, triton.next_power_of_2(width // 2), HEADS, num_warps=WARPS
    )
    return out
