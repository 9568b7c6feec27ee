"""The promoted kernels of this repository, as a model would call them."""

import gc
import importlib
import math
import os
import subprocess
import sys
import threading
import weakref
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parent.parent
OPS = ["rope", "rmsnorm_h128", "rmsnorm_h512", "gemm_n128_k2048", "renorm", "renorm_"]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
every_op = pytest.mark.parametrize("op", OPS)
anywhere = pytest.mark.parametrize("device", DEVICES)


def module(op):
    return importlib.import_module(f"kernelyard.{op}")


def entry(op):
    return getattr(module(op), op)


def make(op, device, rows=37, dtype=None):
    def normal(*shape, dtype):
        return torch.randn(*shape, dtype=dtype, device=device)

    if op == "rope":
        angles = normal(max(rows - 5, 0), 64, dtype=torch.float32)
        return [normal(rows, 24, 128, dtype=dtype or torch.bfloat16), angles.cos(), angles.sin(), len(angles)]
    if op.startswith("rmsnorm"):
        return [normal(rows, int(op[-3:]), dtype=torch.bfloat16), normal(int(op[-3:]), dtype=torch.bfloat16)]
    if op.startswith("gemm"):
        return [normal(rows, 2048, dtype=torch.float16), normal(128, 2048, dtype=torch.float16)]
    return [normal(rows, 24, 64, dtype=dtype or torch.float16), 2.0, 1, 3.0]


def each_tensor(args, change):
    return [change(arg) if isinstance(arg, torch.Tensor) else arg for arg in args]


def expected(op, args):
    return module(op).reference.run(*each_tensor(args, lambda t: t.detach().clone()))


def assert_near(got, wanted):
    assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
    for ours, theirs in zip(got.split(2**16), wanted.split(2**16), strict=True):
        ours, theirs = ours.double(), theirs.double()
        assert (ours - theirs).norm() <= max(torch.finfo(got.dtype).eps, 1e-5) * theirs.norm()


def check(op, args):
    wanted = expected(op, args)
    got = entry(op)(*args)
    assert_near(got, wanted)
    return got


def ran(op, args):
    """The names of the kernels that a call launches."""
    entry(op)(*args)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
        entry(op)(*args)
        torch.cuda.synchronize()
    return [event.name for event in trace.events() if event.device_type == torch.autograd.DeviceType.CUDA]


@every_op
@anywhere
@pytest.mark.parametrize("rows", [0, 1, 37, 700, 3001])
def test_sizes(op, device, rows):
    args = make(op, device, rows)
    for _ in range(2):  # the first call plans, the second follows the plan
        assert check(op, args).is_contiguous()


@every_op
@pytest.mark.gpu
def test_one_kernel_of_ours_runs(op):
    (name,) = ran(op, make(op, "cuda"))
    assert "at::native" not in name and "nvjet" not in name


def transposed(tensor):
    return tensor.transpose(0, -1).contiguous().transpose(0, -1)


def spaced(tensor):
    return tensor.repeat_interleave(2, -1)[..., ::2]


def misaligned(tensor):
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)


@every_op
@anywhere
@pytest.mark.parametrize("layout", [transposed, spaced, misaligned])
def test_layouts(op, device, layout):
    args = each_tensor(make(op, device), layout)
    for _ in range(2):
        got = check(op, args)
        assert got is args[0] if op == "renorm_" else got.stride() == module(op).reference.run(*args).stride()


