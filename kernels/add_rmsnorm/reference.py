import torch


def run(x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    summed = x.float() + residual.float()
    scale = torch.rsqrt(summed.square().mean(-1, keepdim=True) + 1e-6)
    return (summed * scale * weight.float()).to(x.dtype), summed.to(x.dtype)
