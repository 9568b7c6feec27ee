"""Gluon: it builds without a GPU, its faults name their line, and prompts offer it where it can pay."""

from types import SimpleNamespace

import pytest
from judging import SAMPLES, relu_job, replaced

from agent.prompt.direction import languages, next_language
from agent.templating import render_template
from evaluator import Contest, Job, candidate_from, read_op

PROMPTS = SAMPLES.parents[2] / "prompts"
EXAMPLE = (PROMPTS / "examples/gluon_matmul.py").read_text()
PRODUCT = "def run(a, b):\n    return a @ b.T\n"
SPEC = """[axes]
M = { min = 1 }
N = { min = 128, max = 1024, multiple_of = 128 }
K = { min = 128, max = 2048, multiple_of = 128 }

[args]
a = { shape = ["M", "K"], dtype = "bfloat16" }
b = { shape = ["N", "K"], dtype = "bfloat16" }

[[workloads]]
M = 300
N = 256
K = 1024
"""
SPECIALIZED = """import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def part(X, Y, n, start):
    at = start + gl.arange(0, 512, gl.BlockedLayout([4], [32], [gl.num_warps()], [0]))
    x = gl.load(X + at, mask=at < n)
    gl.store(Y + at, gl.maximum(x, 0.0), mask=at < n)


@gluon.jit
def relu(X, Y, n):
    start = gl.program_id(0).to(gl.int64) * 1024
    gl.warp_specialize([(part, (X, Y, n, start)), (part, (X, Y, n, start + 512))], [4], [64])


def run(x):
    x = x.contiguous()
    y = torch.empty_like(x)
    relu[(-(-x.numel() // 1024),)](x, y, x.numel())
    return y
"""
QUICK = {
    "import torch\n": "import launch\nimport torch\n",
    "@gluon.jit\ndef relu": "@launch.Quick\n@gluon.jit\ndef relu",
}
MIXED = {
    "import torch\n": "import torch\nimport triton\nimport triton.language as tl\n",
    "def run(x):": """@triton.jit
def copy(X, Y, n):
    at = tl.program_id(0).to(tl.int64) * 1024 + tl.arange(0, 1024)
    tl.store(Y + at, tl.load(X + at, mask=at < n), mask=at < n)


def run(x):""",
    "    return y": "    z = torch.empty_like(y)\n    copy[(-(-y.numel() // 1024),)](y, z, y.numel())\n    return z",
}


@pytest.fixture
def hopper(executor):
    if executor.machine().arch != "sm_90":
        pytest.skip("the kernel is for sm_90")
    return executor


def example_job(edits=None, **settings):
    op = read_op(SAMPLES / "matmul").model_copy(update={"spec_text": SPEC, "reference": PRODUCT})
    return Job(op=op, candidate=candidate_from({"kernel.py": replaced(EXAMPLE, edits or {})}), seed=1, **settings)


def test_the_example_compiles_to_wgmma_and_tma(hopper):
    found = hopper.evaluate(example_job(diagnose=True))
    assert found.status == ("passed" if found.machine.gpu else "unchecked"), found.reason
    ((launch,),) = found.launches.values()
    assert {"HGMMA", "UTMALDG"} <= set(launch.special)
    assert (launch.blocks, launch.threads, launch.spill_bytes) == (6, 256, 0)
    assert launch.registers > 64 and launch.shared_bytes >= 3 * 2 * 128 * 64 * 2


@pytest.mark.gpu
def test_the_example_passes_and_is_timed(hopper):
    task = example_job(probe=True)
    found = hopper.evaluate(task.model_copy(update={"contests": [Contest(point=task.op.spec.points[0])]}))
    assert found.status == "passed", found.reason
    assert len(found.timings) == 1


@pytest.mark.parametrize(
    ("edits", "threads"),
    [({}, {"relu": 256}), (QUICK, {"relu": 256}), (MIXED, {"relu": 256, "copy": 128})],
    ids=["plain", "quick", "beside Triton"],
)
def test_specialized_warps_build(hopper, edits, threads):
    found = hopper.evaluate(relu_job(replaced(SPECIALIZED, edits), diagnose=True))
    assert found.status == ("passed" if found.machine.gpu else "unchecked"), found.reason
    assert {launch.name: launch.threads for launch in found.launches["N=4096"]} == threads


@pytest.mark.parametrize(
    ("edits", "line", "said"),
    [
        ({"step // STAGES": "stop // STAGES"}, "mbarrier.wait(", "stop is not defined"),
        ({"[2, 16], [gl.num_warps(), 1]": "[2, 16], [4, 1]"}, "rows = ", "the context requires 8 warps"),
        ({"gl.int64, [STAGES": "gl.int32, [STAGES"}, "mbarrier.init(", "barrier allocation must be"),
        ({"[16, BN, 16]": "[16, BN, 8]"}, "@gluon.jit\ndef matmul", "WGMMA type or shape is not supported"),
    ],
    ids=["name", "layout", "barrier", "instruction"],
)
def test_a_fault_names_its_line_and_its_cause(hopper, edits, line, said):
    found = hopper.evaluate(example_job(edits))
    number = EXAMPLE.partition(line)[0].count("\n") + 1
    assert found.status == "compile_error", found.reason
    assert found.reason.startswith(f"kernel.py:{number}: ") and said in found.reason, found.reason


@pytest.mark.no_gpu
def test_a_kernel_that_takes_the_compiler_down_has_not_compiled(hopper):
    found = hopper.evaluate(example_job({"Layout([3, 0]": "Layout([2, 0]"}))
    assert found.status == "compile_error" and "the compiler crashed" in found.reason


@pytest.mark.parametrize(
    ("reference", "arch", "asked", "offered"),
    [
        (PRODUCT, "sm_90", None, ["triton", "gluon", "cuda"]),
        ("F.scaled_dot_product_attention(q, k, v)", "sm_90", None, ["triton", "gluon", "cuda"]),
        (PRODUCT, "sm_100", None, ["triton", "cuda"]),
        ("x.sum()", "sm_90", None, ["triton", "cuda"]),
        ("x.sum()", "sm_80", "gluon", ["gluon"]),
    ],
)
def test_it_is_offered_for_products_on_hopper_or_when_asked_for(reference, arch, asked, offered):
    op, machine = SimpleNamespace(reference=reference), SimpleNamespace(arch=arch)
    assert languages(SimpleNamespace(op=op, machine=machine, language=asked)) == offered


def test_a_long_plateau_tries_each_of_the_other_languages():
    offered = ["triton", "gluon", "cuda"]
    assert [next_language("triton", offered, changes) for changes in range(3)] == ["gluon", "cuda", "gluon"]
    assert [next_language(name) for name in ("triton", "gluon", "extension")] == ["cuda", "triton", "triton"]


@pytest.mark.parametrize("brief", [False, True])
def test_only_a_full_prompt_has_the_example(brief):
    machine = SimpleNamespace(arch="sm_90")
    text = render_template("gluon.md", [PROMPTS], machine=machine, kinds=("matmul",), triton="3.6", brief=brief)
    assert (f"```python\n{EXAMPLE}```" in text) != brief
    assert "gl.thread_barrier()" in text
