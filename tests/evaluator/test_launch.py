"""What `import launch` offers: headers, the disk cache, tensor maps, clusters and dependent launch."""

import subprocess
import sys

import pytest
import torch
import triton
import triton.language as tl
from judging import SAMPLES, example_job, relu_job
from triton.tools.tensor_descriptor import TensorDescriptor

from evaluator import Contest
from evaluator.runtime import cubins, launch
from evaluator.runtime.headers import HEADERS
from evaluator.runtime.load import load
from evaluator.runtime.quick import specialisation

EVERY_HEADER = "".join(f"#include <{name}>\n" for name in HEADERS)
FROM_CCCL = "#include <cooperative_groups.h>\n#include <cuda/barrier>\n"


@pytest.mark.parametrize(
    ("head", "body"),
    [
        ("#include <mma.h>", "nvcuda::wmma::fragment<nvcuda::wmma::accumulator, 16, 16, 16, float> f; *x = f.x[0];"),
        ("#include <cuda.h>", "static_assert(sizeof(CUtensorMap) == 128 && alignof(CUtensorMap) == 64);"),
        ("#include <limits.h>", "static_assert(INT_MIN == -2147483647 - 1 && UINT_MAX == ~0u);"),
        ("#include <cstdint>", "static_assert(std::uint32_t(INT32_MAX) == 0x7fffffff && INT64_MIN < 0);"),
        ("#include <cfloat>", "static_assert(FLT_MIN == 0x1p-126f && FLT_EPSILON == 0x1p-23f);"),
        ("#include <cmath>", "constexpr float low = -INFINITY; static_assert(low < -FLT_MAX); *x = std::exp(*x);"),
        (EVERY_HEADER + FROM_CCCL, "static_assert(std::is_same_v<std::int32_t, int>);"),
        (FROM_CCCL + EVERY_HEADER, "static_assert(std::numeric_limits<int>::max() == INT_MAX);"),
    ],
    ids=["mma", "cuda", "limits", "cstdint", "cfloat", "cmath", "before cccl", "after cccl"],
)
def test_the_headers_that_kernels_include_out_of_habit_compile(tmp_path, head, body):
    (path := tmp_path / "k.cu").write_text(f"{head}\n__global__ void k(float* x) {{ {body} }}\n")
    assert cubins.compiled(path, "k", {}, 90)[0].startswith(b"\x7fELF")


def test_a_second_process_compiles_nothing_until_a_header_changes(tmp_path, monkeypatch):
    (path := tmp_path / "k.cu").write_text('#include "a/b.h"\n__global__ void k(int* x) { *x = N + M; }\n')
    (tmp_path / "a").mkdir()
    (tmp_path / "a/b.h").write_text('#include "c.h"\n')
    (header := tmp_path / "a/c.h").write_text("#define N 1\n")
    first = f"from evaluator.runtime.cubins import *; compile_cubin(Path({str(path)!r}), 'k', {{'M': 1}}, 90)"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    subprocess.run([sys.executable, "-c", first], check=True, cwd=SAMPLES.parents[2])

    builds, compiled = [], cubins.compiled
    monkeypatch.setattr(cubins, "cache_folder", lambda: tmp_path / "cache/kernelyard")
    monkeypatch.setattr(cubins, "compiled", lambda *args: builds.append(args) or compiled(*args))
    assert cubins.compile_cubin(path, "k", {"M": 1}, 90) == compiled(path, "k", {"M": 1}, 90) and not builds

    (kept,) = (tmp_path / "cache/kernelyard/cubins").iterdir()
    kept.write_bytes(kept.read_bytes()[:-100])
    assert cubins.compile_cubin(path, "k", {"M": 1}, 90) == compiled(path, "k", {"M": 1}, 90)
    others = [cubins.compile_cubin(path, "k", {"M": m}, arch) for m, arch in [(1, 90), (2, 90), (1, 80)]]
    header.write_text("#define N 7\n")
    assert len({*others, cubins.compile_cubin(path, "k", {"M": 1}, 90)}) == 4 == len(builds)


