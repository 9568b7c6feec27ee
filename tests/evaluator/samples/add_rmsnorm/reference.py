import torch


def run(x, residual):
    summed = x + residual
    wide = summed.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6)).to(x.dtype), summed