@anywhere
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(("heads", "width"), [(24, 128), (1, 2), (7, 80), (40, 64), (3, 250), (2, 2048)])
def test_rope_in_other_shapes_copies_its_tail(device, dtype, heads, width):
    x, angles = torch.randn(50, heads, width, device=device).to(dtype), torch.randn(50, width // 2, device=device)
    turned = (
        torch.view_as_complex(x.double().view(50, heads, -1, 2)) * torch.polar(torch.ones_like(angles), angles)[:, None]
    )
    wanted = torch.view_as_real(turned).flatten(-2).to(dtype)
    assert_near(entry("rope")(x, angles.cos(), angles.sin()), wanted)
    got = entry("rope")(x, angles[:41].cos(), angles[:41].sin(), seq_len=41)
    assert_near(got[:41], wanted[:41])
    assert torch.equal(got[41:], x[41:])


@anywhere
@pytest.mark.parametrize("op", ["renorm", "renorm_"])
@pytest.mark.parametrize("p", [1, 2, 2.5, math.inf])
def test_renorm_along_every_dim_without_a_copy(op, device, p):
    for dim in range(-5, 5):
        args = [torch.randn(3, 9, 2, 5, 16, device=device), p, dim, 2]
        check(op, args)
        assert device == "cpu" or len(ran(op, args)) == 1


def test_the_in_place_twin_is_in_both_modules():
    from kernelyard.renorm import renorm_

    assert renorm_ is entry("renorm_")


@every_op
@pytest.mark.gpu
def test_inputs_past_32_bit_offsets(op):
    gc.collect()
    torch.cuda.empty_cache()  # what earlier tests left in PyTorch's cache does not count as free
    if (free := torch.cuda.mem_get_info()[0] / 2**30) < 60:
        pytest.skip(f"needs 60 GB free on the GPU, and {free:.0f} GB are")
    args = make(op, "cuda", 2**31 // make(op, "cuda", 1)[0].numel() + 1000)
    check(op, args)
    del args
    torch.cuda.empty_cache()


@every_op
@anywhere
def test_a_call_keeps_no_tensor_alive(op, device):
    args = make(op, device, 41)
    seen = [weakref.ref(each) for each in (entry(op)(*args), *args) if isinstance(each, torch.Tensor)]
    del args
    gc.collect()
    assert [each() for each in seen] == [None] * len(seen)


@every_op
@pytest.mark.gpu
def test_the_callers_stream_and_thread(op):
    args, fresh = make(op, "cuda"), make(op, "cuda")
    check(op, args)
    wanted, got = expected(op, fresh), []
    torch.cuda.synchronize()

    def call():
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(50_000_000)
            for old, new in zip(args, fresh, strict=True):
                if isinstance(old, torch.Tensor):
                    old.copy_(new)
            got.append(entry(op)(*args))

    thread = threading.Thread(target=call)
    thread.start()
    thread.join()
    torch.cuda.synchronize()
    assert_near(got[0], wanted)


@every_op
@pytest.mark.gpu
def test_the_tensors_own_device(op):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    assert check(op, make(op, "cuda:1")).device == torch.device("cuda:1")


@every_op
@pytest.mark.gpu
def test_cuda_graphs_even_on_a_first_call(op):
    args, graph = make(op, "cuda", rows=11), torch.cuda.CUDAGraph()
    module(op)._plans.clear()
    module(op)._dispatcher.loaded.clear()
    with torch.cuda.graph(graph):
        got = entry(op)(*args)
    args[0].normal_()
    wanted = expected(op, args)
    graph.replay()
    assert_near(got, wanted)


@every_op
@anywhere
def test_torch_compile(op, device):
    backend = "inductor" if device == "cuda" else "aot_eager"
    run = entry(op)
    compiled = torch.compile(lambda *args: run(*args) * 2, fullgraph=True, backend=backend)
    torch._dynamo.reset()
    for rows in (37, 50):  # the second size makes it dynamic
        args = make(op, device, rows)
        wanted = expected(op, args)
        assert_near(compiled(*args), wanted * 2)
        if op == "renorm_":
            assert_near(args[0], wanted)


@pytest.mark.parametrize("op", ["renorm", "renorm_"])
def test_inductor_needs_no_implicit_fallback(op):
    """In a deep model, 2.11 would never finish making one."""
    args = each_tensor(make(op, "cpu"), transposed)
    wanted, operator = expected(op, args), module(op).custom_op
    with torch._inductor.config.patch(implicit_fallbacks=False, force_disable_caches=True):
        got = torch.compile(lambda *args: operator(*args), fullgraph=True)(*args)
    assert_near(args[0] if got is None else got, wanted)


@every_op
@anywhere
def test_opcheck(op, device):
    layouts = [torch.clone, transposed] + [lambda tensor: tensor.requires_grad_()] * (op != "renorm_")
    for layout in layouts:
        results = torch.library.opcheck(module(op).custom_op, tuple(each_tensor(make(op, device), layout)))
        assert set(results.values()) == {"SUCCESS"}


@every_op
@anywhere
def test_gradients(op, device):
    args = each_tensor(make(op, device), torch.Tensor.requires_grad_)
    leaves = [arg for arg in args if isinstance(arg, torch.Tensor)]
    weights = torch.randn_like(expected(op, args))
    ours, theirs = (
        torch.autograd.grad(function(*each_tensor(args, torch.clone)), leaves, weights)
        for function in (entry(op), module(op).reference.run)
    )
    for got, wanted in zip(ours, theirs, strict=True):
        assert_near(got, wanted)


@anywhere
def test_autograd_learns_of_a_write_in_place(device):
    weight, args = torch.ones(1, device=device, requires_grad=True), make("renorm_", device)
    product = (weight * args[0]).sum()
    entry("renorm_")(*args)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


@anywhere
def test_vmap_and_forward_mode_go_to_the_reference(device):
    x, weight = make("rmsnorm_h128", device)
    run, reference = entry("rmsnorm_h128"), module("rmsnorm_h128").reference.run
    assert_near(torch.vmap(run, (0, None))(x[None], weight)[0], reference(x, weight))
    assert_near(*(torch.func.jvp(each, (x, weight), (x, weight))[1] for each in (run, reference)))


@anywhere
@pytest.mark.parametrize(
    ("op", "at", "change", "message"),
    [
        ("rope", 0, lambda x: x[0], r"rope: x has shape \[24, 128\], expected \[S, N, D\]"),
        ("rope", 0, lambda x: x.double(), "x has dtype float64, expected bfloat16 or float16 or float32"),
        ("rope", 2, lambda sin: sin[:, :8], r"sin has shape \[32, 8\], expected \[seq_len, D // 2\] = \[32, 64\]"),
        ("rope", 3, lambda _: None, r"cos has shape \[32, 64\], expected .* \[37, 64\]"),
        ("rope", 3, float, "seq_len must be int, not float"),
        ("rope", 0, lambda x: x[:3], "seq_len <= S must hold, but seq_len=32, S=3"),
        ("rmsnorm_h128", 0, lambda x: x[:, :64], r"hidden_states has shape \[37, 64\]"),
        ("rmsnorm_h128", 1, lambda w: w.tolist(), "weight must be a tensor, not list"),
        ("gemm_n128_k2048", 1, lambda b: b.to("meta"), "B is on meta, but A is on"),
        ("renorm", 1, lambda _: 0, "p > 0 must hold"),
        ("renorm", 2, lambda _: 3, "dim is 3, but input has 3 dimensions"),
        ("renorm_", 0, torch.flatten, "expected 2 dimensions or more"),
    ],
)
def test_clear_errors(device, op, at, change, message):
    args = make(op, device)
    entry(op)(*args)
    args[at] = change(args[at])
    with pytest.raises((TypeError, ValueError), match=message):
        entry(op)(*args)


@pytest.mark.gpu
def test_one_variable_sends_every_op_to_its_reference():
    code = (
        "from test_library import *\n"
        "for op in OPS:\n"
        "    args = make(op, 'cuda'); wanted = expected(op, args)\n"
        "    assert torch.equal(entry(op)(*args), wanted) and not module(op)._dispatcher.loaded\n"
    )
    subprocess.run(
        [sys.executable, "-c", code], cwd=ROOT / "tests", env=os.environ | {"KERNELYARD_REFERENCE": "1"}, check=True
    )


def test_importing_from_the_root_loads_no_kernel_and_nothing_of_the_tool():
    code = "import sys\n" + "".join(f"import kernelyard.{op} as it; assert not it._dispatcher.loaded\n" for op in OPS)
    code += "assert not {'agent', 'evaluator', 'cuda.bindings.nvrtc'} & set(sys.modules)\n"
    code += "import importlib.util; assert importlib.util.find_spec('kernels.rope')"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


def test_an_installed_package_named_kernels_is_not_hidden(tmp_path):
    (tmp_path / "kernels").mkdir()
    (tmp_path / "kernels/__init__.py").write_text("INSTALLED = True\n")
    code = f"import sys; sys.path.append({str(tmp_path)!r}); import kernels; assert kernels.INSTALLED"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)
