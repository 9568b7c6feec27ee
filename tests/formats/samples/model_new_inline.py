import torch
import torch.nn as nn
from torch.utils.cpp_extension import load_inline

CUDA = """
#include <c10/cuda/CUDAStream.h>
__global__ void finish_kernel(float* y, const float* scale, long long n, int width) {
    const long long at = blockIdx.x * 256LL + threadIdx.x;
    if (at >= n) return;
    const float scaled = y[at] * scale[at % width];
    y[at] = scaled < 0 ? 0 : scaled;
}
void finish(torch::Tensor y, torch::Tensor scale) {
    finish_kernel<<<(y.numel() + 255) / 256, 256, 0, c10::cuda::getCurrentCUDAStream()>>>(
        y.data_ptr<float>(), scale.data_ptr<float>(), y.numel(), y.size(1));
}
"""
built = load_inline("finish", "void finish(torch::Tensor y, torch::Tensor scale);", CUDA, functions=["finish"])


class ModelNew(nn.Module):
    def __init__(self, features, outputs):
        super().__init__()
        self.linear = nn.Linear(features, outputs)
        self.scale = nn.Parameter(torch.ones(outputs))

    def forward(self, x):
        y = self.linear(x)
        built.finish(y, self.scale)
        return y
