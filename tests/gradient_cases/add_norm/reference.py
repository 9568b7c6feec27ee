import torch


def run(x, residual, gain):
    wide = x.float() + residual.float()
    normed = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6) * gain.float()
    return normed.to(x.dtype), wide.to(x.dtype)
