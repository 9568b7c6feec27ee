import torch
import torch.nn as nn
import triton
import triton.language as tl


@triton.jit
def finish(y, scale, n, WIDTH: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * 1024 + tl.arange(0, 1024)
    scaled = tl.load(y + at, mask=at < n) * tl.load(scale + at % WIDTH)
    tl.store(y + at, tl.where(scaled < 0, 0.0, scaled), mask=at < n)


class ModelNew(nn.Module):
    def __init__(self, features, outputs):
        super().__init__()
        self.fc = nn.Linear(features, outputs)
        self.gain = nn.Parameter(torch.ones(outputs))

    def forward(self, x):
        y = self.fc(x)
        finish[(triton.cdiv(y.numel(), 1024),)](y, self.gain, y.numel(), y.shape[1])
        return y
