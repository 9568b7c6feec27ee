"""Paid replies and unfinished commits, whatever git is doing and wherever the workspace goes."""

import json
import re
import shutil
import subprocess

import pytest
from scripted_executor import costing
from workspaces import KERNEL, agent, campaign, commit_all, git, make_workspace, reply, submit, write

from agent.history.store import History
from agent.library import verify
from agent.loop.limits import Limits
from agent.loop.search import Search
from agent.proposers.base import from_reply
from agent.workspace import find_workspace
from evaluator import InputError, MachineError

OPERATIONS = {
    "rebase": (["rebase", "other"], ["rebase", "--abort"]),
    "rebase by patches": (["rebase", "--apply", "other"], ["rebase", "--abort"]),
    "cherry-pick": (["cherry-pick", "other"], ["cherry-pick", "--abort"]),
    "revert": (["revert", "--no-edit", "other"], ["revert", "--abort"]),
    "am": (["am", "../other.patch"], ["am", "--abort"]),
    "bisect": (["bisect", "start", "HEAD", "HEAD~2"], ["bisect", "reset"]),
    "merge": (["merge", "other"], ["merge", "--abort"]),
}


class Paid:
    """A model that is asked once at most. `meanwhile` happens while it writes."""

    def __init__(self, meanwhile=lambda: None):
        self.meanwhile, self.asked = meanwhile, 0

    def propose(self, context):
        self.asked += 1
        self.meanwhile()
        return [from_reply(reply(costing(KERNEL, 1), "Paid for."), "model")] if self.asked == 1 else []


class Silent:
    def propose(self, context):
        return []


@pytest.fixture
def workspace(tmp_path):
    submit(made := make_workspace(tmp_path / "acme"), 6)
    return made


def save_a_reply(workspace, **fields):
    """As a command leaves it that was stopped just after the reply came."""
    stopped = campaign(workspace)
    proposal = from_reply(reply(costing(KERNEL, 1), "Paid for."), "model").model_copy(update=fields)
    stopped.inbox.release(path := stopped.keep(proposal))
    return path


def paid_for(workspace):
    return [each for each in campaign(workspace).iterate(Silent(), 5) if each.idea.startswith("Paid for.")]


def fail_a_commit(workspace):
    for key, value in [("commit.gpgsign", "true"), ("gpg.program", "/bin/false")]:
        git(workspace.root, "config", key, value)
    with pytest.raises(MachineError, match=r"iter-2: WIN.* could not be committed"):
        submit(workspace, 4)
    git(workspace.root, "config", "commit.gpgsign", "false")


def subjects(root, *revision):
    return git(root, "log", "--format=%s", *revision)


@pytest.mark.parametrize("operation", OPERATIONS)
def test_nothing_is_committed_or_lost_while_git_is_in_the_middle_of_something(workspace, operation):
    root, (start, abort) = workspace.root, OPERATIONS[operation]
    for switch in (["-c", "other"], ["-"]):
        git(root, "switch", *switch)
        write(root / "notes.txt", switch[0])
        commit_all(root)
    write(root.parent / "other.patch", git(root, "format-patch", "-1", "other", "--stdout"))
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    model = Paid(lambda: subprocess.run(["git", *identity, *start], cwd=root, capture_output=True))
    begun = campaign(workspace)

    with pytest.raises(InputError, match=f"git {operation.split()[0]}.* is under way"):
        list(begun.iterate(model, 3))
    with pytest.raises(InputError, match="under way"):
        begun.ask(model, begun.context())
    with pytest.raises(InputError, match="under way"):
        campaign(workspace)
    for path in list(begun.inbox.held):  # as when its process ends
        begun.inbox.release(path)
    git(root, *abort)

    assert model.asked == 1 and [each.verdict for each in paid_for(workspace)] == ["WIN"]


def test_among_several_ops_a_busy_git_stops_the_run_before_another_reply_is_paid_for(workspace):
    model = Paid(lambda: (workspace.root / ".git/BISECT_LOG").touch())
    with pytest.raises(InputError, match="under way"):
        list(Search([campaign(workspace, op) for op in ("softmax", "swiglu")], model, Limits(iters=4)))
    assert model.asked == 1


@pytest.mark.parametrize("place", [".", "a"])
def test_a_reply_belongs_to_its_workspace(tmp_path, place):
    git(tmp_path, "init")
    one, other = make_workspace(tmp_path / place), make_workspace(tmp_path / "b")
    for saver, bystander in [(one, other), (other, one)]:
        save_a_reply(saver)
        assert not paid_for(bystander) and len(paid_for(saver)) == 1


def test_a_reply_follows_its_workspace_inside_a_repository(tmp_path):
    git(tmp_path, "init")
    save_a_reply(make_workspace(tmp_path / "a"))
    other = make_workspace(tmp_path / "b")
    git(tmp_path, "mv", "a", "moved")
    git(tmp_path, "commit", "-m", "Move")
    assert not paid_for(other) and len(paid_for(find_workspace(tmp_path / "moved"))) == 1


