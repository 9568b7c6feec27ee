"""Programs and workspaces of the first release keep working.

released/names.txt lists that release's modules, with their functions, classes and methods. released/workspace.bundle
is a workspace that it made on an H100, where it promoted a Triton and a CUDA kernel.
"""

import compileall
import importlib
import json
import operator
import pkgutil
import shutil
import subprocess
import sys

import pytest
from workspaces import ROOT, agent, commit_all, git, lines, logged, submit

from agent.history.store import History
from agent.library import verify
from agent.library.routes import current_routes
from agent.library.settling import render_again
from agent.workspace import find_workspace
from evaluator.aliases import ALIASES

RELEASED = ROOT / "tests/released"
OPS = {"scale_shift": "iter-2", "square_add": "iter-1"}
USE = """
import torch
from acme_kernels.scale_shift import scale_shift
from acme_kernels.square_add import square_add
import acme_kernels.scale_shift, acme_kernels.square_add
device = "cuda" if torch.cuda.is_available() else "cpu"
x = torch.full([4096], 3.0, device=device)
assert scale_shift(x).unique().tolist() == [7] and square_add(x).unique().tolist() == [10]
assert all(bool(op._dispatcher.loaded) == x.is_cuda for op in (acme_kernels.scale_shift, acme_kernels.square_add))
"""


@pytest.fixture
def workspace(tmp_path):
    git(tmp_path, "clone", RELEASED / "workspace.bundle", "acme")
    return find_workspace(tmp_path / "acme")


def assert_whole(workspace):
    for name in OPS:
        assert not verify.verify_files(workspace, workspace.op(name)).failed
    assert not git(workspace.root, "status", "--porcelain")


def assert_imports(workspace):
    site = workspace.root.parent / "site"
    shutil.copytree(workspace.root / "kernels", site / "acme_kernels")
    subprocess.run([sys.executable, "-c", USE], cwd=site, check=True)


def champions(workspace):
    return {op: " ".join(current_routes(workspace, workspace.op(op), "sm_90").kernels) for op in OPS}


def test_every_released_name_is_there():
    for module, *names in map(str.split, (RELEASED / "names.txt").read_text().splitlines()):
        imported = importlib.import_module(module)
        assert all(operator.attrgetter(name)(imported) is not None for name in names)


def test_an_old_name_gives_the_very_same_thing():
    for old, new in ALIASES.items():
        if not new.startswith(f"{old}."):  # a module that has become a package
            assert pkgutil.resolve_name(old) is pkgutil.resolve_name(new), old


def test_an_old_module_imports_from_its_old_package():
    modules = [old.rpartition(".") for old in ALIASES if ":" not in old]
    code = "\n".join(f"from {package} import {name}" for package, _, name in modules)
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


def test_old_imports_work_as_a_programs_first():
    code = "from agent.loop import Campaign; from agent import upkeep; from evaluator import *; import agent.prompt\n"
    code += "assert Campaign.land and upkeep.revert and Standings and agent.prompt.render"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)
    with pytest.raises(ImportError):
        exec("from agent.history import nothing")


def test_the_workspace_opens_whole_and_unchanged(workspace, tmp_path):
    assert [(each["verdict"], each["outdated"]) for each in logged(workspace.root)] == [
        ("FAILED", False),
        ("WIN", False),
        ("WIN", False),
    ]
    for name in OPS:
        history = History(workspace, name)
        for path, iteration in zip(history.paths(), history.all(), strict=True):
            stored, read = json.loads(path.read_text()), iteration.model_dump(mode="json")
            assert {key: read[key] for key in stored} == stored
            assert history.candidate(iteration).language == iteration.language
    assert {each["op"]: each["champions"]["sm_90"] for each in lines(agent(workspace.root, "ops", "--json"))} == {
        op: [name] for op, name in OPS.items()
    }
    assert "The champion, iter-2" in agent(workspace.root, "prompt", "--op", "scale_shift").stdout
    agent(workspace.root, "report", "--out", tmp_path / "report.html")
    assert champions(workspace) == OPS
    assert_whole(workspace)
    assert_imports(workspace)


@pytest.mark.parametrize("how", ["promotion", "restore"])
def test_it_moves_to_one_runtime_and_keeps_its_champions(workspace, how):
    assert compileall.compile_dir(workspace.root / "kernels", quiet=1)
    if how == "promotion":
        assert submit(workspace, 5, op="scale_shift", arch="sm_100").verdict == "WIN"
    else:
        agent(workspace.root, "verify", "--op", "scale_shift", "--restore")
    assert [path.parent.name for path in workspace.root.glob("kernels/**/_runtime")] == ["kernels"]
    assert champions(workspace) == OPS
    assert_whole(workspace)
    assert_imports(workspace)


def test_an_op_that_was_edited_keeps_its_own_runtime(workspace):
    path = workspace.root / "kernels/square_add/_runtime/launch.py"
    path.write_text(path.read_text() + "# mine\n")
    submit(workspace, 5, op="scale_shift", arch="sm_100")
    assert path.read_text().endswith("# mine\n")
    assert_imports(workspace)


def test_a_side_that_has_moved_merges_with_one_that_has_not(workspace):
    git(workspace.root, "switch", "-c", "moved", "HEAD~1")  # before square_add was promoted
    submit(workspace, 5, op="scale_shift", arch="sm_100")
    git(workspace.root, "merge", "--no-commit", "main")
    render_again(workspace)
    assert champions(workspace) == OPS and len(list(workspace.root.glob("kernels/**/_runtime"))) == 1
    assert_whole(workspace)


@pytest.mark.parametrize("promoted", [True, False])
def test_its_hashes_stay_valid_when_a_comment_is_added(workspace, promoted):
    if not promoted:
        git(workspace.root, "reset", "--hard", "HEAD~2")
    path = workspace.root / "ops/scale_shift/reference.py"
    path.write_text(f"# A comment.\n{path.read_text()}")
    commit_all(workspace.root)
    assert workspace.op("scale_shift").hash == History(workspace, "scale_shift").get(1).spec_hash
