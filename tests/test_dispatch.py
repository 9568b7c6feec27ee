"""A promoted op's routes and guards, without a GPU: the CPU poses as sm_90, and kernels run in Triton's interpreter.

The kernel is right only within its limits, so a guard that is missing shows as a wrong result or a launch too many.
"""

import importlib
import runpy
import sys
import types

import pytest
import torch
import triton
from scripted_executor import costing
from torch.autograd import forward_ad
from workspaces import campaign, make_workspace, write

from agent.proposers.base import Proposal
from evaluator import RUNTIME, candidate_from

SPEC = """
returns = ["{result}"]

[axes]
rows = {{ min = 0, max = 5000 }}

[args]
x = {{ shape = ["rows", 4], dtype = "float32", in_place = {in_place} }}
by = {{ type = "float", values = [3] }}

[[workloads]]
rows = [8, 4096]
"""
KERNEL = """import torch
import triton
import triton.language as tl


@triton.jit
def scale(x, out, n, by):
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(out + at, tl.load(x + at, mask=at < n) * by, mask=at < n)


def run(x, by):
    assert x.data_ptr() % 16 == 0 and x.numel() and type(by) is float
    run.launches += 1
    out = {out}
    scale[(triton.cdiv(x.numel(), 1024),)](x, out, x.numel(), by)
    return out


run.launches = 0
"""
LIMITS = ["contiguous", "aligned", "nonempty", "int32", "no_graph", "nondeterministic"]
OPS = {  # the result, what the reference returns, the kernel's output, and its limits
    "scale": ("output", "x * by", "torch.empty(x.shape)", LIMITS),
    "scale_": ("x", "x.mul_(by)", "x", LIMITS),
    "dense": ("output", "x * by", "torch.empty(x.shape)", ["contiguous"]),
}


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    """Each kernel wins the small workload, and PyTorch keeps the large one."""
    workspace = make_workspace(tmp_path_factory.mktemp("dispatch") / "guarded")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("agent.judging.baselines.cache_folder", lambda: workspace.root.parent)
        for op, (result, returned, out, limits) in OPS.items():
            spec = SPEC.format(result=result, in_place=str(result == "x").lower())
            write(workspace.root / f"ops/{op}/spec.toml", spec)
            write(workspace.root / f"ops/{op}/reference.py", f"def run(x, by):\n    return {returned}\n")
            candidate = candidate_from({"kernel.py": costing(KERNEL.format(out=out), "5 if rows < 1000 else 20")})
            campaign(workspace, op, limits=limits).run(Proposal(author="test", candidate=candidate))
    package = sys.modules["guarded_kernels"] = types.ModuleType("guarded_kernels")
    package.__path__ = [str(workspace.root / "kernels")]
    return {op: importlib.import_module(f"guarded_kernels.{op}") for op in OPS}


@pytest.fixture(params=["private", "public"])
def call(library, request, monkeypatch):
    """Calls an op twice, since a first call plans and the second follows the plan. Says whether the kernel ran."""
    monkeypatch.setattr("guarded_kernels._runtime.dispatch.architecture", lambda device: "sm_90")
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: call.capturing)
    if request.param == "public":
        monkeypatch.delattr(torch._C._dynamo.guards, "TensorGuards")
        without_level = types.SimpleNamespace(unpack_dual=forward_ad.unpack_dual)
        monkeypatch.setattr("guarded_kernels._runtime.guards.forward_ad", without_level)

    def call(op, x, by=3.0):
        before = launches(library[op])
        for _ in range(2):
            wanted = x * by
            got = getattr(library[op], op)(x, by)
            assert torch.equal(got, wanted) and (got is x if op == "scale_" else got.stride() == wanted.stride())
        return {0: False, 2: True}[launches(library[op]) - before]

    call.capturing = False
    for module in library.values():
        module._plans.clear()
        monkeypatch.setattr(module._dispatcher, "routers", {})
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.interpret = True
        yield call


def launches(module):
    return sum(getattr(run, "launches", 0) for run in module._dispatcher.loaded.values())


def values(rows=8):
    return torch.arange(4.0 * rows).view(rows, 4)


both = pytest.mark.parametrize("op", ["scale", "scale_"])


@both
def test_each_size_takes_its_route(call, op):
    assert [call(op, values(rows)) for rows in (1, 8, 300, 4096)] == [True, True, True, False]


