"""PyTorch makes the six products, with one elementwise pass in each direction.

Only the two pre-activations are saved. The second product of x's gradient adds itself to the first, which saves a pass.
"""

import torch
import triton
import triton.language as tl

KNOBS = {"BLOCK": [1024, 2048]}
BLOCK = 1024


@triton.jit
def read(values, at, n):
    return tl.load(values + at, at < n, eviction_policy="evict_first").to(tl.float32)


@triton.jit
def gated(gates, ups, out, n, BLOCK: tl.constexpr):
    # From the end, which the last product has left in L2.
    at = (tl.num_programs(0) - 1 - tl.program_id(0)).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    g, u = read(gates, at, n), read(ups, at, n)
    tl.store(out + at, g * tl.sigmoid(g) * u, at < n)


@triton.jit
def slopes(gates, ups, given, to_gates, to_ups, n, BLOCK: tl.constexpr):
    at = (tl.num_programs(0) - 1 - tl.program_id(0)).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    g, u, dy = read(gates, at, n), read(ups, at, n), read(given, at, n)
    s = tl.sigmoid(g)
    tl.store(to_gates + at, dy * u * (s * (1 + g * (1 - s))), at < n)
    tl.store(to_ups + at, dy * (g * s), at < n)


def over_elements(kernel, *tensors):
    n = tensors[0].numel()
    kernel[((n + BLOCK - 1) // BLOCK,)](*tensors, n, BLOCK)


class GemmSwiglu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gate, up):
        g, u = torch.mm(x, gate.T), torch.mm(x, up.T)
        out = torch.empty_like(g)
        over_elements(gated, g, u, out)
        ctx.save_for_backward(x, gate, up, g, u)
        return out

    @staticmethod
    def backward(ctx, given):
        x, gate, up, g, u = ctx.saved_tensors
        for_x, for_gate, for_up = ctx.needs_input_grad
        dg, du, dx = torch.empty_like(g), torch.empty_like(u), None
        over_elements(slopes, g, u, given.contiguous(), dg, du)
        if for_x:
            dx = torch.mm(dg, gate)
            torch.addmm(dx, du, up, out=dx)
        d_gate = torch.mm(dg.T, x) if for_gate else None
        del dg  # the last gradient may take its memory
        return dx, d_gate, torch.mm(du.T, x) if for_up else None


def run(x, gate, up):
    return GemmSwiglu.apply(x, gate, up)
