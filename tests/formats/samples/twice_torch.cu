#include <c10/cuda/CUDAStream.h>
#include <torch/extension.h>

__global__ void twice(const float* x, float* y, long long n) {
    const long long at = blockIdx.x * 256LL + threadIdx.x;
    if (at < n) y[at] = 2 * x[at];
}

void forward(torch::Tensor x, torch::Tensor y) {
    const long long n = x.numel();
    if (n) twice<<<(n + 255) / 256, 256, 0, c10::cuda::getCurrentCUDAStream()>>>(x.data_ptr<float>(), y.data_ptr<float>(), n);
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("run", &forward); }
