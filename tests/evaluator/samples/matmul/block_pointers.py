import triton
import triton.language as tl


@triton.jit(do_not_specialize=["m"])
def matmul(A, B, C, m, N: tl.constexpr, K: tl.constexpr):
    top = tl.program_id(0) * 32
    left = tl.make_block_ptr(A, (m, K), (K, 1), (top, 0), (32, 32), (1, 0))
    right = tl.make_block_ptr(B, (K, N), (N, 1), (0, 0), (32, N), (1, 0))
    total = tl.zeros((32, N), tl.float32)
    for _ in range(K // 32):
        a = tl.load(left, boundary_check=(0,), padding_option="zero")
        b = tl.load(right)
        total = tl.dot(a, b, total, input_precision="ieee")
        left, right = tl.advance(left, (0, 32)), tl.advance(right, (32, 0))
    out = tl.make_block_ptr(C, (m, N), (N, 1), (top, 0), (32, N), (1, 0))
    tl.store(out, total.to(C.dtype.element_ty), boundary_check=(0,))


def run(a, b):
    (m, k), n = a.shape, b.shape[1]
    c = a.new_empty(m, n)
    matmul[(triton.cdiv(m, 32),)](a.contiguous(), b.contiguous(), c, m, n, k)
    return c
