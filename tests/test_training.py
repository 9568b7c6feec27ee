"""An op with `gradients`: its second history, its promotion, and the calls of its users."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from scripted_executor import ScriptedExecutor, costing
from workspaces import ROOT, campaign, commit_all, environment, git, logged, make_workspace, write

from agent.authoring.scaffold import init
from agent.judging.decide import contended, decide
from agent.prompt.rendering import render, template_folders
from agent.proposers.base import Proposal
from agent.workspace import find_workspace
from evaluator import Contest, InputError, Job, candidate_from
from evaluator.spec.records import Times, Training

CASES = Path(__file__).with_name("gradient_cases")


@pytest.fixture
def workspace(tmp_path):
    init(root := tmp_path / "acme", with_stock=False)
    shutil.copytree(CASES, root / "ops", ignore=shutil.ignore_patterns("plain.py"), dirs_exist_ok=True)
    commit_all(root)
    return find_workspace(root)


def kernel(op):
    return candidate_from({"kernel.py": costing((CASES / op / "plain.py").read_text(), 5)})


def promote(workspace, op, **script):
    iteration = campaign(workspace, f"{op}_training", **script).run(Proposal(author="test", candidate=kernel(op)))
    assert iteration.verdict == "WIN"


def run_in(workspace, *args, **env):
    env = environment(PYTHONPATH=os.pathsep.join([str(workspace.root), os.environ.get("PYTHONPATH", "")]), **env)
    done = subprocess.run([sys.executable, *args], cwd=workspace.root, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-3000:]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_promoted_ops_train(workspace, device):
    for op in ("gate", "add_norm", "mean_loss"):
        promote(workspace, op)
    for name in ("training_calls.py", "training_launches.py"):
        shutil.copy(Path(__file__).with_name(name), workspace.root)
    run_in(workspace, "-m", "pytest", "-q", "--tb=short", "--show-capture=no", "training_calls.py", DEVICE=device)
    run_in(
        workspace,
        "-m",
        "ruff",
        "check",
        "--config",
        ROOT / "pyproject.toml",
        *workspace.root.glob("kernels/*/__init__.py"),
    )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_backend_trains_whole_models(tmp_path, device):
    workspace = make_workspace(tmp_path / "acme")
    for op in (name for name in workspace.op_names() if name.endswith("_training")):
        start = ([each for each in workspace.starts(op) if each.language == "triton"] or [kernel("gate")])[-1]
        costed = candidate_from(start.files | {start.main: costing(start.files[start.main], 5)})
        assert campaign(workspace, op).run(Proposal(author="test", candidate=costed)).verdict == "WIN"
    for name in ("training_models.py", "training_launches.py", "tiny_models.py"):
        shutil.copy(Path(__file__).with_name(name), workspace.root)
    run_in(workspace, "-m", "pytest", "-q", "--tb=short", "--show-capture=no", "training_models.py", DEVICE=device)


def test_add_infers_gradients_from_the_examples(workspace, warm_agent):
    write(workspace.root / "mine.py", "def scaled(x, gain, shift):\n    return x * gain + shift\n")
    example = (
        "torch.randn(4, 8, requires_grad=True).half(), torch.nn.Parameter(torch.ones(8).half()), torch.ones(8).half()"
    )
    warm_agent(workspace.root, "add", "mine.py::scaled", "--example", example)
    assert workspace.op("scaled_training").spec.gradients == ["x", "gain"]


def test_a_candidate_with_a_backward_is_logged_for_both(workspace, warm_agent):
    warm_agent(workspace.root, "submit", "--op", "gate", CASES / "gate/plain.py")
    assert {(each["op"], each["status"]) for each in logged(workspace.root)} == {
        ("gate", "passed"),
        ("gate_training", "passed"),
    }
    assert "gate_training" in warm_agent(workspace.root, "ops").stdout


def test_the_search_for_training_starts_from_those_for_inference_that_had_a_backward(workspace):
    for has_backward, op in [(False, "add_norm"), (True, "gate")]:
        told = {"status": "passed", "has_backward": has_backward}
        campaign(workspace, op, on_job=lambda job, told=told: told).run(Proposal(author="test", candidate=kernel(op)))
        assert [each.candidate for each in campaign(workspace, f"{op}_training").waiting(None)] == [
            kernel(op)
        ] * has_backward


def test_gradients_leave_the_champions_of_inference_and_come_with_an_export(workspace, warm_agent, tmp_path):
    spec = workspace.root / "ops/gate/spec.toml"
    whole = spec.read_text()
    write(spec, whole.replace('gradients = ["a", "b"]', ""))
    won = campaign(workspace, "gate").run(Proposal(author="test", candidate=kernel("gate")))
    write(spec, f"{whole}\n[[training.workloads]]\ncount = 4096\n")
    commit_all(workspace.root)
    promote(workspace, "gate")
    assert campaign(workspace, "gate").jobs().routes == won.routes
    assert [each.point for each in campaign(workspace, "gate_training").jobs().routes.routes] == [{"count": 4096}]
    warm_agent(workspace.root, "export", "--format", "kernels", "--out", tmp_path / "out")
    assert (tmp_path / "out/build/torch-cuda/ops/gate_training/routes.json").exists()
    assert (
        "--format kernels"
        in warm_agent(workspace.root, "export", "--op", "gate_training", "--out", tmp_path / "no", expect=2).stderr
    )


def test_kernels_that_train_an_earlier_reference_are_not_called(workspace):
    promote(workspace, "gate")
    write(workspace.root / "ops/gate/reference.py", "def run(a, b):\n    return a - b\n")
    commit_all(workspace.root)
    assert campaign(workspace, "gate").run(Proposal(author="test", candidate=kernel("gate"))).verdict == "WIN"
    call = "import torch; from kernels.gate import gate; a = torch.ones(3, requires_grad=True)\n"
    run_in(workspace, "-c", call + "assert not gate(a, a).any()")


def test_settling_writes_both_entry_points_again(workspace, warm_agent):
    promote(workspace, "gate")
    written = git(workspace.root, "rev-parse", "HEAD:kernels")
    git(workspace.root, "rm", "-rq", "kernels/gate", "kernels/gate_training")
    commit_all(workspace.root)
    warm_agent(workspace.root, "settle")
    assert git(workspace.root, "rev-parse", "HEAD:kernels") == written
    warm_agent(workspace.root, "report", "--out", workspace.root / "report.html")


class WithMemory(ScriptedExecutor):
    """The candidate takes 5 us and 2 MB, where PyTorch takes 10 us and 1 MB."""

    def times(self, microseconds):
        training = Training(forward=1, peak_bytes=10**7 // microseconds, saved_bytes=0)
        return super().times(microseconds).model_copy(update={"training": training})


def test_a_win_can_be_held_to_the_champions_memory(workspace):
    op = workspace.op("gate_training")
    first = WithMemory().evaluate(
        Job(op=op, candidate=kernel("gate"), seed=0, contests=[Contest(point=op.spec.points[0])])
    )
    assert contended(first) and not contended(first, no_more_memory=True)
    assert "takes more memory" in decide(first, no_more_memory=True).reason


def test_a_backward_is_never_shown_with_a_negative_time():
    apart = Training(forward=101, peak_bytes=0, saved_bytes=0)
    times = Times(median=100, mean=100, p90=100, host=1, first_call=1, training=apart)
    assert "backward too short to tell" in times.apart


def test_the_prompt_the_log_and_the_report_show_forward_and_backward_apart(workspace, warm_agent):
    training = campaign(workspace, "gate_training")
    training.executor = WithMemory()
    training.run(Proposal(author="test", candidate=kernel("gate")))
    warm_agent(workspace.root, "report", "--out", page := workspace.root / "report.html")
    prompt = render(training.context(), template_folders(workspace))
    for text in (prompt, (workspace.root / "history/gate_training/LOG.md").read_text(), page.read_text()):
        assert "forward 1.00 us, backward 4.00 us, peak 2 MB" in " ".join(text.split())
    assert "must be differentiable in a, b" in prompt


def test_an_op_that_has_the_second_name_is_in_the_way(workspace):
    shutil.copytree(workspace.root / "ops/mean_loss", workspace.root / "ops/gate_training")
    with pytest.raises(InputError, match="Rename it"):
        workspace.op("gate")
