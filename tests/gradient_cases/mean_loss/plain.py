import torch
import triton
import triton.language as tl


@triton.jit
def rows_of(logits, target, first, rows, classes):
    row, column = first + tl.arange(0, 64)[:, None].to(tl.int64), tl.arange(0, 64)[None, :]
    at, inside = row * classes + column, (row < rows) & (column < classes)
    x, wanted = tl.load(logits + at, inside, -float("inf")), tl.load(target + row, row < rows, -100)
    x -= tl.max(x, 1)[:, None]
    return at, inside, x - tl.log(tl.sum(tl.exp(x), 1))[:, None], column == wanted, wanted != -100


@triton.jit
def forward(logits, target, loss, count, rows, classes):
    total, kept = 0.0, 0.0
    for first in range(0, rows, 64):
        _, _, log_p, is_target, counts = rows_of(logits, target, first, rows, classes)
        total -= tl.sum(tl.where(is_target, log_p, 0.0))
        kept += tl.sum(counts.to(tl.float32))
    tl.store(loss, total / kept)
    tl.store(count, kept)


@triton.jit
def backward(logits, target, given, count, out, rows, classes):
    at, inside, log_p, is_target, counts = rows_of(logits, target, tl.program_id(0) * 64, rows, classes)
    slope = tl.exp(log_p) - is_target.to(tl.float32)
    tl.store(out + at, tl.where(counts, slope * tl.load(given) / tl.load(count), 0.0), inside)


class MeanLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, target):
        loss, count = logits.new_empty(()), logits.new_empty(())
        forward[(1,)](logits, target, loss, count, *logits.shape)
        ctx.save_for_backward(logits, target, count)
        return loss

    @staticmethod
    def backward(ctx, given):
        logits, target, count = ctx.saved_tensors
        out = torch.empty_like(logits)
        assert out.data_ptr() % 16 == 0
        backward[(triton.cdiv(len(logits), 64),)](logits, target, given, count, out, *logits.shape)
        return out, None


def run(logits, target):
    return MeanLoss.apply(logits.contiguous(), target.contiguous())
