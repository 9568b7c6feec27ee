import torch


def norm(x, gain, eps):
    wide = x.float()
    return gain * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype)


def rotated(x, gain, cos, sin, eps):
    """From [batch, length, heads, size] to [batch, heads, length, size]."""
    x = (x if gain is None else norm(x, gain, eps)).transpose(1, 2)
    half = x.shape[-1] // 2
    return x * cos[:, None] + torch.cat((-x[..., half:], x[..., :half]), dim=-1) * sin[:, None]


def run(q, k, cos, sin, q_gain, k_gain, eps):
    results = rotated(q, q_gain, cos, sin, eps), rotated(k, k_gain, cos, sin, eps)
    return tuple(each.transpose(1, 2).contiguous().transpose(1, 2) for each in results)
