#include <cuda_bf16.h>

// RMSNorm over rows of 128, which can be slowed by a little: by `spins` dependent steps, and by blocks past
// `blocks`, which do the first rows again.
extern "C" __global__ void rmsnorm(const uint4* x, const uint4* weight, uint4* out, long long rows, int blocks,
                                   int spins, float one) {
    const long long row = (long long)(blockIdx.x % blocks) * 16 + threadIdx.x / 16;
    const uint4 bits = x[min(row, rows - 1) * 16 + threadIdx.x % 16], gains = weight[threadIdx.x % 16];
    const __nv_bfloat16 *values = (const __nv_bfloat16*)&bits, *gain = (const __nv_bfloat16*)&gains;
    float sum = 0, scaled[8];
    for (int i = 0; i < 8; ++i) {
        sum += float(values[i]) * float(values[i]);
        scaled[i] = float(values[i]) * float(gain[i]);
    }
    for (int away = 8; away; away /= 2) sum += __shfl_xor_sync(~0u, sum, away);
#pragma unroll 1
    for (int i = 0; i < spins; ++i) sum *= one;
    uint4 result;
    for (int i = 0; i < 8; ++i) ((__nv_bfloat16*)&result)[i] = scaled[i] * rsqrtf(sum / 128 + 1e-6f);
    if (row < rows) out[row * 16 + threadIdx.x % 16] = result;
}
