import torch


def run(total, x):
    torch.add(total, x, out=total)
