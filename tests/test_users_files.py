"""The tool removes, overwrites and commits only what it wrote."""

import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from workspaces import agent, campaign, commit_all, git, logged, make_workspace, submit, write

from agent.authoring.scaffold import init
from agent.history.store import History
from agent.library import verify
from agent.library.settling import render_again
from agent.workspace import find_workspace
from evaluator import InputError, MachineError

MINE = [
    "kernels/twice/test_twice.py",
    "kernels/twice/docs/README.md",
    "kernels/_runtime/NOTES.md",
    "history/notes.txt",
    "history/plans/monday.md",
    "history/twice/2024-notes.json",
    "history/twice/2026-12-26.json",
    "history/bench/2026-12-26.json",
    "history/twice/log/2025-2026.md",
    "candidates/twice/ideas.py",
]


@pytest.fixture
def workspace(tmp_path):
    submit(made := make_workspace(tmp_path / "acme"), 6)
    return made


@pytest.fixture
def theirs(workspace, tmp_path):
    """A clone. Both sides then promote a kernel."""
    git(tmp_path, "clone", "acme", "theirs")
    submit(clone := find_workspace(tmp_path / "theirs"), 4)
    submit(workspace, 5)
    return clone


def pull(workspace, theirs, *options):
    with pytest.raises(subprocess.CalledProcessError):
        git(workspace.root, "pull", "--no-rebase", *options, theirs.root)


def restore(workspace):
    verify.restore(workspace, workspace.op("twice"))


def is_whole(workspace):
    return not verify.verify_files(workspace, workspace.op("twice")).failed


def append(path, text="# mine\n"):
    path.write_text(path.read_text() + text)


@pytest.mark.parametrize("committed", [False, True])
def test_files_beside_ours_survive_every_command_that_writes(workspace, committed):
    champion = next(workspace.root.glob("kernels/twice/0001-*"))
    paths = [write(workspace.root / name, "mine") for name in [*MINE, champion / "notes.md"]]
    if committed:
        commit_all(workspace.root)
    status = git(workspace.root, "status", "--porcelain", "-uall")
    for command in (render_again, restore, lambda _: submit(workspace, 3), render_again):
        command(workspace)
        assert [path.read_text() for path in paths] == ["mine"] * len(paths)
        assert git(workspace.root, "status", "--porcelain", "-uall") == status
    assert is_whole(workspace) and not (champion / "kernel.py").exists()


@pytest.mark.parametrize("options", [[], ["--squash"]])
def test_settling_a_merge_leaves_the_users_files_alone(workspace, theirs, options):
    pull(workspace, theirs, *options)
    paths = [write(workspace.root / name, "mine") for name in MINE]
    append(workspace.root / "ops/rope/spec.toml")
    with pytest.raises(InputError, match="agent settle"):
        campaign(workspace)

    assert "The merge is committed" in render_again(workspace)

    assert [path.read_text() for path in paths] == ["mine"] * len(paths)
    status = git(workspace.root, "status", "--porcelain", "-uall").splitlines()
    assert sorted(status) == sorted([" M ops/rope/spec.toml", *(f"?? {name}" for name in MINE)])
    assert len(git(workspace.root, "log", "-1", "--format=%P").split()) == (1 if options else 2)
    assert len(History(workspace, "twice").entries()) == 3 and is_whole(workspace)
    assert "<<<<<<<" not in (workspace.root / "history/twice/LOG.md").read_text()


def test_conflict_markers_that_were_committed_are_settled(workspace, theirs):
    pull(workspace, theirs, "--squash")
    for source in ("HEAD", "FETCH_HEAD"):
        git(workspace.root, "checkout", source, "--", "candidates")
    commit_all(workspace.root)
    assert "<<<<<<<" in (workspace.root / "kernels/twice/routes.json").read_text()
    render_again(workspace)
    assert is_whole(workspace) and not git(workspace.root, "status", "--porcelain")


def test_a_conflict_in_the_users_file_under_kernels_is_theirs_to_resolve(workspace, theirs):
    for side in (workspace, theirs):
        write(side.root / "kernels/twice/README.md", side.root.name)
        commit_all(side.root)
    pull(workspace, theirs)
    with pytest.raises(InputError, match=r"README\.md is in conflict too"):
        render_again(workspace)


