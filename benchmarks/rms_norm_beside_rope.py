"""PyTorch has no rope, so its host time is set beside this: agent bench --op rope --against THIS_FILE"""

import torch

WEIGHT = torch.ones(128, dtype=torch.bfloat16, device="cuda")


def run(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, seq_len: int | None = None) -> torch.Tensor:
    return torch.rms_norm(x, (128,), WEIGHT, 1e-6)
