#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "kernel.h"

template <typename T>
struct alignas(2 * sizeof(T)) Pair {
    T real, imaginary;
};

template <typename T>
__global__ void rope(const Pair<T>* x, const float* cos, const float* sin, Pair<T>* out, long long pairs,
                     long long pairs_a_token, int pairs_a_head, long long seq_len) {
    const long long at = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    if (at >= pairs) return;
    Pair<T> pair = x[at];
    if (const long long token = at / pairs_a_token; token < seq_len) {
        const long long angle = token * pairs_a_head + at % pairs_a_head;
        const float real = pair.real, imaginary = pair.imaginary, c = cos[angle], s = sin[angle];
        pair = {T(real * c - imaginary * s), T(real * s + imaginary * c)};
    }
    out[at] = pair;
}

void launch_rope(int kind, const void* x, const float* cos, const float* sin, void* out, long long pairs,
                 long long pairs_a_token, int pairs_a_head, long long seq_len, cudaStream_t stream) {
    const auto go = [&](auto zero) {
        using P = Pair<decltype(zero)>;
        rope<<<(pairs + 255) / 256, 256, 0, stream>>>((const P*)x, cos, sin, (P*)out, pairs, pairs_a_token,
                                                      pairs_a_head, seq_len);
    };
    if (pairs) kind == 0 ? go(__nv_bfloat16{}) : kind == 1 ? go(__half{}) : go(float{});
}
