import triton
import triton.language as tl


@triton.jit
def attend(q, k, v, indptr, indices, out, lse, scale, HEADS: tl.constexpr, KV: tl.constexpr, WIDTH: tl.constexpr):
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    query = tl.load(q + row * WIDTH + column).to(tl.float32)
    first, end = tl.load(indptr + row // HEADS), tl.load(indptr + row // HEADS + 1)
    top, total, mixed = -float("inf"), 0.0, tl.zeros((WIDTH,), tl.float32)
    for start in range(first, end, 64):
        token = start + tl.arange(0, 64)
        page = tl.load(indices + token, mask=token < end, other=0).to(tl.int64)
        at = (page * KV + row % HEADS // (HEADS // KV))[:, None] * WIDTH + column[None, :]
        logits = tl.sum(tl.load(k + at).to(tl.float32) * query[None, :], 1) * scale
        logits = tl.where(token < end, logits, -float("inf"))
        higher = tl.maximum(top, tl.max(logits))
        weights, fade = tl.exp(logits - higher), tl.exp(top - higher)
        mixed = mixed * fade + tl.sum(weights[:, None] * tl.load(v + at).to(tl.float32), 0)
        top, total = higher, total * fade + tl.sum(weights)
    tl.store(out + row * WIDTH + column, tl.where(end > first, mixed / total, 0.0))
    tl.store(lse + row, (top + tl.log(total)) * 1.4426950408889634)


def decode(q, k_cache, v_cache, kv_indptr, kv_indices, sm_scale, output, lse):
    batch, heads, width = q.shape
    attend[(batch * heads,)](
        q, k_cache, v_cache, kv_indptr, kv_indices, output, lse, sm_scale, heads, k_cache.shape[2], width
    )
