"""The logits are made for a chunk of rows at a time, and turned in place into the loss's slopes.

The forward multiplies each chunk's slopes into both gradients, so there are three products in all, and the backward
only scales. Chunks of the vocabulary would need a fourth product, since a slope depends on its whole row.
Logits that are no larger than w cost less to keep than its gradient, so their products wait for the backward.
"""

import torch
import triton
import triton.language as tl

KNOBS = {"WIDE": [8192, 16384]}
WIDE = 16384
ROWS = 4096  # of a chunk, at most


@triton.jit
def exp(x):
    return tl.exp2(x * 1.4426950408889634)


@triton.jit(do_not_specialize=["ignore_index"])
def rows_of(logits, target, losses, slopes, given, share, dx, mends, w, V, H, pitch, ignore_index, BLOCK: tl.constexpr):
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    logits += row * pitch
    wanted, loss, excess, mend = tl.load(target + row), 0.0, 0.0, 1.0
    if wanted != ignore_index:
        policy: tl.constexpr = "evict_first" if slopes is None else "evict_last"
        ahead = tl.load(logits + column, column < pitch, eviction_policy=policy)
        chosen = tl.load(logits + wanted).to(tl.float32)
        factor = 1.0 if given is None else tl.load(given) * tl.load(share)
        most, sums = -3.4e38, tl.zeros((BLOCK,), tl.float32)
        for start in range(0, pitch, BLOCK):
            at = start + column
            z = tl.where(at < V, ahead.to(tl.float32), -float("inf"))
            ahead = tl.load(logits + at + BLOCK, at + BLOCK < pitch, eviction_policy=policy)
            new = tl.maximum(most, tl.max(z))
            most, sums = new, sums * exp(most - new) + exp(z - new)
        total = tl.sum(sums)
        loss = most - chosen + tl.log(total)
        if slopes is not None:
            # From the row's end, which is the likeliest to be still in L2.
            last, sums = (pitch - 1) // BLOCK * BLOCK, tl.zeros((BLOCK,), tl.float32)
            ahead = tl.load(logits + last + column, last + column < pitch, eviction_policy="evict_first")
            for done in range(0, pitch, BLOCK):
                at = last - done + column
                p = tl.where(at < V, exp(ahead.to(tl.float32) - most) * (factor / total), 0.0)
                ahead = tl.load(logits + at - BLOCK, done < last, eviction_policy="evict_first")
                slope = tl.where(at == wanted.to(tl.int32), p - factor, p).to(tl.bfloat16)
                tl.store(slopes + row * pitch + at, slope, at < pitch, eviction_policy="evict_first")
                sums += slope.to(tl.float32)
            excess, others = tl.sum(sums), 1 - exp(chosen - most) / total
            mend = (others + 0.01) / (others.to(tl.bfloat16).to(tl.float32) + excess + 0.01)  # near 1, even for 0 / 0
    elif slopes is not None:
        for start in range(0, pitch, BLOCK):
            tl.store(slopes + row * pitch + start + column, 0.0, start + column < pitch, eviction_policy="evict_first")
    if losses is not None:
        tl.store(losses + row, loss)
    if dx is not None:
        # A row's slopes sum to 0 until they are rounded. Taking the excess off the target's lets w's mean cancel,
        # and `mend` then restores the row's size.
        tl.store(mends + row, mend)
        for start in range(0, H, BLOCK // 2):
            h = start + tl.arange(0, BLOCK // 2)
            weights = tl.load(w + wanted * H + h, (h < H) & (wanted != ignore_index), 0.0)
            tl.store(dx + row * H + h, -excess * weights.to(tl.float32), h < H)


@triton.jit(do_not_specialize=["T", "ignore_index"])
def reduced(losses, target, loss, share, T, ignore_index, MEAN: tl.constexpr, BLOCK: tl.constexpr):
    sums, counts = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, T, BLOCK):
        row = start + tl.arange(0, BLOCK)
        sums += tl.load(losses + row, row < T, 0.0)
        counts += (tl.load(target + row, row < T, ignore_index) != ignore_index).to(tl.float32)
    count = tl.sum(counts)
    divisor = count if MEAN else 1.0
    tl.store(loss, tl.sum(sums) / divisor)
    tl.store(share, tl.where(count > 0, 1 / divisor, 0.0))


@triton.jit
def scale(values, given, share, mends, out, lines, per_row, LINES: tl.constexpr):
    line = tl.program_id(0) * LINES + tl.arange(0, LINES)[:, None]
    at = line.to(tl.int64) * 128 + tl.arange(0, 128)[None, :]
    value, factor = tl.load(values + at, line < lines, eviction_policy="evict_first").to(tl.float32), tl.load(share)
    if mends is not None:
        value *= tl.load(mends + line // per_row, line < lines)
    factor *= tl.where(factor > 0, tl.load(given), 0.0)  # with no target, even an infinite gradient gives 0
    tl.store(out + at, value * factor, line < lines)


def scaled(values, given, share, mends=None):
    if values is None:
        return None
    out, lines = torch.empty_like(values, dtype=torch.bfloat16), values.numel() // 128
    scale[((lines + 15) // 16,)](values, given, share, mends, out, lines, values.shape[1] // 128, 16)
    return out


def new_logits(rows, w):
    V = w.shape[0]
    return w.new_empty(rows, (V + 63) // 64 * 64)[:, :V]  # aligned rows, for any vocabulary


def over_rows(logits, target, w, ignore_index, losses=None, slopes=None, given=None, share=None, dx=None, mends=None):
    V, H = w.shape
    # Long rows take a whole SM each, so that those in flight fit in L2.
    block = WIDE if V > 65536 else 4096 if V > 2048 else 512
    tensors, pitch = (logits, target, losses, slopes, given, share, dx, mends, w), (V + 63) // 64 * 64
    rows_of[(logits.shape[0],)](*tensors, V, H, pitch, ignore_index, block, num_warps=block // 512)


def add_product(total, a, b, is_first):
    if total.dtype == a.dtype:
        torch.addmm(total, a, b, beta=0 if is_first else 1, out=total)
    elif total.is_cuda and type(total) is torch.Tensor:  # neither the CPU nor a fake tensor has out_dtype
        torch.addmm(total, a, b, beta=0 if is_first else 1, out_dtype=total.dtype, out=total)
    else:
        torch.addmm(total, a.float(), b.float(), beta=0 if is_first else 1, out=total)


class LinearLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w, target, ignore_index, mean, training):
        T, H = x.shape
        for_x, for_w = (training and each for each in ctx.needs_input_grad[:2])
        # Only the weight's gradient gains by long chunks: each chunk reads and writes all of it.
        rows = min(T, ROWS if for_w else ROWS // 2, max(H, (T + 255) // 256 * 128))
        logits, is_early = new_logits(rows, w), bool(rows < T) and (for_x or for_w)
        losses, loss, share = (x.new_empty(shape, dtype=torch.float32) for shape in (T, (), ()))
        dx = mends = dw = None
        if is_early and for_x:
            dx, mends = torch.empty_like(x), torch.empty_like(losses)
        if is_early and for_w:
            # Each product sums in float32. Two chunks round only the first half's sum; more would let errors grow.
            dw = torch.empty_like(w, dtype=w.dtype if 2 * rows >= T else torch.float32)
        for chunk in range((T + rows - 1) // rows):
            part = slice(chunk * rows, min(T, (chunk + 1) * rows))
            z = logits[: part.stop - part.start]
            torch.mm(x[part], w.T, out=z)
            of_x = {} if dx is None else {"dx": dx[part], "mends": mends[part]}
            over_rows(z, target[part], w, ignore_index, losses[part], z if is_early else None, **of_x)
            if dx is not None:
                add_product(dx[part], z, w, is_first=False)
            if dw is not None:
                add_product(dw, z.T, x[part], is_first=chunk == 0)
        reduced[(1,)](losses, target, loss, share, T, ignore_index, mean, 4096, num_warps=16)
        ctx.is_early, ctx.ignore_index = is_early, ignore_index
        ctx.save_for_backward(share, *((dx, mends, dw) if is_early else (logits, x, w, target)))
        return loss

    @staticmethod
    def backward(ctx, given):
        if ctx.is_early:
            share, dx, mends, dw = ctx.saved_tensors
            return scaled(dx, given, share, mends), scaled(dw, given, share), None, None, None, None
        share, logits, x, w, target = ctx.saved_tensors
        slopes = new_logits(x.shape[0], w)
        over_rows(logits, target, w, ctx.ignore_index, slopes=slopes, given=given, share=share)
        dx = torch.mm(slopes, w) if ctx.needs_input_grad[0] else None
        return dx, torch.mm(slopes.T, x) if ctx.needs_input_grad[1] else None, None, None, None, None


def run(x, w, target, ignore_index, reduction):
    tensors = (each.contiguous() for each in (x, w, target))
    return LinearLoss.apply(*tensors, ignore_index, reduction == "mean", torch.is_grad_enabled())
