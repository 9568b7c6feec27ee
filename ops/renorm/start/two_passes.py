"""One program to a slice, wherever it lies: a pass for the norm and a pass to scale, with no transposed copy."""

import math

import torch
import triton
import triton.language as tl

KNOBS = {"BLOCK": [256, 1024, 4096], "WARPS": [4, 8]}
BLOCK = 4096
WARPS = 8


@triton.jit
def largest(values):
    return tl.where(tl.max((values != values).to(tl.int32)) > 0, float("nan"), tl.max(values))


@triton.jit(do_not_specialize=["slices"])
def limit(x, out, slices, inner, length, p, maxnorm, NORM: tl.constexpr, BLOCK: tl.constexpr):
    first = tl.program_id(0).to(tl.int64) * inner
    total = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, length, BLOCK):
        i = tl.arange(0, BLOCK) + start
        at = first + (i // inner).to(tl.int64) * slices * inner + i % inner
        size = tl.abs(tl.load(x + at, mask=i < length, other=0.0).to(tl.float32))
        if NORM == "max":
            total = tl.maximum(total, size, propagate_nan=tl.PropagateNan.ALL)
        else:
            total += size * size if NORM == "two" else tl.exp2(p * tl.log2(size))
    if NORM == "max":
        norm = largest(total)
    else:
        norm = tl.sqrt(tl.sum(total)) if NORM == "two" else tl.exp2(tl.log2(tl.sum(total)) / p)
    scale = tl.where(norm > maxnorm, maxnorm / (norm + 1e-7), 1.0)
    for start in range(0, length, BLOCK):
        i = tl.arange(0, BLOCK) + start
        at = first + (i // inner).to(tl.int64) * slices * inner + i % inner
        tl.store(out + at, tl.load(x + at, mask=i < length).to(tl.float32) * scale, mask=i < length)


def run(input, p, dim, maxnorm):
    dim %= input.dim()
    slices, inner = input.shape[dim], math.prod(input.shape[dim + 1 :])
    out = torch.empty_like(input)
    if input.numel():
        norm = "two" if p == 2 else "max" if p == math.inf else "any"
        limit[(slices,)](input, out, slices, inner, input.numel() // slices, p, maxnorm, norm, BLOCK, num_warps=WARPS)
    return out
