import torch
import triton
import triton.language as tl


@triton.jit
def cross_entropy(X, T, Y, V: tl.constexpr, BLOCK: tl.constexpr):
    row, at = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    x = tl.load(X + row * V + at, mask=at < V, other=-float("inf"))
    most = tl.max(x)
    chosen = tl.load(X + row * V + tl.load(T + row))
    tl.store(Y + row, tl.log(tl.sum(tl.exp(x - most))) + most - chosen)


def run(logits, targets):
    assert targets.dtype == torch.int64
    rows, classes = logits.shape
    loss = torch.empty(rows, dtype=logits.dtype, device=logits.device)
    cross_entropy[(rows,)](logits.contiguous(), targets.contiguous(), loss, classes, 64)
    return loss
