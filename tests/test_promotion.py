"""From a decision to routes, commits and an importable kernel, with scripted times."""

import shutil
import subprocess
import sys
import zipfile

import pytest
from scripted_executor import ScriptedExecutor, costing
from workspaces import KERNEL, ROOT, agent, campaign, git, logged, make_workspace, submit

from agent.history.store import History
from agent.library import verify
from agent.library.routes import all_routes, current_routes
from agent.loop.campaign import Campaign
from agent.loop.gather import gather
from agent.prompt.rendering import render, template_folders
from agent.proposers.base import Proposal, from_sources
from agent.proposers.tuner import Tuner
from evaluator import InputError, candidate_from


@pytest.fixture
def workspace(tmp_path):
    return make_workspace(tmp_path / "acme")


def route(workspace, n, arch="sm_90"):
    op = workspace.op("twice")
    return current_routes(workspace, op, arch).champion(op.spec, {"n": n})


def test_a_win_is_promoted_in_its_own_commit(workspace):
    win = submit(workspace, 5)
    assert (win.verdict, win.over, win.over_baseline) == ("WIN", ["PyTorch"], ("torch.compile", 1.6))
    changed = git(workspace.root, "show", "--name-only", "--format=").split()
    assert {f"kernels/twice/{win.folder}/kernel.py", "kernels/twice/__init__.py", "history/twice/LOG.md"} <= set(
        changed
    )
    assert git(workspace.root, "status", "--porcelain") == ""
    assert "1.60x torch.compile, 2.00x over PyTorch" in (workspace.root / "history/twice/LOG.md").read_text()


def test_a_tie_and_a_loss_leave_the_champion(workspace):
    verdicts = [submit(workspace, cost).verdict for cost in (5, 5.01, 6)]
    assert verdicts == ["WIN", "FLAT", "LOST"]
    assert route(workspace, 4096) == "iter-1"


def test_a_candidate_takes_only_the_routes_that_it_wins(workspace):
    win = submit(workspace, "5 if n < 100000 else 20")
    assert win.taken == ["n=64", "n=4096"]
    assert "Nothing beats PyTorch at n=1048576" in win.reason
    assert [route(workspace, n) for n in (1, 500, 65536, 2**20, 2**30)] == ["iter-1"] * 3 + ["PyTorch"] * 2


def test_a_boundary_moves_when_the_size_between_is_slower(workspace):
    submit(workspace, "5 if n < 5000 else 20")
    assert [route(workspace, n) for n in (4096, 30000, 65536)] == ["iter-1", "PyTorch", "PyTorch"]


def test_a_kernel_with_no_route_left_is_removed(workspace):
    first, second = submit(workspace, 5), submit(workspace, 4)
    assert not (workspace.kernels("twice") / first.folder).exists()
    assert (workspace.kernels("twice") / second.folder).exists()
    assert git(workspace.root, "status", "--porcelain") == ""


def test_architectures_are_kept_apart(workspace):
    submit(workspace, 5)
    before = all_routes(workspace, "twice")["sm_90"]
    assert submit(workspace, 7, arch="sm_100").over == ["PyTorch"]
    assert all_routes(workspace, "twice")["sm_90"] == before
    assert route(workspace, 64, "sm_100") == "iter-2"


def test_a_failure_before_promotion_promotes_nothing(workspace):
    failed = submit(workspace, 5, on_job=lambda job: job.sanitize and {"status": "rule_broken", "reason": "a race"})
    assert (failed.verdict, failed.status) == ("FAILED", "rule_broken")
    assert f"agent eval --op twice candidates/twice/{failed.folder} --seed {failed.clearance.seed}" in failed.reason
    assert not workspace.kernels("twice").exists()


def test_a_win_is_judged_again_if_the_champion_changed_meanwhile(workspace):
    overtaken = []

    def overtake(job):
        if job.sanitize and not overtaken:
            overtaken.append(submit(workspace, 3))

    late = submit(workspace, 5, on_job=overtake)
    assert (late.iter, late.verdict, late.over) == (2, "LOST", ["iter-1"])


