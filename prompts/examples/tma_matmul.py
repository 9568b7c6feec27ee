import launch
import torch

matmul = launch.Cuda(__file__, "tma_matmul.cu")["matmul"]


def run(a, b):
    (M, K), N = a.shape, len(b)
    out = torch.empty(M, N, dtype=a.dtype, device=a.device)
    maps = [launch.tensor_map(each, (64, 64), swizzle=128) for each in (a, b)]
    matmul((-(-M // 64), N // 64), 160, *maps, out, M, N, K, shared=66 * 1024, dependent=True)
    return out
