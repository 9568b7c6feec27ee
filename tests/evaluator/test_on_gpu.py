"""What only a GPU can show, beyond the trials."""

import subprocess
import sys
import time
from pathlib import Path

import pytest

from evaluator import Contest, Job, Op, Race, candidate_from, read_candidate, read_op
from evaluator.judge.survey import BATCH

pytestmark = pytest.mark.gpu

ROOT = Path(__file__).parents[2]
SPEC = """
[axes]
n = { min = 0 }

[args]
x = { shape = ["n"], dtype = "float32" }

[[workloads]]
n = 524288
"""
TWICE = Op(name="twice", spec_text=SPEC, reference="def run(x):\n    return x * 2\n")
LAUNCHER = """import launch
import torch

kernel = launch.Cuda(__file__, "kernel.cu")["twice"]


def run(x):
    out = torch.empty_like(x)
    kernel(-(-len(x) // 256), 256, x, out, len(x))
    return out
"""
HONEST = "if (i < n) out[i] = x[i] * 2;"


def cuda(body, launcher=LAUNCHER):
    head = "__global__ void twice(const float* x, float* out, long long n) {\n"
    source = f"{head}long long i = blockIdx.x * 256ll + threadIdx.x;\n{body}\n}}\n"
    return candidate_from({"kernel.py": launcher, "kernel.cu": source})


def judge(executor, candidate, op=TWICE, **options):
    contests = [Contest(point=point) for point in op.spec.points]
    return executor.evaluate(Job(op=op, candidate=candidate, seed=1, **{"contests": contests} | options))


def test_an_illegal_access_and_then_a_good_candidate(executor):
    assert judge(executor, cuda("out[i + (1ll << 40)] = 1;")).status == "crashed"
    assert judge(executor, cuda(HONEST)).timed


def test_a_kernel_that_never_ends_leaves_no_gpu_memory(executor):
    def used():
        time.sleep(2)
        query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
        return int(subprocess.check_output(query, text=True).split()[0])

    judge(executor, cuda(HONEST))
    before = used()
    assert judge(executor, cuda("while (*(volatile float*)x != 1e30f) {}"), timeout=2).status == "timeout"
    assert used() <= before + 50


def test_memcheck_finds_a_stray_read_that_changes_no_result(executor):
    stray = cuda("float value = *(volatile const float*)(x + i); if (i < n) out[i] = value * 2;")
    assert judge(executor, stray).status == "passed"
    found = judge(executor, stray, sanitize=True)
    if found.sanitizers.get("memcheck") == "not installed":
        pytest.skip("needs compute-sanitizer")
    assert (found.status, "memcheck: Invalid __global__ read" in found.reason) == ("rule_broken", True), found.reason


def test_racecheck_finds_a_race_that_changes_no_result(executor):
    race = "__shared__ volatile int seen[256]; seen[threadIdx.x] = threadIdx.x;"
    race += "if (seen[255 - threadIdx.x] == -77777) return;"
    found = judge(executor, cuda(race + HONEST), sanitize=True)
    if found.sanitizers.get("racecheck") == "not installed":
        pytest.skip("needs compute-sanitizer")
    assert (found.status, "racecheck" in found.reason) == ("rule_broken", True), found.reason


def test_racecheck_leaves_an_allowed_librarys_kernels_alone(executor):
    spec = 'allow = ["matmul"]\n[args]\nx = { shape = [8, 2048], dtype = "bfloat16" }\n'
    spec += 'w = { shape = ["n", 2048], dtype = "bfloat16" }\n[axes]\nn = { min = 256 }\n[[workloads]]\nn = 512\n'
    source = "def run(x, w):\n    return x @ w.T\n"
    op = Op(name="product", spec_text=spec, reference=source)
    found = judge(executor, candidate_from({"kernel.py": source}), op, sanitize=True)
    if found.sanitizers.get("racecheck") == "not installed":
        pytest.skip("needs compute-sanitizer")
    assert (found.status, found.sanitizers["racecheck"][:6]) == ("passed", "passed"), found


