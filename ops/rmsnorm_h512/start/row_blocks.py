"""A few whole rows to a program: one read, one reduction in registers, one write."""

import torch
import triton
import triton.language as tl

KNOBS = {"ROWS": [1, 2, 4, 8], "WARPS": [1, 4]}
ROWS = 4
WARPS = 4


@triton.jit(do_not_specialize=["rows"])
def normalise(x, weight, out, rows, WIDTH: tl.constexpr, ROWS: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, WIDTH)[None, :]
    values = tl.load(x + row * WIDTH + column, mask=row < rows, other=0.0).to(tl.float32)
    gain = tl.load(weight + column).to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values, axis=1, keep_dims=True) / WIDTH + 1e-6)
    tl.store(out + row * WIDTH + column, values * scale * gain, mask=row < rows)


def run(hidden_states, weight):
    rows, width = hidden_states.shape
    out = torch.empty_like(hidden_states)
    normalise[(triton.cdiv(rows, ROWS),)](hidden_states, weight, out, rows, width, ROWS, num_warps=WARPS)
    return out
