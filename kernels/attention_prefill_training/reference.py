import torch


def run(q, k, v):
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    like_q = torch.empty_like(q)
    return out if out.stride() == like_q.stride() else like_q.copy_(out)
