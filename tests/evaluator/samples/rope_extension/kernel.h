#pragma once
#include <cuda_runtime.h>

// `kind` is 0 for bfloat16, 1 for float16 and 2 for float32.
void launch_rope(int kind, const void* x, const float* cos, const float* sin, void* out, long long pairs,
                 long long pairs_a_token, int pairs_a_head, long long seq_len, cudaStream_t stream);