def test_without_nvrtc_the_error_is_the_one_that_a_promoted_op_falls_back_on(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    cubins.compiler.cache_clear()
    with pytest.raises(launch.NoToolkit, match="pip install"):
        launch.compile_cubin(tmp_path / "k.cu", "k", {}, 90)


def hollow(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


@pytest.mark.parametrize(
    ("tensor", "box", "swizzle", "said"),
    [
        (hollow(64, 64), (64,), 0, "same number of dimensions"),
        (hollow(64, 64).T, (64, 64), 0, "last stride must be 1"),
        (hollow(64, 60), (64, 8), 0, "multiples of 16 bytes"),
        (hollow(0, 64), (64, 64), 0, "each size"),
        (hollow(512, 64), (512, 64), 0, "from 1 to 256"),
        (hollow(64, 64), (64, 4), 0, "rows must be a multiple of 16"),
        (hollow(64, 128), (64, 128), 128, "no wider than the swizzle"),
        (hollow(64, 64), (64, 64), 3, "swizzle is 0, 32, 64 or 128"),
    ],
)
def test_a_tensor_map_that_cannot_be_names_the_rule(tensor, box, swizzle, said):
    with pytest.raises(ValueError, match=said):
        launch.tensor_map(tensor, box, swizzle)


def test_the_stride_of_a_size_of_one_does_not_count():
    assert len(launch.tensor_map(hollow(64).as_strided((1, 64), (3, 1)), [1, 64])) == 128


def test_quick_tells_apart_the_tuples_and_descriptors_that_triton_does():
    x = torch.zeros(64, 64)
    descriptors = [TensorDescriptor.from_tensor(each, box) for each in (x, x.half()) for box in ([16, 16], [32, 16])]
    different = [(1, 16), (3, 16), (3, 17), (3, 2**40), (3,), (x,), (x.half(),), (x[0, 1:],), None, True, *descriptors]
    assert len(set(map(specialisation, different))) == len(different)
    assert specialisation((3, 16, x)) == specialisation((5, 32, x + 1))


DESCRIBED = """import torch
import triton
import triton.language as tl


@triton.jit
def twice(x, out):
    source = tl.make_tensor_descriptor(x, [64, 64], [64, 1], [64, 64])
    tl.make_tensor_descriptor(out, [64, 64], [64, 1], [64, 64]).store([0, 0], source.load([0, 0]) * 2)


def run(x):
    if x is None:
        return triton.runtime._allocation._allocator.get()
    out = torch.empty_like(x)
    twice[(1,)](x, out)
    return out
"""


def test_an_allocator_is_set_for_the_call_and_the_callers_own_stays(tmp_path):
    (tmp_path / "kernel.py").write_text(DESCRIBED)
    before = triton.runtime._allocation._allocator.get()
    assert load(tmp_path, "kernel.py:run")(None).__name__ == "allocate"
    assert triton.runtime._allocation._allocator.get() is before


@pytest.mark.no_gpu
def test_the_prompts_cuda_example_compiles_to_tma_and_wgmma(executor):
    found = executor.evaluate(example_job("tma_matmul.py", "product", diagnose=True))
    ((kernel,),) = found.launches.values()
    assert found.status == "unchecked" and kernel.special == ["HGMMA", "UTMALDG"]
    assert kernel.loop["HGMMA"] == 4 and "STG" not in kernel.loop and not kernel.serialised


@pytest.mark.no_gpu
def test_wgmma_that_the_compiler_serialised_is_seen(executor):
    touched = {'    asm volatile("wgmma.commit_group': '    d[3] += 1;\n    asm volatile("wgmma.commit_group'}
    ((kernel,),) = executor.evaluate(example_job("tma_matmul.py", "product", touched, diagnose=True)).launches.values()
    assert kernel.serialised


@pytest.mark.no_gpu
def test_a_launcher_that_raises_before_its_launch_has_the_cause_shown(executor):
    found = executor.evaluate(example_job("tma_matmul.py", "product", {"(64, 64)": "(64, 128)"}))
    assert found.status == "unchecked" and "kernel.py:10" in found.reason and "wider than the swizzle" in found.reason


def on_gpu(executor, job):
    contests = [Contest(point=point) for point in job.op.spec.points]
    return executor.evaluate(job.model_copy(update={"contests": contests}))


@pytest.mark.gpu
def test_the_prompts_cuda_example_passes_in_clusters_and_in_a_graph(executor):
    clustered = {"dependent=True": "dependent=True, cluster=(1, 2)"}
    found = on_gpu(executor, example_job("tma_matmul.py", "product", clustered, probe=True))
    assert found.timed and "no_graph" not in found.limits + found.unprobed, found.reason


WAIT = 'asm volatile("griddepcontrol.wait;" ::: "memory");'
READ = "const float value = i < n ? ((volatile float*) x)[i] : 0;"
CLEAR, ADD = "if (i < n) y[i] = 0;", "if (i < n) atomicAdd(y + i, fmaxf(value, 0));"
DEPENDENT = """import launch
import torch

relu = launch.Cuda(__file__, "kernel.cu")["relu"]


def run(x):
    y = torch.empty_like(x)
    relu(-(-x.numel() // 256), 256, x, y, x.numel(), dependent=True)
    return y
"""


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("steps", "status"),
    [([WAIT, READ, CLEAR], "passed"), ([READ, WAIT, CLEAR], "wrong"), ([CLEAR, WAIT, READ], "wrong")],
    ids=["waits", "reads early", "writes early"],
)
def test_a_dependent_kernel_that_does_not_wait_first_is_caught(executor, steps, status):
    head = "__global__ void relu(float* x, float* y, long long n) { long long i = blockIdx.x * 256ll + threadIdx.x;"
    found = executor.evaluate(relu_job({"kernel.py": DEPENDENT, "kernel.cu": "\n".join([head, *steps, ADD, "}"])}))
    assert found.status == status and (status == "passed" or "griddepcontrol.wait" in found.reason), found.reason


IN_TRITON = """import torch
import triton
import triton.language as tl


@triton.jit
def relu(x, y, n):
    at = tl.program_id(0).to(tl.int64) * 256 + tl.arange(0, 256)
    {wait}
    value = tl.load(x + at, at < n)
    tl.store(y + at, tl.where(value < 0, 0, value), at < n)


def run(x):
    y = torch.empty_like(x)
    relu[(triton.cdiv(x.numel(), 256),)](x, y, x.numel(), launch_pdl=True)
    return y
"""


@pytest.mark.gpu
@pytest.mark.parametrize(("wait", "status"), [("tl.extra.cuda.gdc_wait()", "passed"), ("", "wrong")])
def test_so_is_one_in_triton(executor, wait, status):
    found = executor.evaluate(relu_job(IN_TRITON.format(wait=wait)))
    assert found.status == status, found.reason


def test_the_interpreter_takes_a_dependent_launch(executor):
    found = executor.evaluate(relu_job(IN_TRITON.format(wait="tl.extra.cuda.gdc_wait()")))
    assert found.status == "passed", found.reason


OVERLAPPING = """
__global__ void first(volatile int* flags) {
  asm volatile("griddepcontrol.launch_dependents;");
  for (long long start = clock64(); !flags[0] && clock64() - start < 100000000;) {}
  flags[1] = flags[0];
}

__global__ void second(volatile int* flags) {
  flags[0] = 1;
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("mov.u32 %0, %%cluster_nctarank;" : "=r"(((int*) flags)[2]));
}
"""


@pytest.mark.gpu
@pytest.mark.parametrize("dependent", [False, True])
def test_a_graph_keeps_the_overlap_and_the_clusters(tmp_path, dependent):
    (tmp_path / "k.cu").write_text(OVERLAPPING)
    kernels, flags = launch.Cuda(str(tmp_path / "k.py"), "k.cu"), torch.zeros(3, dtype=torch.int32, device="cuda")

    def both():
        flags.zero_()
        kernels["first"](1, 1, flags)
        kernels["second"](4, 1, flags, cluster=4, dependent=dependent)

    both()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        both()
    graph.replay()
    assert flags.tolist() == [1, dependent, 4]


@pytest.mark.gpu
def test_tensor_descriptors_made_on_the_device_have_an_allocator(tmp_path):
    (tmp_path / "kernel.py").write_text(DESCRIBED)
    x = torch.randn(64, 64, device="cuda")
    assert torch.equal(load(tmp_path, "kernel.py:run")(x), x * 2)


@triton.jit
def scaled(source, out, factors):
    tile = source.load([0, 0]).to(tl.float32)
    tl.store(out, tl.sum(tl.sum(tile, 1), 0) * factors[0] + factors[1])


@pytest.mark.gpu
def test_quick_never_runs_another_calls_binary():
    quick, out = launch.Quick(scaled), torch.zeros(1, device="cuda")
    for dtype, rows, factors in [
        (torch.float32, 16, (1, 2)),
        (torch.float32, 16, (3, 2)),
        (torch.half, 32, (3, 2)),
    ] * 2:
        ones = TensorDescriptor.from_tensor(torch.ones(64, 64, dtype=dtype, device="cuda"), [rows, 16])
        quick[(1,)](ones, out, factors)
        assert out.item() == rows * 16 * factors[0] + factors[1]
    assert len(quick.kept) == 3
