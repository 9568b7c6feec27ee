import triton
import triton.language as tl


@triton.heuristics({"BLOCK": lambda args: triton.next_power_of_2(args["n"])})
@triton.jit
def logsumexp(X, Y, n, row_stride, stride, BLOCK: tl.constexpr):
    row, at = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    x = tl.load(X + row * row_stride + at * stride, mask=at < n, other=-float("inf"))
    most = tl.max(x)
    most = tl.where(tl.abs(most) == float("inf"), 0.0, most)
    tl.store(Y + row, most + tl.log(tl.sum(tl.exp(x - most))))


def run(x):
    y = x.new_empty(x.shape[0])
    logsumexp[(x.shape[0],)](x, y, x.shape[1], *x.stride())
    return y
