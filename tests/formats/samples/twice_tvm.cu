#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>

__global__ void twice(const float* x, float* y, long long n) {
    const long long at = blockIdx.x * 256LL + threadIdx.x;
    if (at < n) y[at] = 2 * x[at];
}

void forward(tvm::ffi::TensorView x, tvm::ffi::TensorView y) {
    const auto stream = static_cast<cudaStream_t>(TVMFFIEnvGetStream(x.device().device_type, x.device().device_id));
    const long long n = x.numel();
    if (n) twice<<<(n + 255) / 256, 256, 0, stream>>>((const float*)x.data_ptr(), (float*)y.data_ptr(), n);
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(forward, forward);
