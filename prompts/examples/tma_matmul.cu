#include <cuda.h>
#include <cuda_bf16.h>

constexpr uint32_t STAGES = 4, TILE = 64 * 64 * 2;  // bytes
#define PTX(text, ...) asm volatile(text :: __VA_ARGS__ : "memory")
#define EIGHT(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
                 "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])

__device__ void wait(uint32_t barrier, uint32_t parity) {
  PTX("{.reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra again;}",
      "r"(barrier), "r"(parity));
}

__device__ void load(uint32_t to, const CUtensorMap& map, int column, int row, uint32_t barrier) {
  PTX("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];",
      "r"(to), "l"(&map), "r"(column), "r"(row), "r"(barrier));
}

// wgmma's view of a tile that has rows of 128 swizzled bytes, and 1024 bytes from one 8 rows to the next.
__device__ uint64_t descriptor(uint32_t at) { return 0x4000004000010000ull | (at & 0x3FFFF) >> 4; }

__global__ void __launch_bounds__(160) matmul(const __grid_constant__ CUtensorMap a,
    const __grid_constant__ CUtensorMap b, __nv_bfloat162* out, int M, int N, int K) {
  extern __shared__ char shared[];
  const uint32_t ring = (__cvta_generic_to_shared(shared) + 1023) & ~1023u;  // as the swizzle needs
  const uint32_t full = ring + STAGES * 2 * TILE, empty = full + STAGES * 8, t = threadIdx.x;
  if (t < STAGES) {
    PTX("mbarrier.init.shared.b64 [%0], 1; mbarrier.init.shared.b64 [%1], 128;", "r"(full + 8 * t), "r"(empty + 8 * t));
    PTX("fence.proxy.async.shared::cta;");
  }
  __syncthreads();
  PTX("griddepcontrol.wait; griddepcontrol.launch_dependents;");  // no global memory is touched above
  if (t >= 128) {  // the producer
    for (int step = 0; t == 128 && step < K / 64; ++step) {
      const uint32_t s = step % STAGES;
      wait(empty + 8 * s, (step / STAGES & 1) ^ 1);
      PTX("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;", "r"(full + 8 * s), "r"(2 * TILE));
      load(ring + 2 * s * TILE, a, step * 64, blockIdx.x * 64, full + 8 * s);
      load(ring + (2 * s + 1) * TILE, b, step * 64, blockIdx.y * 64, full + 8 * s);
    }
    return;
  }
  float d[32] = {};
  for (int step = 0; step < K / 64; ++step) {
    const uint32_t s = step % STAGES, at = ring + 2 * s * TILE;
    wait(full + 8 * s, step / STAGES & 1);
    asm volatile("wgmma.fence.sync.aligned;" : EIGHT(0), EIGHT(8), EIGHT(16), EIGHT(24) :: "memory");
    for (int k = 0; k < 128; k += 32)
      asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,"
          "%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31}, %32, %33, 1, 1, 1, 0, 0;"
          : EIGHT(0), EIGHT(8), EIGHT(16), EIGHT(24) : "l"(descriptor(at + k)), "l"(descriptor(at + TILE + k)));
    asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"
        : EIGHT(0), EIGHT(8), EIGHT(16), EIGHT(24) :: "memory");
    PTX("mbarrier.arrive.shared.b64 _, [%0];", "r"(empty + 8 * s));
  }
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const int64_t row = blockIdx.x * 64 + t / 32 * 16 + t % 32 / 4 + i % 2 * 8;
    if (row < M) out[row * N / 2 + blockIdx.y * 32 + i / 2 * 4 + t % 4] = __floats2bfloat162_rn(d[2 * i], d[2 * i + 1]);
  }
}
