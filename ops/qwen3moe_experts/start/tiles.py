"""Each choice takes a slot in its expert's list. Two grouped products gather their rows by those lists, and a last
pass adds up each token's four."""

import torch
import triton
import triton.language as tl

KNOBS = {"ROWS": [64, 128], "DEPTH": [32, 64], "STAGES": [3, 4]}
ROWS = 64
DEPTH = 32
STAGES = 3


@triton.jit(do_not_specialize=["tokens"])
def enlist(indices, counts, lists, tokens):
    choice = tl.program_id(0).to(tl.int64) * 256 + tl.arange(0, 256)
    inside = choice // 4 < tokens
    expert = tl.load(indices + choice, inside, 0)
    tl.store(lists + expert * tokens + tl.atomic_add(counts + expert, 1, inside), choice, inside)


@triton.jit(do_not_specialize=["tokens"])
def multiply(x, w, counts, lists, out, tokens, GATED: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr):
    K: tl.constexpr = 1024 if GATED else 512
    N: tl.constexpr = 512 if GATED else 1024
    tile, column = tl.program_id(0) // (N // 64), tl.program_id(0) % (N // 64)
    tiles = tl.cdiv(tl.load(counts + tl.arange(0, 32)), ROWS)
    passed = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(passed.to(tl.int32))
    if expert >= 32:
        return
    slot = (tile - tl.sum(tl.where(passed, tiles, 0))) * ROWS + tl.arange(0, ROWS)[:, None]
    inside = slot < tl.load(counts + expert)
    choice = tl.load(lists + expert.to(tl.int64) * tokens + slot, inside, 0)
    n, k = column * 64 + tl.arange(0, 64)[None, :], tl.arange(0, DEPTH)
    x += (choice // 4 if GATED else choice) * K + k[None, :]
    w += (expert * 1024 + n) * K + k[:, None]
    total, up = tl.zeros((ROWS, 64), tl.float32), tl.zeros((ROWS, 64), tl.float32)
    for start in range(0, K, DEPTH):
        a = tl.load(x + start, inside, 0.0)
        total = tl.dot(a, tl.load(w + start), total)
        if GATED:
            up = tl.dot(a, tl.load(w + N * K + start), up)
    if GATED:
        total = total * tl.sigmoid(total) * up
    tl.store(out + choice * N + n, total, inside)


@triton.jit
def combine(rows, weights, out):
    token, n = tl.program_id(0).to(tl.int64), tl.arange(0, 1024)
    choice = token * 4 + tl.arange(0, 4)[:, None]
    terms = tl.load(rows + choice * 1024 + n[None, :]).to(tl.float32) * tl.load(weights + choice).to(tl.float32)
    tl.store(out + token * 1024 + n, tl.sum(terms, 0))


def run(indices, x, weights, gate_up, down):
    tokens = len(indices)
    counts, lists = indices.new_zeros(32, dtype=torch.int32), indices.new_empty(32, tokens)
    hidden, rows, out = x.new_empty(4 * tokens, 512), x.new_empty(4 * tokens, 1024), x.new_empty(tokens, 1024)
    tiles = 4 * tokens // ROWS + 32
    enlist[(triton.cdiv(4 * tokens, 256),)](indices, counts, lists, tokens)
    multiply[(tiles * 8,)](x, gate_up, counts, lists, hidden, tokens, True, ROWS, DEPTH, num_stages=STAGES)
    multiply[(tiles * 16,)](hidden, down, counts, lists, rows, tokens, False, ROWS, DEPTH, num_stages=STAGES)
    combine[(tokens,)](rows, weights, out)
    return out
