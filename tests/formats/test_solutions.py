"""Solution JSON as a candidate, and the way back."""

import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
from data_sets import PAGED, SAMPLES, TWICE, add, data_set, judge, paged_workload, solution
from scripted_executor import ScriptedExecutor, costing
from workspaces import KERNEL, ROOT, agent, environment, logged, make_workspace

from agent.formats import export
from agent.formats.results import results_of
from agent.formats.sets import sources
from agent.formats.submissions import read_proposal
from agent.loop.campaign import Campaign
from agent.proposers.base import from_sources
from evaluator import InputError, candidate_from, read_op

PASSING = KERNEL.replace("def run(x):\n    out = torch.empty_like(x)\n", "def run(x, out):\n").replace(
    "    return out\n", ""
)


@pytest.fixture
def op(tmp_path, executor):
    return add(data_set(tmp_path, TWICE, {"axes": {"n": 4096}}), executor).op


@pytest.mark.parametrize(
    ("code", "spec"),
    [
        (KERNEL, {}),
        (KERNEL.replace("return out", "return [out]"), {"destination_passing_style": False}),
        (PASSING, {}),
        (
            PASSING + "def go(*args):\n    return run(*args)\n",
            {"destination_passing_style": True, "entry_point": "src/k.py::go"},
        ),
    ],
    ids=["old", "returning", "new", "passing"],
)
def test_triton_solutions_old_and_new(tmp_path, executor, op, code, spec):
    found = judge(solution(tmp_path / "my solution.JSON", {"src/k.py": code, "README.md": "Hi"}, **spec), op, executor)
    assert found.status == "passed", found.reason


def test_a_destination_that_is_not_written_is_wrong(tmp_path, executor, op):
    found = judge(
        solution(tmp_path / "s.json", {"k.py": PASSING.replace("triton.cdiv(len(x), BLOCK)", "1")}), op, executor
    )
    assert found.status == "wrong" and "never written" in found.reason


@pytest.mark.parametrize(
    ("file", "function"), [("twice_tvm.cu", "forward"), pytest.param("twice_torch.cu", "run", marks=pytest.mark.gpu)]
)
def test_cuda_solutions_that_do_not_say_how_they_bind_or_return(tmp_path, executor, op, file, function):
    if not executor.setup().tools["nvcc"]:
        pytest.skip("needs nvcc")
    path = solution(
        tmp_path / "s.json", {"k.cu": (SAMPLES / file).read_text()}, language="cuda", entry_point=f"k.cu::{function}"
    )
    found = judge(path, op, executor)
    assert found.status == ("passed" if found.machine.gpu else "unchecked"), found.reason
    assert any("twice" in kernel.name for kernel in found.compiled)


@pytest.mark.parametrize(
    ("file", "function"), [("twice_tvm.cu", "forward"), pytest.param("twice_torch.cu", "run", marks=pytest.mark.gpu)]
)
def test_each_kind_of_flag_reaches_its_tool(tmp_path, executor, op, file, function):
    if not executor.setup().tools["nvcc"]:
        pytest.skip("needs nvcc")
    kernel = (SAMPLES / file).read_text().replace("2 * x[at]", "(FACTOR) * x[at]").replace("void twice", "void NAME")
    host = '#include <two.h>\nstatic_assert(HOST == TWO);\nextern "C" int by_linker();\n'
    host += 'extern "C" int one() { return 1; }\nint loaded = by_linker();\n'
    files = {"k.cu": kernel, "host.cpp": host, "include/two.h": "#define TWO 2\n"}
    options = {
        "cflags": ["-DHOST=2", "-I", "include", "-std=c++14"],
        "cuda_cflags": ["'-DFACTOR=0.5f + 1.5f' -DNAME=twice", "--std", "c++17"],
        "ld_flags": ["-Wl,--defsym=by_linker=one", "-lcuda"],
    }
    path = solution(
        tmp_path / "s.json", files, language="cuda", entry_point=f"k.cu::{function}", compile_options=options
    )
    found = judge(path, op, executor)
    assert found.status == ("passed" if found.machine.gpu else "unchecked"), found.reason
    assert any("twice" in kernel.name for kernel in found.compiled)


@pytest.mark.parametrize(
    ("options", "call"),
    [
        (None, "load([], [], [])"),
        ({"cflags": ["-O3"]}, "load(['-O3', '--use_fast_math'], ['-lcuda'], ['-O3'])"),
        (
            {"cuda_cflags": ["-Xptxas -v", "--std=c++20"], "ld_flags": []},
            "load(['-Xptxas', '-v', '-std=c++20'], [], [])",
        ),
    ],
)
def test_flags_have_sol_execbenchs_defaults_and_survive_an_export(tmp_path, executor, op, options, call):
    files = {"k.cu": "void run(Tensor x, Tensor y) { cuInit(0); }"}
    path = solution(tmp_path / "s.json", files, language="cuda", compile_options=options)
    candidate = read_proposal(path, "test", op, executor).candidate
    assert call in candidate.files[candidate.main]
    iteration = SimpleNamespace(iter=1, source_hash=candidate.hash, author="test", idea="", gpu="H100")
    path.write_text(json.dumps(export.solution("twice", iteration, candidate)))
    assert read_proposal(path, "test", op, executor).candidate == candidate


