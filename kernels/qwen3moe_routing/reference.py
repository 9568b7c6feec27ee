import torch

aten = torch.ops.aten


def run(x):
    softmax = aten.softmax(x, -1, torch.float32)
    topk, topk2 = aten.topk(softmax, 4)
    sum_ = aten.sum(topk, [-1], True)
    aten.div_(topk, sum_)
    return topk2.contiguous(), topk.to(torch.bfloat16).contiguous()
