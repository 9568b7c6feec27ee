import torch


def run(logits, targets):
    return torch.nn.functional.cross_entropy(logits, targets, reduction="none")
