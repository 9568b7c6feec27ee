"""Whole rows stay in registers, so each byte moves once, and only the sum and the gain are saved.

The backward has one program for each SM, which streams rows through a pipeline and keeps its share of the gain's
gradient in registers. A small kernel then adds the shares in a fixed order.
"""

import torch
import triton
import triton.language as tl

KNOBS = {"KEEP": [2, 1, 0], "PER_THREAD": [16, 32], "STAGES": [3, 4], "BLOCKS_PER_SM": [1, 2]}
KEEP = 2  # what L2 is asked to hold on to: nothing, the inputs, or the sum
PER_THREAD = 16
STAGES = 3
BLOCKS_PER_SM = 1


@triton.jit
def wait_for_inputs(EARLY: tl.constexpr):
    if EARLY:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit(do_not_specialize=["rows"])
def add_and_normalise(
    x, residual, gain, out, summed, rows, columns, eps,
    ROWS: tl.constexpr, WIDTH: tl.constexpr, KEEP: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    policy: tl.constexpr = "evict_last" if KEEP == 1 else ""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, WIDTH)[None, :]
    at, inside = row * columns + column, (row < rows) & (column < columns)
    wait_for_inputs(EARLY)
    left = tl.load(x + at, mask=inside, other=0.0, eviction_policy=policy).to(tl.float32)
    right = tl.load(residual + at, mask=inside, other=0.0, eviction_policy=policy).to(tl.float32)
    gains = tl.load(gain + column, mask=column < columns)
    total = (left + right).to(tl.bfloat16)
    tl.store(summed + at, total, mask=inside, eviction_policy="evict_last" if KEEP == 2 else "")
    wide = total.to(tl.float32)
    scale = tl.rsqrt(tl.sum(wide * wide, axis=1, keep_dims=True) / columns + eps)
    tl.store(out + at, wide * scale * gains, mask=inside)


@triton.jit(do_not_specialize=["rows"])
def differentiate(
    summed, gain, d_out, d_summed, d_x, shares, rows, columns, eps,
    ROWS: tl.constexpr, WIDTH: tl.constexpr, STAGES: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    row, column = tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    at, tiles = row * columns + column, tl.cdiv(rows, ROWS)
    if EARLY:
        tl.extra.cuda.gdc_wait()
    # In the tile's shape, so that it has the tile's layout.
    gain, share = tl.broadcast_to(gain + column, ROWS, WIDTH), tl.zeros((ROWS, WIDTH), tl.float32)
    if STAGES > 1:  # the widest rows have no pipeline, and read again from the cache what registers can't hold
        gains = tl.load(gain, mask=column < columns, other=0.0)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), num_stages=STAGES):
        first = (tiles - 1 - tile) * ROWS  # the last rows are the likeliest to be in L2 still
        start, inside = first.to(tl.int64) * columns, (row < rows - first) & (column < columns)
        wide = tl.load(summed + start + at, mask=inside, other=0.0).to(tl.float32)
        given = tl.load(d_out + start + at, mask=inside, other=0.0).to(tl.float32)
        scale = tl.rsqrt(tl.sum(wide * wide, axis=1, keep_dims=True) / columns + eps)
        unit = wide * scale
        if d_x is not None:
            if STAGES == 1:
                gains = tl.load(gain, mask=inside, other=0.0)
            d_unit = given * gains
            along = tl.sum(d_unit * unit, axis=1, keep_dims=True) / columns
            total = scale * (d_unit - unit * along)
            if d_summed is not None:
                total += tl.load(d_summed + start + at, mask=inside)
            tl.store(d_x + start + at, total, mask=inside)
        if STAGES == 1:
            given = tl.load(d_out + start + at, mask=inside, other=0.0, eviction_policy="evict_first")
        share += given * unit
    if EARLY:  # any sooner, and the next kernel's programs would crowd onto the few idle SMs
        tl.extra.cuda.gdc_launch_dependents()
    if shares is not None:
        share = tl.sum(share, axis=0, keep_dims=True)
        tl.store(shares + tl.program_id(0) * columns + column, share, mask=column < columns)


@triton.jit(do_not_specialize=["count"])
def add_shares(shares, d_gain, count, columns, MOST: tl.constexpr, WIDTH: tl.constexpr, EARLY: tl.constexpr):
    share, column = tl.arange(0, MOST)[:, None], tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    wait_for_inputs(EARLY)
    tl.store(d_gain + column, tl.sum(tl.load(shares + share * columns + column, mask=share < count, other=0.0), axis=0))


def early_launch(device):
    able = torch.cuda.get_device_capability(device) >= (9, 0)
    return {"EARLY": able, "launch_pdl": able}


def tile_of(columns, elements):
    width = 64
    while width < columns:
        width *= 2
    return max(elements // width, 1), width


class AddAndNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, residual, gain, eps):
        rows, columns = x.shape
        out, summed = torch.empty_like(x), torch.empty_like(x)
        together, width = tile_of(columns, 2048)
        add_and_normalise[(triton.cdiv(rows, together),)](
            x, residual, gain, out, summed, rows, columns, eps,
            together, width, KEEP, num_warps=min(together * width // (32 * PER_THREAD), 16), **early_launch(x.device),
        )  # fmt: skip
        ctx.save_for_backward(summed, gain)
        ctx.set_materialize_grads(False)
        ctx.eps = eps
        return out, summed

    @staticmethod
    def backward(ctx, d_out, d_summed):
        if d_out is None:
            return d_summed, d_summed, None, None
        summed, gain = ctx.saved_tensors
        rows, columns = summed.shape
        together, width = tile_of(columns, 8192 // BLOCKS_PER_SM)
        stages = STAGES if width <= 8192 else 1
        most = BLOCKS_PER_SM * torch.cuda.get_device_properties(summed.device).multi_processor_count
        tiles = triton.cdiv(rows, together)
        programs = triton.cdiv(tiles, triton.cdiv(tiles, most))  # so that the last round is nearly full
        d_x = torch.empty_like(summed) if any(ctx.needs_input_grad[:2]) else None
        shares = summed.new_empty(programs, columns, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        d_summed = None if d_summed is None else d_summed.contiguous()
        early = early_launch(summed.device)
        differentiate[(programs,)](
            summed, gain, d_out.contiguous(), d_summed, d_x, shares, rows, columns, ctx.eps,
            together, width, stages, num_warps=min(together * width // 512, 16), **early,
        )  # fmt: skip
        if shares is None:
            return d_x, d_x, None, None
        d_gain = torch.empty_like(gain)
        add_shares[(columns // 32,)](
            shares, d_gain, programs, columns, triton.next_power_of_2(most), 32, num_warps=8, **early
        )
        return d_x, d_x, d_gain, None


def run(x, residual, gain, eps):
    return AddAndNorm.apply(x.contiguous(), residual.contiguous(), gain.contiguous(), eps)
