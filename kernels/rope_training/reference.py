import torch


def run(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, seq_len: int | None = None) -> torch.Tensor:
    seq_len = x.shape[0] if seq_len is None else seq_len
    head = x[:seq_len].float()
    real, imaginary = head[..., 0::2], head[..., 1::2]
    cos, sin = cos[:, None, :], sin[:, None, :]
    rotated = torch.stack((real * cos - imaginary * sin, real * sin + imaginary * cos), dim=-1)
    return torch.cat((rotated.flatten(-2).to(x.dtype), x[seq_len:])).contiguous()


def inputs(seq_len: int, D: int, device: torch.device) -> dict[str, torch.Tensor]:
    angles = torch.rand(seq_len, D // 2, device=device) * 2 * torch.pi
    return {"cos": angles.cos(), "sin": angles.sin()}
