import torch


def run(x):
    return torch.relu(x)


def inputs(N):
    return {"x": torch.rand(N)}
