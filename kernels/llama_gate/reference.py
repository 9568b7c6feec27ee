import torch


def run(gate_proj, up_proj):
    t0 = torch.nn.functional.silu(gate_proj, inplace=False)
    t1 = t0.mul(up_proj)
    return t1
