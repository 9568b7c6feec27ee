import triton
import triton.language as tl


@triton.jit(do_not_specialize=["m"])
def add_rmsnorm(X, R, Y, S, m, N: tl.constexpr):
    rows = tl.program_id(0).to(tl.int64) * 16 + tl.arange(0, 16)[:, None]
    at, inside = rows * N + tl.arange(0, N), rows < m
    summed = tl.load(X + at, mask=inside) + tl.load(R + at, mask=inside)
    wide = summed.to(tl.float32)
    tl.store(S + at, summed, mask=inside)
    tl.store(Y + at, wide * tl.rsqrt(tl.sum(wide * wide, 1, keep_dims=True) / N + 1e-6), mask=inside)


def run(x, residual):
    output, summed = x.new_empty(2, *x.shape).unbind()
    add_rmsnorm[(triton.cdiv(len(x), 16),)](x.contiguous(), residual.contiguous(), output, summed, *x.shape)
    return output, summed
