"""A library's one runtime: its version, what it needs, and a self-contained copy of an op."""

import json
import subprocess
import sys
import tomllib

import pytest
from workspaces import ROOT, agent, make_workspace, submit

from agent.library import manifest, verify
from agent.library.settling import render_again
from evaluator import REQUIRES, RUNTIME, RUNTIME_VERSION, InputError
from evaluator.runtime import require


@pytest.fixture
def workspace(tmp_path):
    submit(made := make_workspace(tmp_path / "acme"), 5)
    return made


def test_this_repositorys_library_has_one_runtime_and_it_is_the_present_one():
    assert list(ROOT.glob("kernels/**/dispatch.py")) == [ROOT / "kernels/_runtime/dispatch.py"]
    ours, promoted = (
        {path.name: path.read_text() for path in each.glob("*.py")} for each in (RUNTIME, ROOT / "kernels/_runtime")
    )
    assert ours == promoted, "run `agent settle`"


def test_both_wheels_state_the_versions_that_the_runtime_works_with(workspace):
    for root in (ROOT, workspace.root):
        assert set(REQUIRES) <= set(tomllib.loads((root / "pyproject.toml").read_text())["project"]["dependencies"])


def test_an_op_refuses_a_runtime_that_is_older_than_it():
    require(RUNTIME_VERSION - 1)
    with pytest.raises(ImportError, match="verify --restore"):
        require(RUNTIME_VERSION + 1)


def test_a_later_runtime_is_never_overwritten(workspace):
    path = workspace.root / manifest.RUNTIME_MANIFEST
    path.write_text(later := manifest.sealed({"runtime": RUNTIME_VERSION + 1}, {}))
    for command in (
        render_again,
        lambda _: submit(workspace, 4),
        lambda _: verify.restore(workspace, workspace.op("twice")),
    ):
        with pytest.raises(InputError, match="upgrade"):
            command(workspace)
    assert path.read_text() == later


def test_a_vendored_op_needs_nothing_around_it(workspace, tmp_path):
    command = ["vendor", "--op", "twice", "--out", tmp_path / "project/vendored"]
    assert "torch>=" in agent(workspace.root, *command).stdout
    use = (
        "import sys, torch; from vendored.twice import twice; assert twice(torch.ones(2)).tolist() == [2, 2];"
        "assert not {'agent', 'evaluator', 'kernels', 'vendored._runtime'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", use], cwd=tmp_path / "project", check=True)
    (routes := tmp_path / "project/vendored/twice/routes.json").write_text("mine")
    assert "--replace" in agent(workspace.root, *command, expect=2).stderr and routes.read_text() == "mine"
    agent(workspace.root, *command, "--replace")
    assert json.loads(routes.read_text())["op"] == "twice"


def test_only_what_was_judged_is_vendored(workspace, tmp_path):
    assert "nothing of rope" in agent(workspace.root, "vendor", "--op", "rope", "--out", tmp_path, expect=2).stderr
    next(workspace.root.glob("kernels/twice/0001-*/kernel.py")).write_text("mine")
    assert "was edited" in agent(workspace.root, "vendor", "--op", "twice", "--out", tmp_path, expect=2).stderr
