import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

KNOBS = {"CONFIG": [0, 1, 2]}
CONFIG = 0

# BM, BN, BK, warps, stages, blocks per SM
_CONFIGS = (
    (128, 256, 64, 8, 4, 1),
    (128, 128, 64, 4, 3, 2),
    (256, 128, 64, 8, 4, 1),
)


@triton.jit
def _logits(xd, wd, m0, n0, KT, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    acc = tl.zeros((BM, BN), dtype=tl.float32)
    for k in range(KT):
        a = xd.load([m0, k * BK])
        b = wd.load([n0, k * BK])
        acc = tl.dot(a, b.T, acc)
    return acc


@triton.jit
def _stats(acc, target, pmax, psum, picked, m, n, T, V, TP,
           BM: tl.constexpr, BN: tl.constexpr, RAGGED: tl.constexpr):
    rows = m * BM + tl.arange(0, BM)
    cols = tl.arange(0, BN)
    rel = tl.load(target + rows, mask=rows < T, other=-1).to(tl.int32) - n * BN
    if RAGGED:
        acc = tl.where(cols[None, :] < V - n * BN, acc, float("-inf"))
    mx = tl.max(acc, axis=1)
    shift = tl.where(mx == float("-inf"), 0.0, mx)
    # Subtract before scaling, so that huge logits cancel exactly.
    e = tl.exp2((acc - shift[:, None]) * 1.4426950408889634)
    hit = tl.where(cols[None, :] == rel[:, None], acc, 0.0)
    s = tl.sum(e, axis=1)
    z = tl.sum(hit, axis=1)
    # The statistics are padded to whole tiles of rows, so they need no mask.
    base = tl.cast(n, tl.int64) * TP
    tl.store(pmax + base + rows, mx)
    tl.store(psum + base + rows, s)
    # Exactly one tile holds each row's target.
    tl.store(picked + rows, z, mask=(rel >= 0) & (rel < BN))


@triton.jit(do_not_specialize=["T", "V", "KT", "MT", "FULL", "TOTAL"])
def _tiles(xd, wd, target, pmax, psum, picked, T, V, TP, KT, MT, FULL, TOTAL,
           BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    pid = tl.program_id(0)
    step = tl.num_programs(0)

    # Whole tiles. Rows vary fastest, so w streams from memory once.
    done = pid - step
    for tile in tl.range(pid, FULL, step, flatten=True):
        acc = _logits(xd, wd, (tile % MT) * BM, (tile // MT) * BN, KT, BM, BN, BK)
        done += step
        _stats(acc, target, pmax, psum, picked, done % MT, done // MT, T, V, TP, BM, BN, False)

    tl.debug_barrier()

    # The last, partial column of tiles continues the same round robin.
    first = pid + ((FULL - pid + step - 1) // step) * step
    for edge in range(first, TOTAL, step):
        em = edge % MT
        en = edge // MT
        eacc = _logits(xd, wd, em * BM, en * BN, KT, BM, BN, BK)
        _stats(eacc, target, pmax, psum, picked, em, en, T, V, TP, BM, BN, True)


@triton.jit(do_not_specialize=["T", "NT"])
def _merge(pmax, psum, picked, out, T, TP, NT, BT: tl.constexpr, NP: tl.constexpr):
    rows = tl.program_id(0) * BT + tl.arange(0, BT)
    parts = tl.arange(0, NP)
    offs = parts[:, None].to(tl.int64) * TP + rows[None, :]
    live = parts[:, None] < NT
    m = tl.load(pmax + offs, mask=live, other=float("-inf"))
    s = tl.load(psum + offs, mask=live, other=0.0)
    z = tl.load(picked + rows, mask=rows < T, other=0.0)
    top = tl.max(m, axis=0)
    total = tl.sum(s * tl.exp2((m - top[None, :]) * 1.4426950408889634), axis=0)
    tl.store(out + rows, (top - z) + tl.log(total), mask=rows < T)


def run(x, w, target):
    T, H = x.shape
    V = w.shape[0]
    BM, BN, BK, warps, stages, per_sm = _CONFIGS[CONFIG]
    dev = x.device

    MT = (T + BM - 1) // BM
    NT = (V + BN - 1) // BN
    TP = MT * BM
    full = MT * (V // BN)
    total = MT * NT

    pmax = torch.empty((NT, TP), dtype=torch.float32, device=dev)
    psum = torch.empty((NT, TP), dtype=torch.float32, device=dev)
    picked = torch.empty((TP,), dtype=torch.float32, device=dev)
    out = torch.empty((T,), dtype=torch.float32, device=dev)

    xd = TensorDescriptor(x, [T, H], [H, 1], [BM, BK])
    wd = TensorDescriptor(w, [V, H], [H, 1], [BN, BK])

    sms = torch.cuda.get_device_properties(dev).multi_processor_count
    _tiles[(min(total, sms * per_sm),)](
        xd, wd, target, pmax, psum, picked, T, V, TP, H // BK, MT, full, total,
        BM=BM, BN=BN, BK=BK, num_warps=warps, num_stages=stages,
    )

    BT = 8
    NP = 128 if NT <= 128 else (256 if NT <= 256 else 512)
    _merge[((T + BT - 1) // BT,)](
        pmax, psum, picked, out, T, TP, NT, BT=BT, NP=NP, num_warps=4,
    )
    return out
