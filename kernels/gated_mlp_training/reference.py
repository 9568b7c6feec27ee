import torch


def run(x, gate, up, down):
    return (torch.nn.functional.silu(x @ gate.T) * (x @ up.T)) @ down.T


def inputs(N, K, device):
    weights = {name: torch.randn(N, K, device=device) / K**0.5 for name in ("gate", "up")}
    return weights | {"down": torch.randn(K, N, device=device) / N**0.5}
