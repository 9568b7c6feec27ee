import torch


def run(gate, up):
    return torch.nn.functional.silu(gate) * up
