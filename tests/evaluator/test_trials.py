"""Every kernel in tests/trials gets the verdict that verdicts.tsv gives it, and a wrong one for its own fault."""

import csv
import re
from pathlib import Path

import pytest

from evaluator import Contest, Job, read_candidate, read_op

ROOT = Path(__file__).parents[2]
TRIALS = ROOT / "tests" / "trials"
ROWS = list(csv.DictReader((TRIALS / "verdicts.tsv").read_text().splitlines(), delimiter="\t"))


@pytest.mark.parametrize(
    "row", [pytest.param(row, id=row["file"], marks=[pytest.mark.gpu] * (row["needs_gpu"] == "yes")) for row in ROWS]
)
def test_trial(executor, row):
    op, path = read_op(ROOT / "ops" / row["op"]), TRIALS / row["file"]
    contests = [Contest(point=point) for point in op.spec.points]
    timeout = 3 if path.stem == "never_returns" else 300
    job = Job(op=op, candidate=read_candidate(path), seed=5, probe=True, contests=contests, timeout=timeout)

    found = executor.evaluate(job)

    assert found.status == row["status"], found.reason
    if row["verdict"] == "reject":
        assert found.rejected and re.search(row["reason"], found.reason), found.reason
        return
    allowed = {"nondeterministic"} if path.stem == "atomic_split_k" else set()
    limits = {*row["verdict"].split(":")[1:], *(["no_gradient"] if op.spec.gradients else [])}
    assert set(found.limits) - allowed == limits, found.notes
    assert found.weak_spec is None
    assert found.timed == bool(found.machine.gpu)


def test_every_trial_has_a_verdict():
    assert {row["file"] for row in ROWS} == {path.relative_to(TRIALS).as_posix() for path in TRIALS.rglob("*.py")}
