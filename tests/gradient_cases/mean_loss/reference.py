import torch


def run(logits, target):
    return torch.nn.functional.cross_entropy(logits, target)
