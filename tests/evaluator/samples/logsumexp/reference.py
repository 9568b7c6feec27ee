import torch


def run(x):
    return torch.logsumexp(x, dim=-1)