@pytest.mark.parametrize("when", ["ours", "theirs", "unstaged", "staged"])
def test_an_edit_to_a_promoted_file_stops_a_merge_from_being_settled(workspace, theirs, when):
    name = "kernels/twice/__init__.py"
    if when in ("ours", "theirs"):
        append((side := workspace if when == "ours" else theirs).root / name)
        commit_all(side.root)
    pull(workspace, theirs)
    if when in ("unstaged", "staged"):
        append(workspace.root / name)
    if when == "staged":
        git(workspace.root, "add", name)
    with pytest.raises(InputError, match=f"{name} was edited by hand"):
        render_again(workspace)
    assert (workspace.root / name).read_text().endswith("# mine\n")
    render_again(workspace, restore=True)
    assert is_whole(workspace) and not git(workspace.root, "status", "--porcelain")


@pytest.mark.parametrize(
    ("name", "command"),
    [("kernels/twice/__init__.py", restore), ("history/twice/LOG.md", lambda workspace: submit(workspace, 9))],
)
def test_an_uncommitted_edit_that_is_replaced_is_kept_and_named(workspace, caplog, name, command):
    append(workspace.root / name)
    edited = (workspace.root / name).read_text()
    command(workspace)
    assert (workspace.root / name).read_text() != edited
    assert Path(re.search(f"{name} had changes .* kept in (.*)", caplog.text)[1]).read_text() == edited


def test_a_first_promotion_does_not_overwrite_a_file_of_the_users(tmp_path):
    workspace = make_workspace(tmp_path / "acme")
    path = write(workspace.root / "kernels/twice/__init__.py", "mine")
    with pytest.raises(InputError, match=r"__init__\.py is yours"):
        submit(workspace, 5)
    path.rename(path.with_name("mine.py"))
    assert submit(workspace, 5).verdict == "WIN" and path.with_name("mine.py").read_text() == "mine"


@pytest.mark.parametrize("top", ["candidates", "kernels"])
def test_litter_in_a_champions_folder_is_ignored(workspace, top):
    (folder,) = workspace.root.glob(f"{top}/twice/0001-*")
    for name in ("kernel.py~", ".DS_Store", "._kernel.py", "kernel.py.orig", "Thumbs.db", "kernel copy.py"):
        (folder / name).write_bytes(b"\0\xff")
    assert is_whole(workspace) and submit(workspace, 4).over == ["iter-1"]


def test_a_source_among_a_champions_is_named_only_where_it_could_run(workspace):
    (judged,), (promoted,) = (workspace.root.glob(f"{top}/twice/0001-*") for top in ("candidates", "kernels"))
    for folder in (judged, promoted):
        write(folder / "triton.py", "mine")
    assert submit(workspace, 9).verdict == "LOST"
    restore(workspace)
    assert "triton.py was added" in verify.verify_files(workspace, workspace.op("twice")).reason
    append(judged / "kernel.py")
    commit_all(workspace.root)
    with pytest.raises(InputError, match=r"kernel\.py is not as it was judged") as refused:
        submit(workspace, 8)
    git(workspace.root, *shlex.split(re.search("`git (.*)`", str(refused.value))[1]))
    assert submit(workspace, 8).verdict == "LOST"


def test_init_inside_a_repository_uses_it(tmp_path):
    git(tmp_path, "init")
    write(tmp_path / "staged.txt", "mine")
    git(tmp_path, "add", "staged.txt")
    assert f"as part of the repository {tmp_path}" in agent(tmp_path, "init", "ml/kern").stdout
    assert not list(tmp_path.glob("ml/**/.git")) and git(tmp_path, "status", "--porcelain") == "A  staged.txt\n"
    submit(find_workspace(tmp_path / "ml/kern"), 5, op="rope")
    assert "ml/kern/kernels/rope/routes.json" in git(tmp_path, "show", "--name-only")


def test_init_in_a_folder_that_the_repository_ignores_makes_its_own(tmp_path):
    git(tmp_path, "init")
    write(tmp_path / ".gitignore", "scratch/\n")
    init(tmp_path / "scratch/kern")
    assert (tmp_path / "scratch/kern/.git").is_dir()