def test_a_reply_whose_parent_is_gone_is_judged_without_one(workspace):
    parent = submit(workspace, 5)
    save_a_reply(workspace, parent=parent.iter, parent_hash=parent.source_hash)
    git(workspace.root, "reset", "--hard", "HEAD~2")
    assert [(each.verdict, each.parent) for each in paid_for(workspace)] == [("WIN", None)]


@pytest.mark.parametrize("carry", [shutil.move, shutil.copytree])
def test_a_failed_commit_is_finished_wherever_the_workspace_now_is(workspace, tmp_path, carry):
    fail_a_commit(workspace)
    carry(workspace.root, tmp_path / "elsewhere")
    campaign(there := find_workspace(tmp_path / "elsewhere"))
    assert "iter-2" in subjects(there.root) and not git(there.root, "status", "--porcelain")
    assert not workspace.root.exists() or "iter-2" not in subjects(workspace.root)


def test_a_failed_commit_waits_for_its_branch(workspace):
    fail_a_commit(workspace)
    branch = git(workspace.root, "branch", "--show-current").strip()
    git(workspace.root, "switch", "-c", "other")
    with pytest.raises(InputError, match=f"git switch {branch}"):
        campaign(workspace)
    git(workspace.root, "switch", branch)
    campaign(workspace)
    assert "iter-2" in subjects(workspace.root) and "iter-2" not in subjects(workspace.root, "other")


def test_a_failed_commit_that_the_user_has_made_is_done(workspace, caplog):
    fail_a_commit(workspace)
    commit_all(workspace.root)
    assert submit(workspace, 9).iter == 3 and not caplog.text


def test_a_failed_commit_does_not_undo_what_came_after_it(workspace, tmp_path, caplog):
    git(tmp_path, "clone", "acme", "theirs")
    theirs = submit(find_workspace(tmp_path / "theirs"), 3)
    fail_a_commit(workspace)
    git(workspace.root, "reset", "--hard")
    git(workspace.root, "pull", tmp_path / "theirs")
    campaign(workspace)
    assert History(workspace, "twice").latest_routes()["sm_90"].file == theirs.file
    assert not verify.verify_files(workspace, workspace.op("twice")).failed
    with open(re.search("set aside as (.*)", caplog.text)[1]) as kept:
        assert "# takes 4" in kept.read()


@pytest.mark.parametrize("data", [b"", b"{}", b"[]", b'{"files": \xff'])
@pytest.mark.parametrize("name", ["journal.json", "replies/twice/1.json"])
def test_state_that_cannot_be_read_is_set_aside_by_name(workspace, caplog, name, data):
    write(workspace.root / ".git/kernelyard" / name, "").write_bytes(data)
    assert not paid_for(workspace) and submit(workspace, 4).verdict == "WIN"
    (kept,) = workspace.root.glob(".git/kernelyard/set-aside/*/*")
    assert kept.read_bytes() == data and str(kept) in caplog.text


def test_init_that_cannot_sign_says_so_and_the_next_command_commits(tmp_path):
    config = write(tmp_path / "config", "[commit]\ngpgsign = true\n[gpg]\nprogram = /bin/false\n")
    assert "gpg failed" in agent(tmp_path, "init", "acme", expect=3, GIT_CONFIG_GLOBAL=str(config)).stderr
    agent(tmp_path / "acme", "settle")
    assert subjects(tmp_path / "acme") == "Start a Kernelyard workspace\n"
    assert not git(tmp_path / "acme", "status", "--porcelain")


def test_what_the_first_release_left_goes_to_the_workspace_that_it_is_for(tmp_path, caplog):
    git(tmp_path, "init")
    one, other = make_workspace(tmp_path / "a"), make_workspace(tmp_path / "b")
    shutil.rmtree(other.root / "ops/twice")
    commit_all(tmp_path)
    state, text = tmp_path / ".git/kernelyard", from_reply(reply(KERNEL, "Paid for."), "model").model_dump_json()
    _, done, either = (
        write(state / "replies" / name, text) for name in ("twice/1.json", "twice/2.json", "rope/3.json")
    )
    journal = {"root": "/where/it/was/a", "files": {"note": "x"}, "message": "Old", "settles": [str(done)]}
    write(state / "journal.json", json.dumps(journal))

    campaign(other, "rope")
    assert "Old" not in subjects(tmp_path) and not either.exists() and "3.json" in caplog.text
    assert len(paid_for(one)) == 1 and git(tmp_path, "log", "--format=%s", "--", "a/note") == "Old\n"


def test_a_workspace_on_another_branch_has_not_moved_though_its_package_has_our_name(tmp_path):
    git(tmp_path, "init")
    vision = make_workspace(tmp_path / "vision/kern")
    git(tmp_path, "switch", "-c", "other")
    save_a_reply(speech := make_workspace(tmp_path / "speech/kern"))
    git(tmp_path, "switch", "-")
    assert not paid_for(vision)
    git(tmp_path, "switch", "other")
    assert len(paid_for(speech)) == 1


def test_a_commit_on_no_branch_is_said_to_be(workspace, caplog):
    git(workspace.root, "switch", "--detach")
    assert submit(workspace, 9).iter == 2 and "HEAD is detached" in caplog.text
