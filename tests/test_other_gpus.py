"""The stock library on the cards that it has no champions for."""

import pytest
from scripted_executor import costing
from workspaces import KERNEL, campaign, git, make_workspace, submit, write

from agent.library.routes import all_routes
from agent.loop.limits import Limits
from agent.loop.search import Search
from agent.prompt.rendering import render, template_folders
from agent.proposers.tuner import Tuner
from evaluator import Job, LocalExecutor, candidate_from

ARCHS = ["sm_80", "sm_89", "sm_100", "sm_120"]
GREEDY = {
    "kernel.cu": "__global__ void twice(float* x) { extern __shared__ float held[]; x[0] = held[0]; }",
    "kernel.py": """import launch

twice = launch.Cuda(__file__, "kernel.cu")["twice"]


def run(x):
    twice(1, 32, x, shared=200_000)
    return x
""",
}


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    return make_workspace(tmp_path_factory.mktemp("cards") / "acme")


def compiled(executor, op, candidate):
    return executor.evaluate(Job(op=op, candidate=candidate, seed=0, check=False, compile_only=True, diagnose=True))


@pytest.mark.no_gpu
@pytest.mark.parametrize("arch", ARCHS)
def test_every_stock_op_has_a_start_that_fits_the_card(workspace, arch):
    def fits(found):
        return found.status == "unchecked" and found.compiled and not any(each.spill_bytes for each in found.compiled)

    lacking = []
    with LocalExecutor(arch) as executor:
        for op in (each for each in map(workspace.op, workspace.op_names()) if each.is_sought):
            if not any(fits(compiled(executor, op, each)) for each in reversed(workspace.starts(op.name))):
                lacking.append(op.name)
        greedy = compiled(executor, workspace.op("twice"), candidate_from(GREEDY))
    assert not lacking
    assert ("needs 200000 bytes of shared memory" in greedy.reason) == (arch != "sm_100")


@pytest.mark.parametrize("arch", ARCHS)
def test_a_prompt_has_notes_on_the_card(workspace, arch):
    prompt = render(campaign(workspace, "gemm_swiglu", arch=arch).context(), template_folders(workspace))
    assert "KB of shared memory" in prompt.partition("## The GPU")[2] and "An H100 has" not in prompt


def test_a_new_architecture_starts_from_the_champions_that_compile_for_it(tmp_path):
    workspace = make_workspace(tmp_path / "acme")
    git(workspace.root, "rm", "-rq", "ops/twice/start")
    portable = submit(workspace, "5 if BLOCK == 256 else 4")
    submit(workspace, "2 if n == 64 else 20", {"hopper.py": ""})
    before = all_routes(workspace, "twice")["sm_90"]

    def compiler(job):
        return {"status": "compile_error", "reason": "no wgmma"} if "hopper.py" in job.candidate.files else None

    def run():
        return list(Search([campaign(workspace, arch="sm_80", on_job=compiler)], Tuner(), Limits(iters=0)))

    (won,) = run()
    assert (won.verdict, won.arch, won.parent) == ("WIN", "sm_80", portable.iter) and "on sm_90" in won.idea
    assert won.speedup.ratio == pytest.approx(10 / 4, rel=0.02)
    assert len(before.kernels) == 2 and all_routes(workspace, "twice")["sm_90"] == before and not run()


def test_a_run_that_is_stopped_after_a_win_goes_on_with_the_other_starts(tmp_path):
    workspace = make_workspace(tmp_path / "acme")
    git(workspace.root, "rm", "-rq", "ops/twice/start")
    large = submit(workspace, "5 if BLOCK == 256 else 4")
    small = submit(workspace, "2 if n == 64 else 20")

    def run():
        return iter(Search([campaign(workspace, arch="sm_80")], Tuner(), Limits(iters=0)))

    first = next(run())
    assert (first.verdict, first.parent) == ("WIN", large.iter) and first.source_hash != large.source_hash
    assert [(each.verdict, each.parent) for each in run()] == [("WIN", small.iter)]
    assert not list(run())


def test_starts_wait_no_longer_once_another_kernel_has_won(tmp_path):
    workspace = make_workspace(tmp_path / "acme")
    assert campaign(workspace).waiting(None)
    submit(workspace, "2")
    assert not campaign(workspace).waiting(None)


def test_a_long_run_says_which_op_and_candidate_it_is_at(tmp_path):
    workspace, shown = make_workspace(tmp_path / "acme"), []
    write(workspace.root / "ops/twice/start/other.py", costing(KERNEL, 3))

    def look(job):
        shown.extend(each.name for each in search.in_flight())

    search = Search([campaign(workspace, op, on_job=look) for op in ("twice", "llama_gate")], Tuner(), Limits(iters=0))
    list(search)
    assert list(dict.fromkeys(shown)) == [
        "twice, op 1 of 2, candidate 1 of 2",
        "twice, op 1 of 2, candidate 2 of 2",
        "llama_gate, op 2 of 2, candidate 1 of 1",
    ]
    assert not search.in_flight()


def test_starts_of_which_none_compiles_get_their_verdicts(tmp_path):
    workspace = make_workspace(tmp_path / "acme")
    write(workspace.root / "ops/twice/start/other.py", costing(KERNEL, 3))
    broken = campaign(workspace, on_job=lambda job: {"status": "compile_error", "reason": "no wgmma"})
    assert [each.verdict for each in Search([broken], Tuner(), Limits(iters=0))] == ["FAILED", "FAILED"]
