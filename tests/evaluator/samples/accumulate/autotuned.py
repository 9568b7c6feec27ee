import triton
import triton.language as tl


@triton.autotune([triton.Config({"ROWS": rows}) for rows in (16, 32)], key=[], restore_value=["T"])
@triton.jit(do_not_specialize=["m"])
def accumulate(T, X, m, row_stride, stride, N: tl.constexpr, ROWS: tl.constexpr):
    rows, columns = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, N)
    where = T + rows * row_stride + columns * stride
    tl.store(where, tl.load(where, mask=rows < m) + tl.load(X + rows * N + columns, mask=rows < m), mask=rows < m)


def run(total, x):
    m, n = x.shape
    accumulate[lambda meta: (triton.cdiv(m, meta["ROWS"]),)](total, x.contiguous(), m, *total.stride(), n)
