import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor


@triton.jit
def matmul(left, right, out, N: tl.constexpr, K: tl.constexpr):
    top = tl.program_id(0) * 32
    total = tl.zeros((32, N), tl.float32)
    for start in tl.range(0, K, 32, num_stages=2):
        total += tl.dot(left.load([top, start]), right.load([start, 0]), input_precision="ieee")
    out.store([top, 0], total.to(out.dtype))


def run(a, b):
    (m, k), n = a.shape, b.shape[1]
    c = a.new_empty(m, n)
    tiles = [TensorDescriptor.from_tensor(each.contiguous(), [32, 32]) for each in (a, b, c)]
    matmul[(triton.cdiv(m, 32),)](*tiles, n, k)
    return c