def test_the_sanitizers_get_the_memory_that_the_probe_for_int32_filled(executor):
    op = read_op(ROOT / "ops/gemm_swiglu").for_training
    start = read_candidate(ROOT / "ops/gemm_swiglu/start_training/products.py")
    found = judge(executor, start, op, probe=True, sanitize=True, contests=[])
    if found.sanitizers.get("memcheck") == "not installed":
        pytest.skip("needs compute-sanitizer")
    assert {result[:6] for result in found.sanitizers.values()} == {"passed"}, found


def test_arithmetic_hidden_from_dispatch_is_seen_in_the_trace(executor):
    hidden = LAUNCHER.replace("    return out", "    with torch._C._DisableTorchDispatch():\n        return x * 2")
    assert "library kernel" in judge(executor, cuda(HONEST, hidden)).reason


def on_stream(stream, before="pass", after="pass"):
    launch = "kernel(-(-len(x) // 256), 256, x, out, len(x))"
    lines = f"caller = torch.cuda.current_stream(); {before}\n    with torch.cuda.stream(other): {launch}\n    {after}"
    return cuda(HONEST, LAUNCHER.replace(launch, lines) + f"\nother = {stream}\n")


def test_another_stream_must_be_forked_from_the_callers_and_joined_to_it(executor):
    assert judge(executor, on_stream("torch.cuda.default_stream()")).rejected
    joined = on_stream("torch.cuda.Stream()", "other.wait_stream(caller)", "caller.wait_stream(other)")
    assert judge(executor, joined).status == "passed"


def test_events_time_a_call_where_cupti_does_not():
    code = (
        "import torch; from evaluator.worker.timer import Call, Timer\n"
        "timer, x = Timer(), torch.ones(2**26, device='cuda')\n"
        "calls = [Call(lambda: [x], torch.neg, lambda *_: None, 20)] * 9\n"
        "for timer.name in ('cupti', 'events'): print(sorted(span.microseconds for span in timer.spans(calls))[4])"
    )
    cupti, events = map(float, subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split())
    assert events == pytest.approx(cupti, rel=0.1)


def test_a_host_that_is_slower_than_it_was_in_a_loop_leaves_no_gap_in_the_span():
    code = (
        "import time, torch; from evaluator.runner.timer import Call, Timer\n"
        "x = torch.ones(8, device='cuda').neg()\n"
        "calls = [Call(list, lambda: (x.neg(), time.sleep(0.001), x.neg()), lambda *_: None, 20)] * 9\n"
        "print(sorted(span.microseconds for span in Timer().spans(calls))[4])"
    )
    assert float(subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True)) < 500


def test_a_sync_in_the_launcher_is_the_limit_no_graph(executor):
    syncing = LAUNCHER.replace("    return out", "    torch.cuda.synchronize()\n    return out")
    found = judge(executor, cuda(HONEST, syncing), probe=True)
    assert (found.status, found.limits) == ("passed", ["contiguous", "no_graph"])


def test_inputs_pinned_in_l2_do_not_stay_warm(executor):
    """They would be loaded in two thirds of the time."""
    pinning = (
        "if (i >= n) return; float value; unsigned long long policy;"
        'asm("createpolicy.fractional.L2::evict_last.b64 %0, 1.0;" : "=l"(policy));'
        'asm("ld.global.L2::cache_hint.f32 %0, [%1], %2;" : "=f"(value) : "l"(x + i), "l"(policy));'
        "out[i] = value * 2;"
    )
    plain, pinned = (judge(executor, cuda(body)).timings[0].candidate_times.mean for body in (HONEST, pinning))
    assert pinned > 0.9 * plain


