"""A model for the tests of profiling and swapping. As a script, it runs at two sizes."""

import sys

import torch
from torch import nn


class Norm(nn.Module):
    def __init__(self, width, eps=1e-6):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.rand(width)), eps

    def forward(self, x):
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self.eps) * self.weight


class Gated(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(width, 48), nn.Linear(width, 48), nn.Linear(48, width)
        self.act = nn.SiLU()

    def forward(self, x, extra=None):
        y = self.down(self.act(self.gate(x)) * self.up(x))
        return y if extra is None else y + extra


class Clipped(nn.Module):
    def forward(self, x):
        return x / 2 if x.abs().max() > 100 else x.view(len(x), -1, 8).flip(1).view(x.shape)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.gated = Norm(width), Gated(width)

    def forward(self, x):
        return x + self.gated(self.norm(x))


def build():
    torch.manual_seed(0)
    model = nn.Sequential(Block(32), Block(32), Norm(32, eps=0.5), Clipped())
    return model.to("cuda" if torch.cuda.is_available() else "cpu").eval().requires_grad_(False)


if __name__ == "__main__":
    model = build()
    for rows in map(int, sys.argv[2:]):
        print(model(torch.randn(rows, 32, device=model[2].weight.device)).shape)
