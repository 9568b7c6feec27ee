def run(logits, k):
    top, experts = logits.float().topk(k, dim=-1)
    return top.softmax(-1), experts
