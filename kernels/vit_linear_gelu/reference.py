import torch

aten = torch.ops.aten


def run(x, fc1_weight, fc1_bias):
    linear = aten.linear(x, fc1_weight, fc1_bias)
    gelu = aten.gelu(linear)
    return gelu.contiguous()


def inputs(device):
    return {
        "fc1_weight": torch.randn([3072, 768], device=device) / 768**0.5,
    }
