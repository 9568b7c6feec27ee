"""Flash decoding: blocks share out the cache's old slots, and read each allowed one once for the queries of its head.
A second kernel merges their parts with the new token and writes that to the cache, so no block waits for the write."""

import math

import torch
import triton
import triton.language as tl

KNOBS = {"BLOCKS": [128, 256, 512], "KEYS": [32, 64], "STAGES": [3, 5]}
BLOCKS = 256
KEYS = 64
STAGES = 3
MAX_PARTS = 64


@triton.jit
def rounded(x):
    """It holds only without `enable_fp_fusion`, which would make one fma of a product and the sum behind it."""
    return x.to(tl.bfloat16).to(tl.float32)


@triton.jit
def rotated(Rows, Gain, Cos, Sin, eps, SIZE: tl.constexpr):
    """The norm and RoPE of the heads that a column of pointers names, rounded where the reference rounds."""
    d = tl.arange(0, SIZE)[None, :]
    partner = d ^ (SIZE // 2)
    x, y = tl.load(Rows + d).to(tl.float32), tl.load(Rows + partner).to(tl.float32)
    cos, sin = tl.load(Cos + d).to(tl.float32), tl.load(Sin + d).to(tl.float32)
    if Gain is not None:
        scale = tl.rsqrt(tl.sum(x * x, 1) / SIZE + eps)[:, None]
        x = rounded(rounded(x * scale) * tl.load(Gain + d).to(tl.float32))
        y = rounded(rounded(y * scale) * tl.load(Gain + partner).to(tl.float32))
    return rounded(rounded(x * cos) + rounded(tl.where(d < SIZE // 2, -y, y) * sin))


@triton.jit(do_not_specialize=["kv_heads", "group", "slots", "span"])
def attend(
    Q, Cos, Sin, Keys, Values, Position, Mask, QGain, Tops, Weights, Totals, eps, kv_heads, group, slots, span,
    SIZE: tl.constexpr, SCALE: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    kv_head = tl.program_id(0).to(tl.int64)  # counted over the whole batch
    b = (tl.program_id(0) // kv_heads).to(tl.int64)
    part, parts = tl.program_id(1), tl.num_programs(1)
    member = tl.program_id(2) * 16 + tl.arange(0, 16)
    head, real = kv_head * group + tl.minimum(member, group - 1), member < group
    n = tl.arange(0, KEYS)
    d = tl.arange(0, SIZE)[None, :]
    position = tl.load(Position).to(tl.int32)
    q = rotated(Q + head[:, None] * SIZE, QGain, Cos + b * SIZE, Sin + b * SIZE, eps, SIZE).to(tl.bfloat16)

    top = tl.full((16,), -3.4e38, tl.float32)
    weight = tl.zeros((16,), tl.float32)
    total = tl.zeros((16, SIZE), tl.float32)
    for start in range(part * span, tl.minimum(part * span + span, slots), KEYS):
        slot = start + n
        allowed = (tl.load(Mask + b * slots + slot, slot < slots, 0) != 0) & (slot != position)
        at = (kv_head * slots + slot[:, None]) * SIZE + d
        k = tl.load(Keys + at, allowed[:, None], 0.0, eviction_policy="evict_first")
        v = tl.load(Values + at, allowed[:, None], 0.0, eviction_policy="evict_first")
        scores = tl.where(allowed[None, :], tl.dot(q, tl.trans(k)), -float("inf"))
        # Scaling comes after the subtraction, so that the largest score gives exactly 1 however large it is.
        new_top = tl.maximum(top, tl.max(scores, 1))
        p = tl.exp2((scores - new_top[:, None]) * SCALE)
        fade = tl.exp2((top - new_top) * SCALE)
        total = tl.dot(p.to(v.dtype), v, total * fade[:, None])
        top, weight = new_top, weight * fade + tl.sum(p, 1)
    row = head * parts + part
    tl.store(Tops + row, top, real)
    tl.store(Weights + row, weight, real)
    tl.store(Totals + row[:, None] * SIZE + d, total, real[:, None])


@triton.jit(do_not_specialize=["heads", "group", "slots", "parts"])
def merge(
    Q, K, V, Cos, Sin, Keys, Values, Position, Mask, QGain, KGain, Tops, Weights, Totals, Out,
    eps, heads, group, slots, parts, SIZE: tl.constexpr, SCALE: tl.constexpr, MAX_PARTS: tl.constexpr,
):  # fmt: skip
    head = tl.program_id(0).to(tl.int64)  # counted over the whole batch
    b, kv_head = head // heads, head // group
    part = tl.arange(0, MAX_PARTS)[:, None]
    row, real = head * parts + part, part < parts
    d = tl.arange(0, SIZE)[None, :]
    position = tl.load(Position)
    tops = tl.load(Tops + row, real, -float("inf"))
    weights = tl.load(Weights + row, real, 0.0)
    totals = tl.load(Totals + row * SIZE + d, real, 0.0)
    q = rotated(Q + head * SIZE, QGain, Cos + b * SIZE, Sin + b * SIZE, eps, SIZE)
    k = rotated(K + kv_head * SIZE, KGain, Cos + b * SIZE, Sin + b * SIZE, eps, SIZE)
    v = tl.load(V + kv_head * SIZE + d)
    score = tl.where(tl.load(Mask + b * slots + position) != 0, tl.sum(q * k), -float("inf"))

    top = tl.maximum(tl.max(tops), score)
    fade, p = tl.exp2((tops - top) * SCALE), tl.exp2((score - top) * SCALE)
    weight = tl.sum(weights * fade) + p
    total = tl.sum(totals * fade, 0)[None, :] + p * v.to(tl.float32)
    tl.store(Out + head * SIZE + d, total / tl.where(weight == 0, 1.0, weight))
    if head == kv_head * group:
        at = (kv_head * slots + position) * SIZE + d
        tl.store(Keys + at, k)
        tl.store(Values + at, v)


def run(q, k, v, cos, sin, keys, values, position, mask, q_gain, k_gain, eps):
    (batch, heads, size), (kv_heads, slots) = q.shape, keys.shape[1:3]
    group, scale = heads // kv_heads, size**-0.5 * math.log2(math.e)
    tiles = triton.cdiv(group, 16)
    wanted = min(triton.cdiv(BLOCKS, batch * kv_heads * tiles), MAX_PARTS)
    span = triton.cdiv(slots, wanted * KEYS) * KEYS
    parts = triton.cdiv(slots, span)
    mask = mask.view(torch.uint8)
    tops, weights = (q.new_empty(batch, heads, parts, dtype=torch.float32) for _ in range(2))
    totals = q.new_empty(batch, heads, parts, size, dtype=torch.float32)
    out = q.new_empty(q.shape)
    attend[(batch * kv_heads, parts, tiles)](
        q, cos, sin, keys, values, position, mask, q_gain, tops, weights, totals, eps, kv_heads, group, slots, span,
        size, scale, KEYS, num_stages=STAGES, enable_fp_fusion=False,
    )  # fmt: skip
    merge[(batch * heads,)](
        q, k, v, cos, sin, keys, values, position, mask, q_gain, k_gain, tops, weights, totals, out,
        eps, heads, group, slots, parts, size, scale, MAX_PARTS, num_warps=8, enable_fp_fusion=False,
    )  # fmt: skip
    return out
