import torch
import triton
import triton.language as tl


@triton.jit
def rows_of(x, residual, first, rows, columns):
    row, column = first + tl.arange(0, 64)[:, None].to(tl.int64), tl.arange(0, 64)[None, :]
    at, inside = row * columns + column, (row < rows) & (column < columns)
    wide = tl.load(x + at, inside, 0.0).to(tl.float32) + tl.load(residual + at, inside, 0.0).to(tl.float32)
    return at, inside, wide, tl.rsqrt(tl.sum(wide * wide, 1)[:, None] / columns + 1e-6)


@triton.jit
def forward(x, residual, gain, normed, summed, rows, columns):
    at, inside, wide, scale = rows_of(x, residual, tl.program_id(0) * 64, rows, columns)
    g = tl.load(gain + tl.arange(0, 64), tl.arange(0, 64) < columns, 0.0).to(tl.float32)[None, :]
    tl.store(normed + at, wide * scale * g, inside)
    tl.store(summed + at, wide, inside)


@triton.jit
def backward(x, residual, gain, d_normed, d_summed, dx, d_gain, rows, columns):
    column = tl.arange(0, 64)
    g = tl.load(gain + column, column < columns, 0.0).to(tl.float32)[None, :]
    total = tl.zeros((64,), tl.float32)
    for first in range(0, rows, 64):
        at, inside, wide, scale = rows_of(x, residual, first, rows, columns)
        given, unit = tl.load(d_normed + at, inside, 0.0).to(tl.float32), wide * scale
        along = tl.sum(given * g * unit, 1)[:, None] / columns
        tl.store(dx + at, scale * (given * g - unit * along) + tl.load(d_summed + at, inside, 0.0), inside)
        total += tl.sum(given * unit, 0)
    tl.store(d_gain + column, total, column < columns)


class AddNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, residual, gain):
        normed, summed = torch.empty_like(x), torch.empty_like(x)
        forward[(triton.cdiv(len(x), 64),)](x, residual, gain, normed, summed, *x.shape)
        ctx.save_for_backward(x, residual, gain)
        return normed, summed

    @staticmethod
    def backward(ctx, d_normed, d_summed):
        x, residual, gain = ctx.saved_tensors
        dx, d_gain = torch.empty_like(x), torch.empty_like(gain)
        backward[(1,)](x, residual, gain, d_normed.contiguous(), d_summed.contiguous(), dx, d_gain, *x.shape)
        return dx, dx, d_gain


def run(x, residual, gain):
    return AddNorm.apply(x.contiguous(), residual.contiguous(), gain.contiguous())
