"""Two people's histories of one op, merged in git."""

import itertools
import json
import subprocess

import pytest
from scripted_executor import costing
from workspaces import KERNEL, agent, campaign, git, make_workspace

from agent.history.store import History
from agent.library import settling, verify
from agent.library.revert import revert as revert_to
from agent.library.routes import current_routes
from agent.loop import waiting
from agent.proposers.base import Proposal
from agent.proposers.tuner import Tuner
from agent.workspace import find_workspace
from evaluator import InputError, candidate_from


def submit(workspace, *costs):
    for cost in costs:
        campaign(workspace).run(Proposal(author="test", candidate=candidate_from({"kernel.py": costing(KERNEL, cost)})))


def source_hash(cost):
    return candidate_from({"kernel.py": costing(KERNEL, cost)}).hash


def pull(ours, theirs):
    with pytest.raises(subprocess.CalledProcessError):
        git(ours.root, "pull", "--no-rebase", theirs.root)


@pytest.fixture
def clones(tmp_path):
    submit(ours := make_workspace(tmp_path / "ours"), 6)
    git(tmp_path, "clone", "ours", "theirs")
    return ours, find_workspace(tmp_path / "theirs")


def test_no_iteration_is_lost_and_each_sides_best_takes_its_routes(clones):
    ours, theirs = clones
    submit(ours, 9, "2 if n < 9999 else 5")
    submit(theirs, 9, 5.5, 4)  # their iter-2 has the same source as ours
    records = {path.name: path.read_text() for side in clones for path in side.root.glob("history/twice/*.json")}
    pull(ours, theirs)
    with pytest.raises(InputError, match="agent settle"):
        campaign(ours)

    assert "The merge is committed" in settling.render_again(ours)

    history = History(ours, "twice")
    assert {path.name: path.read_text() for path in history.paths()} == records and len(records) == 6
    assert all(history.candidate(each) for each in history.entries()) and not git(ours.root, "status", "--porcelain")
    assert (ours.root / "history/twice/LOG.md").read_text().count("\n    iter-") == 6
    assert not verify.verify_files(ours, ours.op("twice")).failed
    choices = agent(ours.root, "show", "--op", "twice", "3", expect=2).stderr.split("give ")[1].split(" or ")
    assert "WIN" in agent(ours.root, "show", "--op", "twice", choices[0]).stdout

    (settled,) = campaign(ours).iterate(Tuner(), 0)

    assert (settled.iter, settled.verdict, settled.parent, settled.over) == (5, "WIN", 3, ["iter-4"])
    routes = current_routes(ours, op := ours.op("twice"), "sm_90")
    assert [routes.champion(op.spec, point) for point in op.spec.points] == ["iter-5", "iter-5", "iter-4"]
    assert not waiting.contenders(history)


def test_older_records_that_share_a_name_are_both_kept(clones):
    for side in clones:
        submit(side, 9)
        path = History(side, "twice").paths()[-1]
        record = json.loads(path.read_text()) | {"token": "", "idea": side.root.name}
        path.unlink()
        path.with_name(path.name.rpartition("-")[0] + ".json").write_text(json.dumps(record))
        git(side.root, "add", "--all")
        git(side.root, "commit", "--amend", "--no-edit")
    pull(*clones)
    settling.render_again(clones[0])
    history = History(clones[0], "twice")
    assert sorted(history.whole(each).idea for each in history.entries()[1:]) == ["ours", "theirs"]


@pytest.mark.no_gpu
def test_the_users_own_conflict_comes_first_and_without_a_gpu_the_contender_waits(clones):
    for side, cost in zip(clones, (5, 4), strict=True):
        submit(side, cost)
        (side.root / "notes.txt").write_text(side.root.name)
        git(side.root, "add", "notes.txt")
        git(side.root, "commit", "-m", "Notes")
    pull(*clones)
    root = clones[0].root
    assert "notes.txt is in conflict too" in agent(root, "settle", expect=2).stderr
    git(root, "add", "notes.txt")
    assert "1 of the other side's kernels wait" in agent(root, "settle").stdout
    assert len(git(root, "log", "-1", "--format=%P").split()) == 2


def test_export_takes_the_champion_among_iterations_of_one_number(clones, tmp_path, warm_agent):
    ours, theirs = clones
    submit(ours, 4)
    submit(theirs, next(cost for cost in itertools.count(9) if source_hash(cost) > source_hash(4)))  # is listed last
    pull(ours, theirs)
    settling.render_again(ours)
    warm_agent(ours.root, "export", "--op", "twice", "--out", tmp_path / "set")
    assert {path.stem.rpartition("_")[2] for path in tmp_path.glob("set/solutions/**/*.json")} == {source_hash(4)}
    assert (
        "a merge has left 2"
        in warm_agent(ours.root, "export", "--iter", "2", "--out", tmp_path / "one", expect=2).stderr
    )


def test_revert_tells_apart_wins_of_one_number(clones):
    def revert(to=None):
        routes = revert_to(ours, ours.op("twice"), "sm_90", to, "why", "test").routes
        return [kernel.source_hash for kernel in routes.kernels.values()]

    ours, theirs = clones
    first, last = sorted([5, 4.5], key=source_hash)
    submit(ours, first, 3)
    submit(theirs, last)
    pull(ours, theirs)
    settling.render_again(ours)

    assert revert() == [source_hash(first)]
    assert "a merge has left 2" in agent(ours.root, "revert", "--op", "twice", "--to=2", "--reason=x", expect=2).stderr
    assert revert(f"2-{source_hash(last)[:6]}") == [source_hash(last)]
    with pytest.raises(InputError, match="iter-4 was no win on sm_90; --to takes 1, 2, 3, or 0"):
        revert(4)
    assert [revert(), revert(3), revert("0")] == [[source_hash(6)], [source_hash(3)], []]