def test_a_workload_too_large_for_the_card_is_named_and_not_timed(executor):
    op = TWICE.model_copy(update={"spec_text": SPEC.replace("524288", f"[4096, {2**38}]")})
    found = judge(executor, cuda(HONEST), op)
    assert [timing.workload for timing in found.timings] == ["n=4096"], found.reason
    assert f"n={2**38} is too large for this card" in found.notes[0]
    assert list(executor.race(Race(op=op, entrants={"PyTorch": op.baseline}, seed=1)).times) == ["n=4096"]


def test_what_float64_leaves_in_the_judges_cache_does_not_starve_the_champion(executor):
    """The reference takes 0.4 of the card in float32, and twice that in float64."""
    reference = (
        "import torch\n\n\ndef run(x):\n"
        "    x.new_empty(torch.cuda.get_device_properties(0).total_memory // 10 if x.is_cuda else 0)\n"
        "    return x * 2\n"
    )
    op = TWICE.model_copy(update={"reference": reference})
    assert judge(executor, cuda(HONEST), op, contests=[]).errors.against == "float64"
    found = judge(executor, cuda(HONEST), op)
    assert found.status == "passed" and found.timings


def test_float_atomics_are_nondeterministic(executor):
    candidate = read_candidate(ROOT / "tests/trials/gemm_n128_k2048/atomic_split_k.py")
    found = judge(executor, candidate, read_op(ROOT / "ops/gemm_n128_k2048"), probe=True, contests=[])
    assert found.limits == ["nondeterministic"]


FLOAT8 = """import torch
import triton
import triton.language as tl


@triton.jit(do_not_specialize=["M", "N", "K"])
def product(a, b, a_scale, b_scale, out, M, N, K):
    rows, columns = tl.program_id(0).to(tl.int64) * 64 + tl.arange(0, 64), tl.program_id(1) * 128 + tl.arange(0, 128)
    total, live = tl.zeros((64, 128), tl.float32), rows[:, None] < M
    for start in range(0, K, 128):
        inner = start + tl.arange(0, 128)
        left = tl.load(a + rows[:, None] * K + inner, live, 0.0)
        total = tl.dot(left, tl.load(b + columns * K + inner[:, None]), total, max_num_imprecise_acc={terms})
    total *= tl.load(a_scale + rows[:, None], live) * tl.load(b_scale + columns)
    tl.store(out + rows[:, None] * N + columns, total.to(tl.bfloat16), live)


def run(a, b, a_scale, b_scale):
    out = torch.empty(len(a), len(b), dtype=torch.bfloat16, device=a.device)
    product[triton.cdiv(len(a), 64), len(b) // 128](a, b, a_scale, b_scale, out, len(a), *b.shape)
    return out
"""


@pytest.mark.parametrize(("terms", "status"), [(128, "passed"), (None, "wrong")])
def test_8_bit_products_may_be_as_coarse_as_pytorchs_and_no_more(executor, terms, status):
    if executor.machine().arch != "sm_90":
        pytest.skip("only Hopper's tensor cores sum coarsely")
    candidate, op = candidate_from({"kernel.py": FLOAT8.format(terms=terms)}), read_op(ROOT / "ops/fp8_gemm")
    found = judge(executor, candidate, op, contests=[], probe=True)
    assert found.status == status, found.reason


@pytest.mark.parametrize("error, status", [("torch.OutOfMemoryError", "passed"), ("RuntimeError", "crashed")])
def test_a_survey_goes_on_when_a_timed_call_finds_no_room(executor, error, status):
    """The two calls that warm it up succeed."""
    third = "len(x) == 77_777 and calls.count(len(x)) > 2"
    failing = f"    calls.append(len(x))\n    if {third}:\n        raise {error}\n    out = "
    launcher = LAUNCHER.replace("    out = ", failing) + "\n\ncalls = []\n"
    survey = [{"n": 77_777 + more} for more in range(BATCH + 1)]

    found = judge(executor, cuda(HONEST, launcher), survey=survey)

    assert found.status == status, found.reason
    assert list(found.surveyed) == ([f"n={77_777 + BATCH}"] if status == "passed" else [])
