import itertools

import torch


def run(x, w, ends):
    bounds = itertools.pairwise([0, *ends.tolist()])
    return torch.cat([x[start:stop] @ w[e].T for e, (start, stop) in enumerate(bounds)])


def library(x, w, ends):
    return torch._grouped_mm(x, w.transpose(1, 2), ends)


def inputs(T, E, device):
    chosen = torch.multinomial(torch.rand(E) + 0.1, T, replacement=True)
    return {"ends": torch.bincount(chosen, minlength=E).cumsum(0)}
