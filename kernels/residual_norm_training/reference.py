import torch


def norm(x, gain, eps):
    wide = x.float()
    return gain * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype)


def run(x, residual, gain, eps):
    summed = residual + x
    return norm(summed, gain, eps), summed
