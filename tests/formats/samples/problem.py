import torch
import torch.nn as nn


class Model(nn.Module):
    """A linear layer, a scale and a ReLU."""

    def __init__(self, features, outputs):
        super().__init__()
        self.linear = nn.Linear(features, outputs)
        self.scale = nn.Parameter(torch.ones(outputs))

    def forward(self, x):
        return torch.relu(self.linear(x) * self.scale)


batch_size = 4096
features, outputs = 24, 16


def get_inputs():
    return [torch.rand(batch_size, features)]


def get_init_inputs():
    return [features, outputs]
