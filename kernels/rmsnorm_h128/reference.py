import torch


def run(hidden_states: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    x = hidden_states.float()
    scale = torch.rsqrt(x.square().mean(dim=-1, keepdim=True) + 1e-6)
    return (x * scale * weight.float()).to(hidden_states.dtype)


def library(hidden_states: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return torch.rms_norm(hidden_states, (128,), weight, 1e-6)
