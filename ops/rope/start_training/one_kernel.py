"""The backward is the rotation by the opposite angle, so one kernel serves both and only cos and sin are saved. A
block loads several whole heads of a token in 16-byte vectors, and splits their pairs in registers."""

import torch
import triton
import triton.language as tl

KNOBS = {"TILE": [1024, 2048], "WARPS": [2, 1], "EVICT": ["", "evict_last"]}
TILE = 1024
WARPS = 2
EVICT = ""


@triton.jit(do_not_specialize=["seq_len", "heads"])
def rotate(
    X, Cos, Sin, Out, token_stride, head_stride, column_stride, seq_len, heads, sign,
    PAIRS: tl.constexpr, WIDTH: tl.constexpr, HEADS: tl.constexpr, EVICT: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    groups = tl.cdiv(heads, HEADS)
    token = (tl.program_id(0) // groups).to(tl.int64)
    # A tile is [heads / 2, 2, columns]. Its second axis lies within a thread, whose two heads share cos and sin.
    head = tl.arange(0, HEADS // 2)[:, None, None] + tl.arange(0, 2)[None, :, None] * (HEADS // 2)
    head = (tl.program_id(0) % groups).to(tl.int64) * HEADS + head
    column, pair = tl.arange(0, 2 * WIDTH)[None, None, :].to(tl.int64), tl.arange(0, WIDTH)[None, None, :]
    inside, turns = (head < heads) & (column < 2 * PAIRS), token < seq_len
    if EARLY:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    x = tl.load(X + token * token_stride + head * head_stride + column * column_stride, inside, eviction_policy=EVICT)
    # Each thread loads its own angles, so that nothing crosses shared memory.
    angle = tl.broadcast_to(token * PAIRS + pair, (HEADS // 2, 1, WIDTH))
    cos = tl.load(Cos + angle, turns & (pair < PAIRS))
    sin = tl.load(Sin + angle, turns & (pair < PAIRS)) * sign
    real, imaginary = tl.split(tl.reshape(x.to(tl.float32), (HEADS // 2, 2, WIDTH, 2)))
    turned = tl.reshape(tl.join(real * cos - imaginary * sin, real * sin + imaginary * cos), x.shape)
    tl.store(Out + (token * heads + head) * (2 * PAIRS) + column, tl.where(turns, turned.to(x.dtype), x), inside)


def rotated(x, cos, sin, sign):
    tokens, heads, size = x.shape
    out = x.new_empty(x.shape)
    width = next(1 << n for n in range(10) if size <= 2 << n)
    rows = max(2, TILE // (2 * width))
    early = torch.cuda.get_device_capability(x.device) >= (9, 0)
    rotate[(tokens * triton.cdiv(heads, rows),)](
        x, cos, sin, out, *x.stride(), cos.shape[0], heads, sign,
        size // 2, width, rows, EVICT, early, num_warps=WARPS, launch_pdl=early,
    )  # fmt: skip
    return out


class Rope(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, cos, sin):
        ctx.save_for_backward(cos, sin)
        return rotated(x, cos, sin, 1.0)

    @staticmethod
    def backward(ctx, incoming):
        return rotated(incoming, *ctx.saved_tensors, -1.0), None, None


def run(x, cos, sin, seq_len=None):
    return Rope.apply(x, cos.contiguous(), sin.contiguous())
