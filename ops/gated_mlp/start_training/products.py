"""PyTorch makes the nine products. The backward's one pass over the elements also makes the hidden activation again."""

import torch
import triton
import triton.language as tl

KNOBS = {"BLOCK": [1024, 2048]}
BLOCK = 1024


@triton.jit
def rounded(x):
    return x.to(tl.bfloat16).to(tl.float32)


@triton.jit
def activate(gates, ups, hidden, d_hidden, d_ups, n, BLOCK: tl.constexpr):
    """With `d_hidden`, the gates' gradient takes its place."""
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    g, u = tl.load(gates + at, at < n).to(tl.float32), tl.load(ups + at, at < n).to(tl.float32)
    s = tl.sigmoid(g)
    silu = rounded(g * s)
    if d_hidden is not None:
        given = tl.load(d_hidden + at, at < n).to(tl.float32)
        tl.store(d_hidden + at, rounded(given * u) * (s * (1 + g * (1 - s))), at < n)
        tl.store(d_ups + at, given * silu, at < n)
    if hidden is not None:
        tl.store(hidden + at, silu * u, at < n)


def over_elements(g, *others):
    activate[((g.numel() + BLOCK - 1) // BLOCK,)](g, *others, g.numel(), BLOCK)


class GatedMlp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gate, up, down):
        g, u = torch.mm(x, gate.T), torch.mm(x, up.T)
        over_elements(g, u, hidden := torch.empty_like(g), None, None)
        ctx.save_for_backward(x, gate, up, down, g, u)
        return torch.mm(hidden, down.T)

    @staticmethod
    def backward(ctx, given):
        x, gate, up, down, g, u = ctx.saved_tensors
        for_x, for_gate, for_up, for_down = ctx.needs_input_grad
        dg, du, hidden, dx = torch.mm(given, down), torch.empty_like(u), torch.empty_like(g) if for_down else None, None
        over_elements(g, u, hidden, dg, du)
        d_down = torch.mm(given.T, hidden) if for_down else None
        del hidden  # the other gradients may take its memory
        if for_x:
            dx = torch.mm(dg, gate)
            torch.addmm(dx, du, up, out=dx)
        return dx, torch.mm(dg.T, x) if for_gate else None, torch.mm(du.T, x) if for_up else None, d_down


def run(x, gate, up, down):
    return GatedMlp.apply(x, gate, up, down)