def test_past_an_axis_and_on_another_architecture_the_reference_serves(call, library, monkeypatch):
    arch = library["scale"]._dispatcher.archs["sm_90"]
    monkeypatch.setitem(arch["routes"][-1], "kernel", "iter-1")
    monkeypatch.setitem(arch["kernels"]["iter-1"], "survey", {"rows=5000 by=3": 2.0})
    assert call("scale", values(5000)) and not call("scale", values(5001))
    monkeypatch.setattr("guarded_kernels._runtime.dispatch.architecture", lambda device: "sm_80")
    assert not call("scale", values())


@pytest.mark.parametrize("op", OPS)
def test_other_strides_do_not_follow_the_plan_for_dense_ones(call, op):
    assert call(op, values())
    assert call(op, values().T.contiguous().T)
    assert call(op, values(16)[::2])


@both
def test_a_misaligned_input_is_copied_and_its_neighbours_stay(call, op):
    memory = torch.arange(34.0)
    assert call(op, values()) and call(op, memory[1:33].view(8, 4))
    assert memory[[0, 33]].tolist() == [0, 33]


@both
def test_an_empty_input_gets_the_reference(call, op):
    assert not call(op, values(0))


def test_offsets_past_32_bits_get_the_reference(call):
    far = torch.empty_strided((2, 4), (2**31, 1)).copy_(values(2))  # only two of its pages exist
    assert not call("scale", far) and call("dense", far)


def test_a_capture_and_deterministic_mode_get_the_reference_where_the_kernel_has_that_limit(call):
    assert call("scale", values())
    call.capturing = True
    assert not call("scale", values()) and call("dense", values())
    call.capturing = False
    torch.use_deterministic_algorithms(True)
    try:
        assert not call("scale", values()) and call("dense", values())
    finally:
        torch.use_deterministic_algorithms(False)
    assert call("scale", values())


def test_an_int_reaches_the_kernel_as_a_float(call):
    assert call("scale", values(), 3.0) and call("scale", values(), 3)


def test_a_plan_is_not_followed_for_another_dtype(call):
    assert call("scale", values())
    with pytest.raises(TypeError, match="x has dtype float64"):
        call("scale", values().double())


def test_a_derivative_a_subclass_and_a_negated_view_get_the_reference(call):
    class Subclass(torch.Tensor):
        pass

    assert call("scale", values())
    assert not call("scale", values().requires_grad_())
    assert not call("scale", values().as_subclass(Subclass))
    assert not call("scale", values()._neg_view())
    with forward_ad.dual_level():
        assert not call("scale", forward_ad.make_dual(values(), values()))
    with torch.no_grad():
        assert call("scale", values().requires_grad_())


def test_autograd_learns_of_a_kernels_write(call):
    x = values()
    product = (torch.ones(1, requires_grad=True) * x).sum()
    assert call("scale_", x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


def test_an_expanded_tensor_is_not_written_by_the_kernel(call, library):
    before = launches(library["scale_"])
    with pytest.raises(RuntimeError, match="more than one element"):
        call("scale_", values(1).expand(8, 4))
    assert launches(library["scale_"]) == before


def test_launches_find_the_device_and_stream_by_public_means_too(monkeypatch):
    for name in ("_cuda_getDevice", "_cuda_getCurrentRawStream"):
        monkeypatch.delattr(torch._C, name, raising=False)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: types.SimpleNamespace(cuda_stream=device + 7))
    launch = runpy.run_path(str(RUNTIME / "libcuda.py"))
    assert launch["current_device"] is torch.cuda.current_device and launch["current_stream"](1) == 8


@pytest.mark.parametrize(("error", "said"), [("NoToolkit", "NVRTC is missing"), ("CompileError", "Try: pip install")])
def test_a_kernel_that_cannot_be_built_at_its_first_launch_gives_way_to_pytorch(
    call, library, monkeypatch, error, said
):
    def run(x, by):
        raise getattr(sys.modules["guarded_kernels._runtime.cubins"], error)("NVRTC is missing")

    monkeypatch.setattr(library["scale"]._dispatcher, "loaded", {})
    monkeypatch.setattr("guarded_kernels._runtime.dispatch.load", lambda *_, **__: run)
    with pytest.warns(UserWarning, match=f"(?s)scale falls back to PyTorch: .*{said}") as caught:
        assert not call("scale", values()) and not call("scale", values(9))
    assert len(caught) == 1
