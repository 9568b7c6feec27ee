"""Flash attention that saves each query's log-sum-exp, from which the backward recomputes the probabilities. One kernel
sums the gradient of a tile of queries, and another those of a tile of keys and values over all the heads that share it,
so no sum needs an atomic. Only the diagonal is masked, and the longest blocks start first."""

import torch
import triton
import triton.language as tl

# For Hopper: the forward's step, and the tile that a block of the backward owns. 0 stands for the head's size.
KNOBS = {"KEYS": [0, 64, 128], "HELD": [0, 64, 128], "STAGES": [2, 3]}
KEYS = 0
HELD = 0
STAGES = 3

BAND = 16  # heads that run together: enough to even out the last wave, and few enough to stay in L2


@triton.jit
def head_of(X, strides, b, head):
    return X + b.to(tl.int64) * strides[0] + head.to(tl.int64) * strides[1]


@triton.jit
def tile(X, strides, first, ROWS: tl.constexpr, SIZE: tl.constexpr):
    rows, d = tl.arange(0, ROWS).to(tl.int64), tl.arange(0, SIZE).to(tl.int64)
    return X + tl.cast(first, tl.int64) * strides[2] + (rows[:, None] * strides[2] + d[None, :] * strides[3])


@triton.jit
def read(X, strides, first, length, ROWS: tl.constexpr, SIZE: tl.constexpr):
    return tl.load(tile(X, strides, first, ROWS, SIZE), tl.arange(0, ROWS)[:, None] < length - first, 0.0)


@triton.jit
def write(X, strides, first, length, x):
    tl.store(tile(X, strides, first, x.shape[0], x.shape[1]), x, tl.arange(0, x.shape[0])[:, None] < length - first)