@pytest.mark.parametrize(
    ("files", "spec", "said"),
    [
        ({"../k.py": KERNEL}, {}, "is no name for a source file"),
        ({"/tmp/k.py": PASSING}, {}, "is no name for a source file"),
        ({"k.py": KERNEL}, {"entry_point": "other.py::run"}, "other.py is not among the sources"),
        ({"k.py": KERNEL}, {"entry_point": "k.py::run; import os"}, "spec.entry_point"),
        ({"k.py": KERNEL}, {"language": "TileLang"}, "the language tilelang can't be judged"),
        *(
            ({"k.cu": ""}, {"language": "cuda", "compile_options": {key: [flag]}}, f"compile_options.{key}: .*{said}")
            for key, flag, said in [
                ("cflags", "-O2; true", "';', which a shell may act on"),
                ("cuda_cflags", "'-DN=$(true)'", "which a shell may act on"),
                ("ld_flags", "'-lm\nrule link'", "which a shell may act on"),
                ("cuda_cflags", "-DN='1", "No closing quotation"),
            ]
        ),
    ],
)
def test_a_solution_that_cannot_be_used_says_why(tmp_path, executor, op, files, spec, said):
    with pytest.raises(InputError, match=f"s.json: .*{said}"):
        read_proposal(solution(tmp_path / "s.json", files, **spec), "test", op, executor)


@pytest.mark.parametrize(
    ("name", "shape", "dtype"),
    [("gemm_n128_k2048", "[A.shape[0], 128]", "A.dtype"), ("renorm", "input.shape", "input.dtype")],
)
def test_destinations_are_told_from_the_reference(executor, name, shape, dtype):
    (result,) = results_of(read_op(ROOT / "ops" / name), executor)
    assert (result.shape, result.dtype) == (shape, dtype)


def test_an_export_holds_the_kernel_and_its_times_and_can_be_added_and_submitted_again(tmp_path, warm_agent):
    workspace, out = make_workspace(tmp_path / "acme"), tmp_path / "out"
    campaign = Campaign(workspace, workspace.op("twice"), ScriptedExecutor(), lambda text: None)
    won = campaign.run(from_sources(candidate_from({"kernel.py": costing(KERNEL, "5")}), "test"))
    agent(workspace.root, "export", "--out", out)
    (found,), (traces,) = out.glob("solutions/*/*/*.json"), out.glob("traces/*/*/*.jsonl")
    measured = [json.loads(line) for line in traces.read_text().splitlines()]
    assert [each["workload"]["axes"]["n"] for each in measured] == [64, 4096, 1048576]
    assert measured[0]["evaluation"]["performance"] == {
        "latency_ms": 0.005,
        "reference_latency_ms": 0.01,
        "speedup_factor": 2,
    }
    warm_agent(workspace.root, "add", out, "--name", "again")
    assert workspace.op("again").spec.points == workspace.op("twice").spec.points
    warm_agent(workspace.root, "submit", "--op", "again", found)
    assert [(each["status"], each["source_hash"]) for each in logged(workspace.root, "--op", "again")] == [
        ("passed", won.source_hash)
    ]


def test_recorded_inputs_and_every_rank_survive_an_export(tmp_path, executor):
    paged = add(data_set(tmp_path, PAGED, paged_workload(tmp_path, [0, 1, 3], [4, 0, 8])), executor).op
    for each in (paged, read_op(ROOT / "ops/renorm_")):
        for name, data in export.data_set(each, [], executor).items():
            (tmp_path / "out" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "out" / name).write_bytes(data)
    found = {source.name: source for source in sources(tmp_path / "out")}
    assert list(found) == ["paged", "renorm__float16_2d", "renorm__float16_3d"]
    again = found["paged"].add("paged", executor)
    assert again.test.cases and again.op.spec.points == paged.spec.points
    assert set(again.op.spec.recorded[again.op.spec.label(paged.spec.points[0])]) == {"kv_indptr", "kv_indices"}


@pytest.mark.gpu
def test_a_promoted_extension_runs_and_without_nvcc_gives_way_to_pytorch(tmp_path, executor):
    workspace, source = make_workspace(tmp_path / "acme"), (SAMPLES / "twice_tvm.cu").read_text()
    path = solution(tmp_path / "s.json", {"k.cu": source}, language="cuda", entry_point="k.cu::forward")
    read = read_proposal(path, "test", workspace.op("twice"), executor).candidate
    candidate = candidate_from(read.files | {read.main: costing(read.files[read.main], "5")}, read.entry)
    scripted = ScriptedExecutor(arch=executor.machine().arch)
    Campaign(workspace, workspace.op("twice"), scripted, lambda text: None).run(from_sources(candidate, "test"))
    code = "import sys, torch; from kernels import twice; x = torch.randn(99).cuda()\n"
    code += "print(torch.equal(twice.twice(x), 2 * x), 'tvm_ffi' in sys.modules)"
    for home, built in [({"CUDA_HOME": str(tmp_path)}, False), ({}, True)]:
        env = environment(XDG_CACHE_HOME=str(tmp_path), **home)
        done = subprocess.run([sys.executable, "-c", code], cwd=workspace.root, env=env, capture_output=True, text=True)
        assert done.stdout == f"True {built}\n" and ("falls back to PyTorch" in done.stderr) != built, done.stderr
