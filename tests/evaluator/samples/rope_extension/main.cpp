#include <ATen/cuda/CUDAContext.h>
#include <torch/extension.h>

#include "kernel.h"

torch::Tensor run(torch::Tensor x, torch::Tensor cos, torch::Tensor sin, std::optional<int64_t>) {
    auto out = torch::empty_like(x);
    const int kind = x.scalar_type() == torch::kBFloat16 ? 0 : x.scalar_type() == torch::kHalf ? 1 : 2;
    launch_rope(kind, x.data_ptr(), cos.data_ptr<float>(), sin.data_ptr<float>(), out.data_ptr(), x.numel() / 2,
                x.size(1) * x.size(2) / 2, x.size(2) / 2, cos.size(0), at::cuda::getCurrentCUDAStream());
    return out;
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("run", &run); }
