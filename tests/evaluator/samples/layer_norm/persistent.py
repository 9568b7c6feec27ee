import torch
import triton
import triton.language as tl


@triton.jit(do_not_specialize=["m"])
def layer_norm(X, W, B, Y, m, eps, N: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    inside = at < N
    weight, bias = tl.load(W + at, mask=inside), tl.load(B + at, mask=inside)
    for row in tl.range(tl.program_id(0), m, tl.num_programs(0)):
        x = tl.load(X + row * N + at, mask=inside, other=0.0).to(tl.float32)
        centred = tl.where(inside, x - tl.sum(x) / N, 0.0)
        variance = tl.sum(centred * centred) / N
        tl.store(Y + row * N + at, centred * tl.rsqrt(variance + eps) * weight + bias, mask=inside)


def run(x, weight, bias, eps):
    x, (m, n) = x.contiguous(), x.shape
    y = torch.empty_like(x)
    blocks = min(m, torch.cuda.get_device_properties(x.device).multi_processor_count)
    with torch.cuda.device(x.device):
        layer_norm[(blocks,)](x, weight.contiguous(), bias.contiguous(), y, m, eps, n, triton.next_power_of_2(n))
    return y
