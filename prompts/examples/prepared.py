import torch
import triton
import triton.language as tl


def prepare(gain, bias):
    return torch.stack([gain, bias], dim=1)


@triton.jit
def affine(x, pairs, out, N, BLOCK: tl.constexpr):
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at, live = tl.program_id(0).to(tl.int64) * N + columns, columns < N
    gain, bias = tl.split(tl.load(pairs + 2 * columns[:, None] + tl.arange(0, 2), live[:, None]))
    tl.store(out + at, tl.load(x + at, live) * gain + bias, live)


def run(x, gain, bias, prepared):
    out = torch.empty_like(x)
    affine[len(x), triton.cdiv(len(gain), 512)](x, prepared, out, len(gain), BLOCK=512)
    return out
