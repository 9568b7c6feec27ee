"""What the compiled code and the times say bounds a kernel."""

import pytest
from workspaces import KERNEL, REFERENCE, ROOT, SPEC

from agent.judging.baselines import triton_in
from agent.prompt.diagnosis import bound, occupancy
from agent.prompt.memory import kinds
from evaluator import (
    Compiled,
    Contest,
    Job,
    Machine,
    Op,
    Speedup,
    Times,
    Timing,
    candidate_from,
    read_candidate,
    read_op,
)
from evaluator.runner.counters import parsed

H100 = Machine(gpu="H100", arch="sm_90")
TWICE = Op(name="twice", spec_text=SPEC, reference=REFERENCE)


def kernel(**changes):
    fine = {"registers": 32, "spill_bytes": 0, "shared_bytes": 0, "threads": 128, "blocks": 9000, "loads": {16: 4}}
    return Compiled(name="k", **fine | changes)


def timing(microseconds, **more):
    times = Times(median=microseconds, mean=microseconds, p90=microseconds, host=5, first_call=9, launches=2)
    sides = {"candidate_times": times, "champion_times": times, "speedup": Speedup(ratio=1, low=1, high=1)}
    return Timing(workload="n=1", champion="iter-1", pairs=16, floor=10, **sides, **{"reach": 20} | more)


@pytest.mark.parametrize(
    ("measured", "compiled", "said"),
    [
        (timing(21), kernel(loads={2: 8}), "Bound by memory"),
        (timing(1.4, reach=1.31), kernel(), "Bound by the launch"),
        (timing(2.2, reach=1.5), kernel(blocks=32), "Bound by latency"),
        (timing(50), kernel(loads={2: 8}), "its loads are narrow"),
        (timing(50), kernel(loads={4: 16}, blocks=128, special=["UBLKCP"]), "No plain cause"),
        (timing(50), kernel(spill_bytes=64), "registers spill"),
        (timing(50), kernel(blocks=32), "32 blocks do not fill 132 SMs"),
        (timing(50), kernel(registers=255), "registers keep occupancy at 12%"),
        (timing(50, by_arithmetic=True), kernel(), "no tensor cores"),
        (timing(50, by_arithmetic=True), kernel(special=["HGMMA"], blocks=132), "the tensor cores idle for 30.0 us"),
        (timing(50), kernel(special=["HGMMA"], blocks=132), "memory idles for 30.0 us"),
        (timing(50, by_arithmetic=True), kernel(special=["HMMA"]), "only wgmma reaches"),
        (timing(50), kernel(special=["HGMMA"], loop={"HGMMA": 8}, blocks=132, stores={4: 9}), "memory idles"),
        (timing(50), kernel(special=["HGMMA"], loop={"HGMMA": 8}, blocks=112), "112 blocks do not fill"),
        (timing(50), kernel(special=["HGMMA"], serialised=True), "serialised its wgmma"),
        (timing(50), kernel(special=["HMMA"], loop={"HMMA": 2, "LOP3": 40}), "20 other instructions for each"),
        (timing(50, by_arithmetic=True), kernel(special=["HGMMA"], loop={"LDGSTS": 1}), "TMA would do"),
        (timing(50), kernel(special=["HGMMA"], shared_bytes=200_000, blocks=165), "fill the card 1.25 times"),
        (timing(50, by_arithmetic=True), kernel(special=["HGMMA"], shared_bytes=200_000), "one block at a time"),
        (timing(50, kernels=[("a", 30), ("b", 15)]), kernel(), "2 launches take 30.0 + 15.0 us, with 5.0 us of gaps"),
    ],
)
def test_the_bound_is_named(measured, compiled, said):
    assert said in bound(measured, [compiled], H100)


@pytest.mark.parametrize(("length", "blamed"), [(4, False), (24, True)])
def test_beside_a_librarys_product_only_a_long_kernel_is_blamed(length, blamed):
    measured = timing(50, by_arithmetic=True, kernels=[("product", 48 - length), ("k", length)])
    assert ("no tensor cores" in bound(measured, [kernel()], H100)) == blamed


def test_occupancy_counts_shared_memory():
    assert occupancy(kernel(shared_bytes=100_000), H100) == (0.125, "shared memory")


def test_each_workload_has_the_code_that_was_compiled_for_it(executor):
    wide = KERNEL.replace("BLOCK = 256", "BLOCK = 1024")
    found = executor.evaluate(Job(op=TWICE, candidate=candidate_from({"kernel.py": wide}), seed=1, diagnose=True))
    (launch,) = found.launches["n=1048576"]
    assert (launch.blocks, launch.threads, launch.loads, launch.stores) == (1024, 128, {16: 2}, {16: 2})


def test_tensor_cores_and_a_cuda_launch_are_seen(executor):
    rope, gemm = (read_op(ROOT / "ops" / name) for name in ("rope", "gemm_n128_k2048"))
    (cuda,) = (path.parent for path in ROOT.glob("candidates/rope/0007-*/kernel.cu"))
    found = executor.evaluate(Job(op=rope, candidate=read_candidate(cuda), seed=1, diagnose=True))
    (launch,) = found.launches[rope.spec.label(rope.spec.points[-1])]
    assert launch.threads == 384 and 16 in launch.loads and not launch.special
    insisting = (
        (ROOT / "ops/gemm_n128_k2048/start/tiles.py")
        .read_text()
        .replace("def run(A, B):\n", "def run(A, B):\n    assert A.is_cuda\n")
    )
    found = executor.evaluate(Job(op=gemm, candidate=candidate_from({"kernel.py": insisting}), seed=1, diagnose=True))
    assert any("MMA" in name for name in found.launches["M=16294"][0].special)


@pytest.mark.gpu
def test_nsight_compute_reads_a_kernels_counters(executor):
    if not executor.setup().tools["Nsight Compute"]:
        pytest.skip("needs ncu")
    contests = [Contest(point={"n": 2**24})]
    job = Job(op=TWICE, candidate=candidate_from({"kernel.py": KERNEL}), seed=1, contests=contests, counters=True)
    found = executor.evaluate(job)
    assert [name for name, _ in found.timings[0].kernels] == ["twice"]
    assert found.counters.kernels["twice"]["memory's throughput"] > 30, found.counters


def test_without_leave_to_read_counters_the_cause_is_kept():
    assert parsed("==ERROR== ERR_NVGPUCTRPERM - no permission\n")["problem"].startswith("ERR_NVGPUCTRPERM")


def test_only_kernels_and_calls_are_taken_from_inductors_module():
    module = "k = compile('''\n@heuristics(meta='/some/path')\n@triton.jit\ndef triton_k(x):\n    pass\n''')\n"
    module += "def call():\n    triton_k.run(x)\n    buf0 = extern_kernels.mm(x, y)\n"
    assert triton_in(module) == "@triton.jit\ndef triton_k(x):\n    pass\n\n# It calls: triton_k.run, extern_kernels.mm"


@pytest.mark.parametrize(
    ("op", "kind"),
    [("rope", "elementwise"), ("renorm", "reduction"), ("gemm_n128_k2048", "matmul"), ("gqa_decode", "attention")],
)
def test_notes_go_by_the_kind_of_op(op, kind):
    assert kinds(read_op(ROOT / "ops" / op).reference)[0] == kind


@pytest.mark.parametrize("name", ["_grouped_mm", "_int_mm", "_scaled_mm", "baddbmm", "addmm", "tensordot"])
def test_every_product_gets_the_notes_on_products(name):
    assert kinds(f"def run(x, y):\n    return aten.{name}(x, y).sum()")[0] == "matmul"
