"""A compiler's complaint comes back short, with the candidate's file and line and no path of this machine."""

import re

import pytest
from judging import job, relu_job

RELU = "relu/plain.py"
LAUNCHER = """import launch
import torch

KERNELS = launch.Cuda(__file__, "relu.cu")


def run(x):
    x = x.contiguous()
    y = torch.empty_like(x)
    KERNELS["relu"]((x.numel() + 255) // 256, 256, x, y, x.numel())
    return y
"""
CUDA = """extern "C" __global__ void relu(const float* x, float* y, long long n) {
    const long long at = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    if (at < n) y[at] = fmaxf(x[at], 0);
}
"""


def autotuned(*blocks, more=""):
    configs = [f"triton.Config({{'BLOCK': {block}}})" for block in blocks]
    return {
        "@triton.jit": f"@triton.autotune([{', '.join(configs)}], key=[]{more})\n@triton.jit",
        "(triton.cdiv(x.numel(), 1024),)": "lambda meta: (triton.cdiv(x.numel(), meta['BLOCK']),)",
        ", BLOCK=1024": "",
    }


ERRORS = {
    "Python's syntax": ({"def run(x):": "def run(x)"}, "kernel.py:13: expected ':'"),
    "an import": ({"import torch": "import torch, absent"}, "kernel.py:1: ModuleNotFoundError"),
    "an import that names CUDA": ({"import triton\n": "from torch.cuda import absent\n"}, "kernel.py:2: ImportError"),
    "no run": ({"def run(": "def forward("}, "no function `run`"),
    "a name in a kernel": ({"tl.maximum(x,": "tl.maximum(z,"}, "kernel.py:10: NameError"),
    "a block size": ({"BLOCK=1024": "BLOCK=1000"}, "kernel.py:8: ValueError: arange's range must be a power of 2"),
    "a kernel under autotune": (autotuned(512, 1024) | {"tl.maximum(x,": "tl.maximum(z,"}, "kernel.py:11: NameError"),
    "one configuration": (autotuned(512, 1000), "power of 2"),
    "every configuration": (
        autotuned(512, 1024) | {"    x = tl.load": "    tl.static_assert(BLOCK < 9, 'too wide')\n    x = tl.load"},
        "too wide",
    ),
}


def assert_readable(found, said):
    assert found.status == "compile_error", found.reason
    assert said in found.reason
    assert len(found.reason) < 600
    assert not re.search(r"(^|[\s'\"(])/\w|kernelyard-", found.reason)


@pytest.mark.parametrize(("edits", "said"), ERRORS.values(), ids=ERRORS)
def test_a_fault_in_python_or_triton(executor, edits, said):
    assert_readable(executor.evaluate(job(RELU, edits)), said)


def test_a_fault_in_a_helper_module(executor):
    files = job("swiglu/folder").candidate.files
    broken = {"parts/activations.py": files["parts/activations.py"].replace("tl.exp(-x)", "tl.exp(-y)")}
    swiglu = job("swiglu/folder").model_copy(update={"candidate": relu_job(files | broken).candidate})
    assert_readable(executor.evaluate(swiglu), "parts/activations.py:10: NameError")


@pytest.mark.parametrize(
    "edits",
    [
        autotuned(512, 1024, 1000, more=", prune_configs_by={'early_config_prune': lambda all, *_, **__: all[:2]}"),
        autotuned(4096, 1024) | {"    x = tl.load": "    tl.static_assert(BLOCK < 2048)\n    x = tl.load"},
    ],
    ids=["pruned", "refused by a static assertion"],
)
def test_a_configuration_that_the_autotuner_passes_over_is_no_fault(executor, edits):
    found = executor.evaluate(job(RELU, edits))
    assert found.status == "passed", found.reason


def test_a_fault_in_cuda(executor):
    found = executor.evaluate(relu_job({"kernel.py": LAUNCHER, "relu.cu": CUDA.replace("x[at]", "z[at]")}))
    assert_readable(found, 'relu.cu:3: error: identifier "z" is undefined')


def test_cuda_that_compiles_reports_its_registers(executor):
    found = executor.evaluate(relu_job({"kernel.py": LAUNCHER, "relu.cu": CUDA}))
    assert found.status == ("passed" if found.machine.gpu else "unchecked"), found.reason
    assert [kernel.name for kernel in found.compiled if kernel.registers] == ["relu"]


def test_a_large_workload_is_built_though_the_launcher_has_pytorch_compute_first(executor):
    """Above 2**20 elements there is no second try on the CPU."""
    task = job(RELU, {"def run(x):": "def run(x):\n    x + x"}, diagnose=True, check=False)
    spec = re.sub(r"(?s)\[\[workloads\]\].*", "[[workloads]]\nN = 4194304\n", task.op.spec_text)
    task.op = task.op.model_copy(update={"spec_text": spec})
    assert list(executor.evaluate(task).launches) == ["N=4194304"]
