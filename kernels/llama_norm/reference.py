import torch


def run(hidden_states, weight):
    t0 = hidden_states.to(torch.float32)
    t1 = t0.pow(2)
    t2 = t1.mean(-1, keepdim=True)
    t3 = t2.add(1e-05)
    t4 = torch.rsqrt(t3)
    t5 = t0.mul(t4)
    t6 = t5.to(torch.bfloat16)
    t7 = weight.mul(t6)
    return t7