def test_the_tuner_sweeps_freezes_and_stops(workspace):
    (workspace.root / "ops/twice/start/plain.py").write_text(
        costing(KERNEL, "9 if BLOCK == 256 else 4 if (BLOCK == 512) == (n < 9000) else 6")
    )
    done = list(campaign(workspace).iterate(Tuner(), 9))
    assert [(each.author, each.verdict, len(each.sweep)) for each in done] == [
        ("start", "WIN", 0),
        ("tuner", "WIN", 3),
        ("tuner", "WIN", 1),
    ]
    assert "BLOCK = 512\n" in (workspace.kernels("twice") / done[1].folder / "kernel.py").read_text()
    assert [route(workspace, n) for n in (64, 2**20)] == ["iter-2", "iter-3"]


@pytest.mark.no_gpu
def test_what_was_logged_without_a_gpu_is_timed_next(workspace, executor):
    candidate = candidate_from({"kernel.py": costing(KERNEL, 5)})
    laptop = Campaign(workspace, workspace.op("twice"), executor, say=lambda text: None)
    assert laptop.run(Proposal(author="test", candidate=candidate, idea="From the laptop.")).verdict == "UNTIMED"
    timed = next(campaign(workspace).iterate(Tuner(), 0))
    assert (timed.verdict, timed.parent, timed.idea) == ("WIN", 1, "From the laptop.")
    assert not list(campaign(workspace).iterate(Tuner(), 0))


def test_a_champion_must_win_again_under_a_changed_spec(workspace):
    submit(workspace, 5)
    spec = workspace.root / "ops/twice/spec.toml"
    spec.write_text(spec.read_text().replace("4096", "8192"))
    assert route(workspace, 64) == "PyTorch"
    again = next(campaign(workspace).iterate(Tuner(), 0))
    assert (again.verdict, again.parent, route(workspace, 64)) == ("WIN", 1, "iter-2")


@pytest.mark.parametrize("meanwhile", [False, True])
def test_two_promoted_kernels_never_register_one_name(workspace, meanwhile):
    def registering(name):
        return {"ops.py": f"import torch\n@torch.library.custom_op(\n    '{name}', mutates_args=())\ndef f(x): ...\n"}

    def other_wins(job=None):
        if not workspace.kernels("other").exists():
            assert submit(workspace, 5, registering("mine::kernel"), op="other").verdict == "WIN"

    shutil.copytree(workspace.root / "ops/twice", workspace.root / "ops/other")
    if not meanwhile:
        other_wins()
    refused = submit(workspace, 4, registering("mine::kernel"), on_job=other_wins)
    assert (refused.verdict, refused.status, route(workspace, 64)) == ("FAILED", "rule_broken", "PyTorch")
    assert "mine::kernel" in refused.reason and "kernels/other/0001-" in refused.reason
    assert submit(workspace, 4, registering("mine::twice")).verdict == "WIN"
    assert submit(workspace, 4, registering("mine::twice"), arch="sm_80").verdict == "WIN"  # the very same source


def test_revert_walks_back_through_the_champions(workspace):
    for cost in (5, 4, 3):
        submit(workspace, cost)
    back = []
    for _ in range(3):
        agent(workspace.root, "revert", "--op", "twice", "--arch", "sm_90", "--reason", "slower in the model")
        back.append(route(workspace, 64))
    assert back == ["iter-2", "iter-1", "PyTorch"]
    assert (
        logged(workspace.root)[-1] | {"verdict": "REVERTED", "idea": "slower in the model"}
        == logged(workspace.root)[-1]
    )
    assert "nothing to revert" in agent(workspace.root, "revert", "--op", "twice", "--reason", "x", expect=2).stderr
    agent(workspace.root, "revert", "--op", "twice", "--arch", "sm_90", "--to", "3", "--reason", "it was not")
    assert route(workspace, 64) == "iter-3"
    assert not verify.verify_files(workspace, workspace.op("twice")).failed


