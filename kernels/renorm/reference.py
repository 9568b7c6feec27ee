import torch


def run(input: torch.Tensor, p: float, dim: int, maxnorm: float) -> torch.Tensor:
    return torch.renorm(input, p, dim, maxnorm)
