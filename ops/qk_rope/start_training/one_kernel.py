"""One launch each way for both tensors. A block takes eight heads, of q or of k, of a few tokens, and its neighbours
take their other heads, so cos and sin leave memory once. A head is loaded as two halves, so each thread holds both
columns of its pairs. The backward recomputes the norm, and each block leaves its share of a gain's gradient in
float32, for a second kernel to add in a fixed order. Without gains, only cos and sin are saved."""

import torch
import triton
import triton.language as tl

KNOBS = {"EVICT": ["evict_last", ""], "STEPS": [4, 8], "WARPS": [4, 2]}
EVICT = "evict_last"
STEPS = 4  # tiles for each block that sums a gain's gradient
WARPS = 4


@triton.jit
def halves(X, strides, batch, position, head, inside, SIZE: tl.constexpr, EVICT: tl.constexpr):
    row = X + batch * strides[0] + position * strides[1] + head * strides[2]
    column = tl.arange(0, SIZE // 2)[None, None, :].to(tl.int64)
    low = tl.load(row + column * strides[3], inside, 0.0, eviction_policy=EVICT)
    high = tl.load(row + (column + SIZE // 2) * strides[3], inside, 0.0, eviction_policy=EVICT)
    return low.to(tl.float32), high.to(tl.float32)


@triton.jit
def rotate(
    In, in_strides, X, x_strides, Gain, Out, Shares, heads, group, span,
    Cos, cos_strides, Sin, sin_strides, tokens, length, eps,
    BACKWARD: tl.constexpr, SIZE: tl.constexpr, TOKENS: tl.constexpr, STEPS: tl.constexpr, EVICT: tl.constexpr,
):  # fmt: skip
    # A tile is [tokens x 4 heads, 2, half]. Its second axis lies within a thread, whose two heads share cos and sin.
    row = tl.arange(0, TOKENS * 4)[:, None, None]
    head = (group * 8 + tl.arange(0, 2)[None, :, None] * 4 + row % 4).to(tl.int64)
    low = tl.arange(0, SIZE // 2)[None, None, :]
    high = low + SIZE // 2
    if Gain is not None:
        gain_low, gain_high = tl.load(Gain + low).to(tl.float32), tl.load(Gain + high).to(tl.float32)
    sum_low, sum_high = tl.zeros((TOKENS * 4, SIZE // 2), tl.float32), tl.zeros((TOKENS * 4, SIZE // 2), tl.float32)
    for step in range(STEPS):
        token = (span * STEPS + step) * TOKENS + row // 4
        batch, position = (token // length).to(tl.int64), (token % length).to(tl.int64)
        inside = (token < tokens) & (head < heads)
        a, b = halves(In, in_strides, batch, position, head, inside, SIZE, EVICT)
        if BACKWARD and Gain is not None:
            x, y = halves(X, x_strides, batch, position, head, inside, SIZE, EVICT)
        cos_low, cos_high = halves(Cos, cos_strides, batch, position, 0, token < tokens, SIZE, "")
        sin_low, sin_high = halves(Sin, sin_strides, batch, position, 0, token < tokens, SIZE, "")
        if BACKWARD:
            a, b = a * cos_low + b * sin_high, b * cos_high - a * sin_low
            if Gain is not None:
                scale = tl.rsqrt(tl.sum(x * x + y * y, 2, keep_dims=True) / SIZE + eps)
                x, y = x * scale, y * scale
                sum_low += tl.sum(a * x, 1)
                sum_high += tl.sum(b * y, 1)
                a, b = a * gain_low, b * gain_high
                along = tl.sum(a * x + b * y, 2, keep_dims=True) / SIZE
                a, b = (a - x * along) * scale, (b - y * along) * scale
        else:
            scale = 1.0  # It is applied last, or the compiler delays the loads of cos and sin until after its sum.
            if Gain is not None:
                scale = tl.rsqrt(tl.sum(a * a + b * b, 2, keep_dims=True) / SIZE + eps)
                a, b = a * gain_low, b * gain_high
            a, b = (a * cos_low - b * sin_low) * scale, (b * cos_high + a * sin_high) * scale
        out = Out + (token.to(tl.int64) * heads + head) * SIZE
        tl.store(out + low, a, inside)
        tl.store(out + high, b, inside)
    if Shares is not None:
        share = Shares + (span.to(tl.int64) * tl.cdiv(heads, 8) + group) * SIZE + tl.arange(0, SIZE // 2)
        tl.store(share, tl.sum(sum_low, 0))
        tl.store(share + SIZE // 2, tl.sum(sum_high, 0))


@triton.jit(do_not_specialize=["heads", "kv_heads", "tokens", "length"])
def rotate_both(
    QIn, q_in_strides, Q, q_strides, QGain, QOut, QShares, heads,
    KIn, k_in_strides, K, k_strides, KGain, KOut, KShares, kv_heads,
    Cos, cos_strides, Sin, sin_strides, tokens, length, eps,
    BACKWARD: tl.constexpr, SIZE: tl.constexpr, TOKENS: tl.constexpr, STEPS: tl.constexpr, EVICT: tl.constexpr,
    EARLY: tl.constexpr,
):  # fmt: skip
    # The backward begins with the last tokens, which are the likeliest to be still in L2.
    block = tl.num_programs(0) - 1 - tl.program_id(0) if BACKWARD else tl.program_id(0)
    q_groups = tl.cdiv(heads, 8)
    groups = q_groups + tl.cdiv(kv_heads, 8)
    span, group = block // groups, block % groups
    if EARLY:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    if group < q_groups:
        rotate(
            QIn, q_in_strides, Q, q_strides, QGain, QOut, QShares, heads, group, span,
            Cos, cos_strides, Sin, sin_strides, tokens, length, eps, BACKWARD, SIZE, TOKENS, STEPS, EVICT,
        )  # fmt: skip
    else:
        rotate(
            KIn, k_in_strides, K, k_strides, KGain, KOut, KShares, kv_heads, group - q_groups, span,
            Cos, cos_strides, Sin, sin_strides, tokens, length, eps, BACKWARD, SIZE, TOKENS, STEPS, EVICT,
        )  # fmt: skip


@triton.jit
def add_rows(Shares, Total, rows, SIZE: tl.constexpr):
    if Shares is not None:
        column = tl.program_id(0) * 8 + tl.arange(0, 8)
        total = tl.zeros((2048, 8), tl.float32)
        for first in range(0, rows, 2048):
            row = first + tl.arange(0, 2048)[:, None].to(tl.int64)
            total += tl.load(Shares + row * SIZE + column[None, :], row < rows, 0.0)
        tl.store(Total + column, tl.sum(total, 0))


@triton.jit(do_not_specialize=["q_rows", "k_rows"])
def add_shares(QShares, KShares, QTotal, KTotal, q_rows, k_rows, SIZE: tl.constexpr, EARLY: tl.constexpr):
    if EARLY:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    if tl.program_id(1) == 0:
        add_rows(QShares, QTotal, q_rows, SIZE)
    else:
        add_rows(KShares, KTotal, k_rows, SIZE)


def rotated(given, cos, sin, gains, eps, saved=None, summed=(False, False)):
    """With the forward's inputs as `saved`, this is the backward, and `summed` says which gains want a gradient."""
    batch, length, _, size = given[0].shape
    tile, steps = WARPS * 128 // size, STEPS if any(summed) else 1
    spans = triton.cdiv(batch * length, tile * steps)
    blocks = [spans * triton.cdiv(each.shape[2], 8) for each in given]
    results = [each.new_empty(each.shape) for each in given]
    shares = [cos.new_empty((blocks[n], size), dtype=torch.float32) if summed[n] else None for n in range(2)]
    totals = [gains[n].new_empty(size) if summed[n] else None for n in range(2)]
    args = []
    for each, x, gain, result, share in zip(given, saved or (None, None), gains, results, shares, strict=True):
        args += [each, each.stride(), x, None if x is None else x.stride(), gain, result, share, each.shape[2]]
    for table in (cos, sin):
        args += [table, (table.stride(0), table.stride(1), 0, table.stride(2))]
    early = torch.cuda.get_device_capability(cos.device) >= (9, 0)
    # Without a budget, the compiler saves registers by holding back half of the loads. A norm's backward needs more.
    registers = 80 if all(x is None for x in saved or ()) else None
    rotate_both[(sum(blocks),)](
        *args, batch * length, length, eps,
        saved is not None, size, tile, steps, EVICT, early, num_warps=WARPS, maxnreg=registers, launch_pdl=early,
    )  # fmt: skip
    if any(summed):
        add_shares[(size // 8, 2)](*shares, *totals, *blocks, size, early, num_warps=16, launch_pdl=early)
    return *results, *totals


class QkRope(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, q_gain, k_gain, cos, sin, eps):
        ctx.eps = eps
        ctx.save_for_backward(None if q_gain is None else q, None if k_gain is None else k, q_gain, k_gain, cos, sin)
        return rotated((q, k), cos, sin, (q_gain, k_gain), eps)[:2]

    @staticmethod
    def backward(ctx, *incoming):
        q, k, q_gain, k_gain, cos, sin = ctx.saved_tensors
        found = rotated(incoming, cos, sin, (q_gain, k_gain), ctx.eps, (q, k), ctx.needs_input_grad[2:4])
        return *found, None, None, None


def run(q, k, cos, sin, q_gain, k_gain, eps):
    gains = (None if gain is None else gain.contiguous() for gain in (q_gain, k_gain))
    queries, keys = QkRope.apply(q, k, *gains, cos, sin, eps)
    return queries.transpose(1, 2), keys.transpose(1, 2)
