import torch


def run(input: torch.Tensor, p: float, dim: int, maxnorm: float) -> torch.Tensor:
    return input.renorm_(p, dim, maxnorm)
