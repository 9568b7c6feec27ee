import torch


def run(x, w, target, ignore_index, reduction):
    logits = (x @ w.T).float()
    return torch.nn.functional.cross_entropy(logits, target, ignore_index=ignore_index, reduction=reduction)


def inputs(V, H, device):
    return {"w": torch.randn(V, H, device=device) / H**0.5}
