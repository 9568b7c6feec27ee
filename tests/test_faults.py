"""Kills, concurrent commands and a git that refuses."""

import contextlib
import os
import random
import signal
import subprocess
import sys
import time

import psutil
import pytest
from scripted_executor import ScriptedExecutor, costing
from workspaces import AGENT, KERNEL, environment, git, is_running, logged, make_workspace

from agent.history.store import History
from agent.library import verify
from agent.loop.campaign import Campaign
from agent.proposers.base import Proposal
from agent.vcs.commit import Committer
from evaluator import candidate_from

# Starting the real evaluator takes seconds, so the suite kills few whole commands. It kills more commits.
COMMAND_KILLS = int(os.environ.get("KERNELYARD_TEST_KILLS", "2"))
COMMIT_KILLS = int(os.environ.get("KERNELYARD_TEST_KILLS", "24"))


@pytest.fixture
def workspace(tmp_path):
    return make_workspace(tmp_path / "acme")


def assert_whole(workspace):
    history = History(workspace, "twice")
    iterations = history.all()
    assert [each.iter for each in iterations] == list(range(1, len(iterations) + 1))
    assert all(history.candidate(each) for each in iterations)
    return iterations


def assert_committed(workspace):
    iterations = assert_whole(workspace)
    assert git(workspace.root, "status", "--porcelain") == ""
    assert git(workspace.root, "log", "--format=%s").count("twice iter-") == len(iterations)
    assert sorted(path.name for path in workspace.root.glob("candidates/twice/*")) == [
        each.folder for each in iterations
    ]
    assert (workspace.root / "history/twice/LOG.md").read_text().count("\n    iter-") == len(iterations)
    assert not verify.verify_files(workspace, workspace.op("twice")).failed
    git(workspace.root, "fsck", "--strict")
    return iterations


def win(workspace):
    faster = costing(KERNEL, 5 * 0.95 ** History(workspace, "twice").next_number())
    campaign = Campaign(workspace, workspace.op("twice"), ScriptedExecutor(), say=lambda text: None)
    return campaign.run(Proposal(author="test", candidate=candidate_from({"kernel.py": faster})))


def kill_family(pid):
    """Stop them all first, so that none starts another."""
    family = {psutil.Process(pid)}
    while True:
        for process in family:
            with contextlib.suppress(psutil.Error):
                process.suspend()
        found = set(family)
        for process in family:
            with contextlib.suppress(psutil.Error):
                found |= set(process.children(recursive=True))
        if found == family:
            break
        family = found
    for process in family:
        with contextlib.suppress(psutil.Error):
            process.kill()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_killing_every_process_during_a_promotion(workspace):
    """As a power cut would: the process that commits dies too, and so does its git."""
    rng, journal = random.Random(0), workspace.root / ".git/kernelyard/journal.json"
    start = time.monotonic()
    win(workspace)
    lasts, interrupted = time.monotonic() - start, 0
    for turn in range(5 * COMMIT_KILLS):
        if turn >= COMMIT_KILLS and interrupted > COMMIT_KILLS / 5:  # on a quick machine more of the kills miss
            break
        if not (pid := os.fork()):
            try:
                win(workspace)
            finally:
                os._exit(0)
        # Every other kill waits for the files to start changing, which is a small part of the time.
        before, deadline = len(list(workspace.root.glob("candidates/twice/*"))), time.monotonic() + 30
        while turn % 2 and len(list(workspace.root.glob("candidates/twice/*"))) == before:
            assert time.monotonic() < deadline
            time.sleep(0.001)
        time.sleep(rng.uniform(0, 0.1 if turn % 2 else lasts))
        kill_family(pid)
        os.waitpid(pid, 0)
        interrupted += journal.exists()
        assert_whole(workspace)
        with Committer(workspace.root).locked():
            assert not journal.exists()
    assert interrupted > COMMIT_KILLS / 5
    assert win(workspace).verdict == "WIN"
    assert_committed(workspace)


def test_killing_the_command_at_random_points(workspace, tmp_path, warm_agent):
    rng, scratch = random.Random(1), tmp_path / "scratch"
    scratch.mkdir()
    (tmp_path / "kernel.py").write_text(KERNEL)
    command = [*AGENT, "submit", "--op", "twice", "--again", *[tmp_path / "kernel.py"] * 9]
    for _ in range(COMMAND_KILLS):
        env = environment(TMPDIR=str(scratch))
        process = subprocess.Popen(command, cwd=workspace.root, env=env, stderr=subprocess.PIPE, start_new_session=True)
        assert any(b"compiling" in line for line in process.stderr)
        time.sleep(rng.uniform(0, 2.5))
        family = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, signal.SIGKILL)
        process.communicate()
        alive = psutil.wait_procs(family, timeout=0)[1]
        for _ in range(600):
            if not (alive := [each for each in alive if is_running(each)]):
                break
            time.sleep(0.05)
        assert not alive
        assert_whole(workspace)
    assert not list(scratch.glob("kernelyard-*"))
    before = len(assert_whole(workspace))
    warm_agent(workspace.root, "submit", "--op", "twice", tmp_path / "kernel.py")
    assert len(assert_committed(workspace)) > before


def test_two_commands_at_once_both_land(workspace, tmp_path):
    (tmp_path / "kernel.py").write_text(KERNEL)
    command = [*AGENT, "submit", "--op", "twice", "--again", *[tmp_path / "kernel.py"] * 3, "--author"]
    processes = [subprocess.Popen([*command, author], cwd=workspace.root, stdout=sys.stderr) for author in "ab"]
    assert [process.wait() for process in processes] == [0, 0]
    assert sorted(each.author for each in assert_committed(workspace)) == list("aaabbb")


def test_an_iteration_that_git_refuses_is_committed_later(workspace, tmp_path, warm_agent):
    (tmp_path / "reply.md").write_text("No code.")
    users_lock = workspace.root / ".git/index.lock"
    users_lock.touch()
    assert "index.lock" in warm_agent(workspace.root, "submit", "--op", "twice", tmp_path / "reply.md", expect=3).stderr
    assert users_lock.exists()
    users_lock.unlink()
    warm_agent(workspace.root, "submit", "--op", "twice", tmp_path / "reply.md", expect=1)
    assert [each["iter"] for each in logged(workspace.root)] == [1, 2]
    assert git(workspace.root, "log", "--format=%s").count("twice iter-") == 2