@pytest.mark.parametrize("name", ["__init__.py", "routes.json", "../_runtime/launch.py", "0001-*/kernel.py"])
def test_a_hand_edit_is_noticed_kept_and_restored(workspace, name):
    submit(workspace, 5)
    (path,) = workspace.kernels("twice").glob(name)
    path.write_text(path.read_text().replace("4096", "4097") + "\n")
    op = workspace.op("twice")
    assert path.name in verify.verify_files(workspace, op).reason
    with pytest.raises(InputError, match="would overwrite"):
        submit(workspace, 4)
    verify.restore(workspace, op)
    assert not verify.verify_files(workspace, op).failed


def test_verify_judges_the_promoted_kernel_again(workspace, warm_agent):
    submit(workspace, 5, limits=["contiguous"])
    agent(workspace.root, "verify")
    (workspace.root / "ops/twice/reference.py").write_text("def run(x):\n    return x * 3\n")
    assert "wrong      twice iter-1" in warm_agent(workspace.root, "verify", expect=1).stdout


def test_verify_notices_a_limit_that_is_not_guarded(workspace):
    submit(workspace, 5)
    findings = verify.verify(workspace, workspace.op("twice"), ScriptedExecutor(limits=["aligned"]))
    assert [each.status for each in findings] == ["passed", "unguarded"]


def test_the_prompt_has_the_champion_its_times_and_the_last_failure(workspace):
    submit(workspace, 5)
    submit(workspace, 1, on_job=lambda job: {"status": "wrong", "reason": "output[3] is 0, expected 2"})
    submit(workspace, 7)
    context = gather(workspace, workspace.op("twice"), History(workspace, "twice"), ScriptedExecutor().machine())
    prompt = render(context, template_folders(workspace))
    for part in [
        "| n=4096 | iter-1 | 5.00 | 20% | 2.30 | PyTorch 10.00, torch.compile 8.00 |",
        "# takes 5",
        "iter-3 LOST",
    ]:
        assert part in prompt
    assert "```\noutput[3] is 0, expected 2\n" in prompt
    assert "Scripted, sm_90" in prompt


def test_a_wheel_built_after_a_promotion_holds_the_op(workspace, tmp_path):
    win = submit(workspace, 5, files={"kernel.cu": "__global__ void unused() {}\n"})
    build = [
        sys.executable,
        "-m",
        "pip",
        "wheel",
        "-q",
        "--no-deps",
        "--no-build-isolation",
        "-w",
        tmp_path,
        workspace.root,
    ]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("acme_kernels-*.whl"))) as wheel:
        assert f"acme_kernels/twice/{win.folder}/kernel.cu" in wheel.namelist()
        wheel.extractall(tmp_path / "site")
    use = (
        "import sys, torch; from acme_kernels.twice import twice; assert twice(torch.ones(3)).tolist() == [2, 2, 2];"
        "assert not {'agent', 'evaluator', 'cuda.bindings.nvrtc'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", use], cwd=tmp_path / "site", check=True)


def test_generated_files_pass_the_linter(workspace):
    for op in workspace.op_names():
        submit(workspace, 5, op=op)
    lint = [sys.executable, "-m", "ruff", "check", "--config", ROOT / "pyproject.toml"]
    done = subprocess.run([*lint, *workspace.root.glob("kernels/*/__init__.py")], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_a_changed_spec_keeps_its_history_and_marks_the_earlier_figures(tmp_path):
    workspace = make_workspace(tmp_path / "acme")
    spec = workspace.root / "ops/twice/spec.toml"
    for _ in range(2):
        campaign = Campaign(workspace, workspace.op("twice"), ScriptedExecutor(), lambda text: None)
        campaign.run(from_sources(candidate_from({"kernel.py": costing(KERNEL, "5")}), "test"))
        spec.write_text(spec.read_text().replace("4096", "8192"))
    assert [each["outdated"] for each in logged(workspace.root)] == [True, False]
    assert "no longer compare" in agent(workspace.root, "show", "--op", "twice", "1").stdout
    assert (workspace.root / "history/twice/LOG.md").read_text().count("The spec changed here") == 1