@triton.jit(do_not_specialize=["all_heads", "heads", "group", "length"])
def attend(
    Q, K, V, Out, Lse, q_strides, k_strides, v_strides, out_strides, all_heads, heads, group, length,
    SIZE: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    SCALE: tl.constexpr = SIZE**-0.5 * 1.4426950408889634
    line = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)
    if line >= all_heads:
        return
    b, head = line // heads, line % heads
    first = (tl.num_programs(1) - 1 - tl.program_id(1)) * ROWS
    m = first + tl.arange(0, ROWS)
    q = read(head_of(Q, q_strides, b, head), q_strides, first, length, ROWS, SIZE)
    K, V = head_of(K, k_strides, b, head // group), head_of(V, v_strides, b, head // group)

    top = tl.full((ROWS,), -3.4e38, tl.float32)
    weight = tl.zeros((ROWS,), tl.float32)
    total = tl.zeros((ROWS, SIZE), tl.float32)
    for diagonal in tl.static_range(2):
        for start in range(first * diagonal, tl.minimum(first + ROWS * diagonal, length), KEYS):
            scores = tl.dot(q, tl.trans(read(K, k_strides, start, length, KEYS, SIZE)))
            if diagonal:
                scores = tl.where(start + tl.arange(0, KEYS)[None, :] <= m[:, None], scores, -float("inf"))
            # Scaling comes after the subtraction, so that the largest score gives exactly 1 however large it is.
            new_top = tl.maximum(top, tl.max(scores, 1))
            p = tl.exp2((scores - new_top[:, None]) * SCALE)
            fade = tl.exp2((top - new_top) * SCALE)
            top, weight = new_top, weight * fade + tl.sum(p, 1)
            total = tl.dot(p.to(q.dtype), read(V, v_strides, start, length, KEYS, SIZE), total * fade[:, None])
    write(head_of(Out, out_strides, b, head), out_strides, first, length, total * (1 / weight)[:, None])
    # For the same reason, this is in the units of the unscaled scores.
    tl.store(Lse + line.to(tl.int64) * length + m, top + tl.log2(weight) * (1 / SCALE), m < length)


@triton.jit(do_not_specialize=["all_heads", "heads", "group", "length"])
def to_queries(
    Q, K, V, Out, Grad, DQ, Lse, Notes, q_strides, k_strides, v_strides, out_strides, grad_strides, dq_strides,
    all_heads, heads, group, length, SIZE: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Also notes two numbers a query for `to_keys`, in whole tiles, so that it can load them with no mask."""
    SCALE: tl.constexpr = SIZE**-0.5 * 1.4426950408889634
    line = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)
    if line >= all_heads:
        return
    b, head = line // heads, line % heads
    first = (tl.num_programs(1) - 1 - tl.program_id(1)) * ROWS
    m = first + tl.arange(0, ROWS)
    q = read(head_of(Q, q_strides, b, head), q_strides, first, length, ROWS, SIZE)
    grad = read(head_of(Grad, grad_strides, b, head), grad_strides, first, length, ROWS, SIZE)
    out = read(head_of(Out, out_strides, b, head), out_strides, first, length, ROWS, SIZE)
    lse = tl.load(Lse + line.to(tl.int64) * length + m, m < length, 0.0)
    mean = tl.sum(out.to(tl.float32) * grad.to(tl.float32), 1)  # of dp, weighted by p
    Notes += line.to(tl.int64) * tl.num_programs(1) * (2 * ROWS)
    tl.store(Notes + 2 * m[:, None] + tl.arange(0, 2)[None, :], tl.join(lse, mean))
    K, V = head_of(K, k_strides, b, head // group), head_of(V, v_strides, b, head // group)

    dq = tl.zeros((ROWS, SIZE), tl.float32)
    for diagonal in tl.static_range(2):
        for start in range(first * diagonal, tl.minimum(first + ROWS * diagonal, length), KEYS):
            k = read(K, k_strides, start, length, KEYS, SIZE)
            scores = tl.dot(q, tl.trans(k))
            dp = tl.dot(grad, tl.trans(read(V, v_strides, start, length, KEYS, SIZE)))
            if diagonal:
                scores = tl.where(start + tl.arange(0, KEYS)[None, :] <= m[:, None], scores, -float("inf"))
            p = tl.exp2((scores - lse[:, None]) * SCALE)
            dq = tl.dot((p * (dp - mean[:, None])).to(k.dtype), k, dq)
    write(head_of(DQ, dq_strides, b, head), dq_strides, first, length, dq * SIZE**-0.5)


@triton.jit(do_not_specialize=["all_heads", "kv_heads", "group", "length"])
def to_keys(
    Q, K, V, Grad, DK, DV, Notes, q_strides, k_strides, v_strides, grad_strides, dk_strides, dv_strides,
    all_heads, kv_heads, group, length, SIZE: tl.constexpr, KEYS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """The scores are transposed here, so that they go from one product to the next in registers."""
    SCALE: tl.constexpr = SIZE**-0.5 * 1.4426950408889634
    line = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)
    if line >= all_heads:
        return
    b, kv_head = line // kv_heads, line % kv_heads
    first = tl.program_id(1) * KEYS
    k = read(head_of(K, k_strides, b, kv_head), k_strides, first, length, KEYS, SIZE)
    v = read(head_of(V, v_strides, b, kv_head), v_strides, first, length, KEYS, SIZE)
    Q, Grad = head_of(Q, q_strides, b, kv_head * group), head_of(Grad, grad_strides, b, kv_head * group)
    noted = tl.num_programs(1) * (2 * KEYS)
    Notes += line.to(tl.int64) * group * noted

    dk = tl.zeros((KEYS, SIZE), tl.float32)
    dv = tl.zeros((KEYS, SIZE), tl.float32)
    for below in tl.static_range(2):
        start, member = first + KEYS * below, 0
        end = length if below else tl.minimum(first + KEYS, length)
        # One loop over both the tiles and the group's heads keeps the pipeline of loads full.
        for _ in range(tl.cdiv(end - start, ROWS) * group):
            m = start + tl.arange(0, ROWS)
            q = read(Q + tl.cast(member, tl.int64) * q_strides[1], q_strides, start, length, ROWS, SIZE)
            grad = read(Grad + tl.cast(member, tl.int64) * grad_strides[1], grad_strides, start, length, ROWS, SIZE)
            notes = tl.load(Notes + member * noted + 2 * start + tl.arange(0, 2 * ROWS))
            lse, mean = tl.split(tl.reshape(notes, ROWS, 2))
            scores = tl.dot(k, tl.trans(q))
            dp = tl.dot(v, tl.trans(grad))
            if not below:
                scores = tl.where(first + tl.arange(0, KEYS)[:, None] <= m[None, :], scores, -float("inf"))
            p = tl.exp2((scores - lse[None, :]) * SCALE)
            dv = tl.dot(p.to(q.dtype), grad, dv)
            dk = tl.dot((p * (dp - mean[None, :])).to(q.dtype), q, dk)
            start += tl.where(member + 1 == group, ROWS, 0)
            member = tl.where(member + 1 == group, 0, member + 1)
    write(head_of(DK, dk_strides, b, kv_head), dk_strides, first, length, dk * SIZE**-0.5)
    write(head_of(DV, dv_strides, b, kv_head), dv_strides, first, length, dv)


def is_hopper(x):
    """Other cards have too little shared memory for its tiles, or hold more of each product in registers."""
    return torch.cuda.get_device_capability(x.device)[0] == 9


def grid(all_heads, length, held):
    return BAND, (length + held - 1) // held, (all_heads + BAND - 1) // BAND


def strides(*tensors):
    return [each.stride() for each in tensors]


def forward(q, k, v):
    batch, heads, length, size = q.shape
    out, lse = torch.empty_like(q), q.new_empty((batch, heads, length), dtype=torch.float32)
    keys, stages = (KEYS or size, STAGES) if is_hopper(q) else (2048 // size, 3)
    attend[grid(batch * heads, length, 128)](
        q, k, v, out, lse, *strides(q, k, v, out), batch * heads, heads, heads // k.shape[1], length,
        size, 128, keys, num_warps=8, num_stages=stages,
    )  # fmt: skip
    return out, lse


def backward(grad, q, k, v, out, lse):
    (batch, heads, length, size), kv_heads = q.shape, k.shape[1]
    grad = grad if grad.stride(3) == 1 else grad.contiguous()
    dq, dk, dv = map(torch.empty_like, (q, k, v))
    held, keys, rows, stages = (HELD or size, 64, 64, STAGES) if is_hopper(q) else (64, 32, 2048 // size, 2)
    notes = lse.new_empty((batch, heads, (length + held - 1) // held * held, 2))
    to_queries[grid(batch * heads, length, held)](
        q, k, v, out, grad, dq, lse, notes, *strides(q, k, v, out, grad, dq),
        batch * heads, heads, heads // kv_heads, length, size, held, keys, num_warps=held // 16, num_stages=stages,
    )  # fmt: skip
    to_keys[grid(batch * kv_heads, length, held)](
        q, k, v, grad, dk, dv, notes, *strides(q, k, v, grad, dk, dv),
        batch * kv_heads, kv_heads, heads // kv_heads, length, size, held, rows,
        num_warps=held // 16, num_stages=stages,
    )  # fmt: skip
    return dq, dk, dv


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v):
        out, lse = forward(q, k, v)
        ctx.save_for_backward(q, k, v, out, lse)
        return out

    @staticmethod
    def backward(ctx, grad):
        return backward(grad, *ctx.saved_tensors)


def run(q, k, v):
    return Attention.apply(q, k, v)