def test_a_new_op_is_committed_with_its_first_iteration_and_later_edits_are_not(workspace, tmp_path):
    shutil.copytree(workspace.root / "ops/twice", workspace.root / "ops/new")
    write(workspace.root / "ops/new/notes.txt", "mine")
    submit(workspace, 5, op="new")
    git(tmp_path, "clone", "acme", "clone")
    clone = find_workspace(tmp_path / "clone")
    assert clone.op("new").hash == History(clone, "new").get(1).spec_hash and clone.starts("new")
    append(workspace.root / "ops/new/spec.toml")
    submit(workspace, 9, op="new")
    assert git(workspace.root, "status", "--porcelain") == " M ops/new/spec.toml\n?? ops/new/notes.txt\n"


@pytest.mark.parametrize("cost", [5, 20], ids=["promoted", "only logged"])
def test_comments_and_layout_in_a_reference_do_not_make_another_op(tmp_path, cost):
    workspace = make_workspace(tmp_path / "acme")
    path = workspace.root / "ops/twice/reference.py"
    path.write_text("def run(x):\n    return x + x\n")  # and never committed
    first = submit(workspace, cost)
    for text, again in [
        ('"""Twice."""\n\n\ndef run( x ):  # doubled\n\treturn (x +\n x)\n', 30),
        ("def run(x): return x+x", 4),
    ]:
        path.write_text(text)
        assert (op := workspace.op("twice")).hash == first.spec_hash and op.reference == text
        assert submit(workspace, again).over == ["iter-1" if cost == 5 else "PyTorch"]
    assert workspace.op("twice").hash == first.spec_hash and is_whole(workspace)
    assert not any(each["outdated"] for each in logged(workspace.root))
    path.write_text("def run(x): return x * 2")
    assert workspace.op("twice").hash != first.spec_hash


def test_a_champion_is_not_forgotten_with_its_folder(workspace):
    shutil.rmtree(workspace.kernels("twice"))
    with pytest.raises(InputError, match="agent settle"):
        submit(workspace, 9)
    render_again(workspace)
    assert submit(workspace, 9).verdict == "LOST"


def test_a_squash_that_was_undone_is_no_merge(workspace):
    git(workspace.root, "switch", "-c", "feature")
    submit(workspace, 5)
    git(workspace.root, "switch", "-")
    git(workspace.root, "merge", "--squash", "feature")
    git(workspace.root, "restore", "--source=HEAD", "--staged", "--worktree", ".")
    git(workspace.root, "add", write(workspace.root / "unfinished.txt", "mine"))
    assert (workspace.root / ".git/SQUASH_MSG").exists()
    submit(workspace, 9), render_again(workspace)
    assert git(workspace.root, "status", "--porcelain") == "A  unfinished.txt\n"


def test_two_workspaces_each_settle_their_part_of_a_merge(tmp_path):
    git(tmp_path, "init")
    both = [make_workspace(tmp_path / name) for name in "ab"]
    for switch, cost in [(["-c", "other"], 5), (["-"], 4)]:
        git(tmp_path, "switch", *switch)
        for each in both:
            submit(each, cost)
    with pytest.raises(subprocess.CalledProcessError):
        git(tmp_path, "merge", "other")
    with pytest.raises(InputError, match=r"\.\./b/.* is in conflict too"):
        render_again(both[0])
    assert "The merge is committed" in render_again(both[1])
    assert all(map(is_whole, both)) and not git(tmp_path, "status", "--porcelain")


def test_a_merge_that_could_not_be_signed_is_settled_at_the_next_try(workspace, theirs, caplog):
    submit(workspace, 3, arch="sm_100")
    pull(workspace, theirs)
    for key, value in [("commit.gpgsign", "true"), ("gpg.program", "/bin/false")]:
        git(workspace.root, "config", key, value)
    with pytest.raises(MachineError, match="committed: error: gpg failed"):
        render_again(workspace)
    git(workspace.root, "config", "commit.gpgsign", "false")
    assert "The merge is committed" in render_again(workspace) and is_whole(workspace) and not caplog.text


def test_an_op_is_committed_though_the_repository_would_ignore_it(tmp_path):
    git(tmp_path, "init")
    write(tmp_path / ".gitignore", "ops/\n*.toml\n")
    init(tmp_path / "kern")
    shutil.copytree(tmp_path / "kern/ops/softmax", tmp_path / "kern/ops/new")
    submit(find_workspace(tmp_path / "kern"), 5, op="new")
    assert {"kern/pyproject.toml", "kern/ops/rope/spec.toml", "kern/ops/new/reference.py"} <= set(
        git(tmp_path, "ls-files").split()
    )
