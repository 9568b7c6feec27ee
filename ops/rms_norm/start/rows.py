"""Whole rows stay in registers, so each byte moves once, and only the inputs are saved.

The backward has one program for each SM, which streams rows through a pipeline and keeps its share of the gain's
gradient in registers. A small kernel then adds the shares in a fixed order.
"""

import torch
import triton
import triton.language as tl

KNOBS = {"KEEP": [1, 0], "PER_THREAD": [16, 32], "STAGES": [3, 4], "BLOCKS_PER_SM": [1, 2]}
KEEP = 1
PER_THREAD = 16
STAGES = 3
BLOCKS_PER_SM = 1


@triton.jit
def wait_for_inputs(EARLY: tl.constexpr):
    if EARLY:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit(do_not_specialize=["rows"])
def normalise(
    x, gain, out, rows, columns, eps, ROWS: tl.constexpr, WIDTH: tl.constexpr, POLICY: tl.constexpr, EARLY: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, WIDTH)[None, :]
    at, inside = row * columns + column, (row < rows) & (column < columns)
    wait_for_inputs(EARLY)
    wide = tl.load(x + at, mask=inside, other=0.0, eviction_policy=POLICY).to(tl.float32)
    gains = tl.load(gain + column, mask=column < columns)
    scale = tl.rsqrt(tl.sum(wide * wide, axis=1, keep_dims=True) / columns + eps)
    tl.store(out + at, wide * scale * gains, mask=inside)


@triton.jit(do_not_specialize=["rows"])
def differentiate(
    x, gain, d_out, d_x, shares, rows, columns, eps,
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
        wide = tl.load(x + start + at, mask=inside, other=0.0).to(tl.float32)
        given = tl.load(d_out + start + at, mask=inside, other=0.0).to(tl.float32)
        scale = tl.rsqrt(tl.sum(wide * wide, axis=1, keep_dims=True) / columns + eps)
        unit = wide * scale
        if d_x is not None:
            if STAGES == 1:
                gains = tl.load(gain, mask=inside, other=0.0)
            d_unit = given * gains
            along = tl.sum(d_unit * unit, axis=1, keep_dims=True) / columns
            tl.store(d_x + start + at, scale * (d_unit - unit * along), mask=inside)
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


def forward(x, gain, eps):
    rows, columns = x.shape
    out = torch.empty_like(x)
    together, width = tile_of(columns, 2048)
    warps = min(together * width // (32 * PER_THREAD), 16)
    policy = "evict_last" if KEEP else ""
    normalise[(triton.cdiv(rows, together),)](
        x, gain, out, rows, columns, eps, together, width, policy, num_warps=warps, **early_launch(x.device)
    )
    return out


class Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain, eps):
        ctx.save_for_backward(x, gain)
        ctx.eps = eps
        return forward(x, gain, eps)

    @staticmethod
    def backward(ctx, d_out):
        x, gain = ctx.saved_tensors
        rows, columns = x.shape
        together, width = tile_of(columns, 8192 // BLOCKS_PER_SM)
        stages = STAGES if width <= 8192 else 1
        most = BLOCKS_PER_SM * torch.cuda.get_device_properties(x.device).multi_processor_count
        tiles = triton.cdiv(rows, together)
        programs = triton.cdiv(tiles, triton.cdiv(tiles, most))  # so that the last round is nearly full
        d_x = torch.empty_like(x) if ctx.needs_input_grad[0] else None
        shares = x.new_empty(programs, columns, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        early = early_launch(x.device)
        differentiate[(programs,)](
            x, gain, d_out.contiguous(), d_x, shares, rows, columns, ctx.eps,
            together, width, stages, num_warps=min(together * width // 512, 16), **early,
        )  # fmt: skip
        if shares is None:
            return d_x, None, None
        d_gain = torch.empty_like(gain)
        add_shares[(columns // 32,)](
            shares, d_gain, programs, columns, triton.next_power_of_2(most), 32, num_warps=8, **early
        )
        return d_x, d_gain, None


def run(x, gain, eps):
    tracked = torch.is_grad_enabled() and (x.requires_grad or gain.requires_grad)
    return (Norm.apply if tracked else forward)(x.contiguous(), gain.contiguous(), eps)
