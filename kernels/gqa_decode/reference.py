import torch


def run(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    groups = q.reshape(len(q), 8, 4, 128)
    return torch.nn.functional.scaled_dot_product_attention(groups, k, v).reshape(q.shape).contiguous()
