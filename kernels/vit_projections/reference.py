import torch

aten = torch.ops.aten


def run(x, q_proj_weight, q_proj_bias, k_proj_weight, k_proj_bias, v_proj_weight, v_proj_bias):
    linear = aten.linear(x, q_proj_weight, q_proj_bias)
    linear2 = aten.linear(x, k_proj_weight, k_proj_bias)
    linear3 = aten.linear(x, v_proj_weight, v_proj_bias)
    return linear.contiguous(), linear2.contiguous(), linear3.contiguous()


def inputs(device):
    return {
        "q_proj_weight": torch.randn([768, 768], device=device) / 768**0.5,
        "k_proj_weight": torch.randn([768, 768], device=device) / 768**0.5,
        "v_proj_weight": torch.randn([768, 768], device=device) / 768**0.5,
    }
