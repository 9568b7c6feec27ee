from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

sync = getattr(gl, "barrier", None) or gl.thread_barrier  # its name depends on the release


@gluon.jit
def fetch(a, b, a_ring, b_ring, full, row, col, step, steps):
    slot, wanted = step % a_ring.shape[0], step < steps
    k, bar = step * a.block_shape[1], full.index(slot)
    mbarrier.expect(bar, a.block_type.nbytes + b.block_type.nbytes, pred=wanted)
    tma.async_copy_global_to_shared(a, [row, k], bar, a_ring.index(slot), pred=wanted)
    tma.async_copy_global_to_shared(b, [col, k], bar, b_ring.index(slot), pred=wanted)


@gluon.jit
def matmul(a, b, out, M, N, steps, BM: gl.constexpr, BN: gl.constexpr, BK: gl.constexpr, STAGES: gl.constexpr):
    row, col = gl.program_id(0) * BM, gl.program_id(1) * BN
    a_ring = gl.allocate_shared_memory(a.dtype, [STAGES, BM, BK], a.layout)
    b_ring = gl.allocate_shared_memory(b.dtype, [STAGES, BN, BK], b.layout)
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(STAGES):
        mbarrier.init(full.index(i), count=1)
    hopper.fence_async_shared()  # TMA must see the barriers as initialised
    for i in gl.static_range(STAGES - 1):
        fetch(a, b, a_ring, b_ring, full, row, col, i, steps)
    mma: gl.constexpr = gl.NVMMADistributedLayout([3, 0], warps_per_cta=[gl.num_warps(), 1], instr_shape=[16, BN, 16])
    acc = gl.zeros([BM, BN], gl.float32, mma)
    for step in range(steps):
        slot = step % STAGES
        mbarrier.wait(full.index(slot), (step // STAGES) & 1)
        acc = hopper.warpgroup_mma(a_ring.index(slot), b_ring.index(slot).permute([1, 0]), acc, is_async=True)
        acc = hopper.warpgroup_mma_wait(1, deps=[acc])
        sync()  # every warp has now finished the step before, whose slot is refilled
        fetch(a, b, a_ring, b_ring, full, row, col, step + STAGES - 1, steps)
    acc = hopper.warpgroup_mma_wait(0, deps=[acc, a_ring, b_ring])[0]
    for i in gl.static_range(STAGES):
        mbarrier.invalidate(full.index(i))  # the conversion below may reuse this memory
    wide: gl.constexpr = gl.BlockedLayout([1, 8], [2, 16], [gl.num_warps(), 1], [1, 0])  # 16-byte stores
    rows = (row + gl.arange(0, BM, gl.SliceLayout(1, wide))).to(gl.int64)[:, None]
    cols = (col + gl.arange(0, BN, gl.SliceLayout(0, wide)))[None, :]
    gl.store(out + rows * N + cols, gl.convert_layout(acc.to(a.dtype), wide), mask=rows < M)


def run(a, b):  # a @ b.T, for bfloat16 a [M, K] and b [N, K], where 128 divides N and K
    (M, K), N = a.shape, b.shape[0]
    out = a.new_empty(M, N)
    layout = gl.NVMMASharedLayout.get_default_for([128, 64], gl.bfloat16)
    tiles = [TensorDescriptor.from_tensor(each, [128, 64], layout) for each in (a, b)]
    matmul[(-(-M // 128), N // 128)](*tiles, out, M, N, K // 64, BM=128, BN=128, BK=64, STAGES=3, num_warps=8)
    return out
