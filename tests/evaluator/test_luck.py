"""Rows whose error one rounding decides. The answers here are PyTorch's."""

import pytest
import torch

from evaluator import Op
from evaluator.judge import luck
from evaluator.judge.leeway import judged
from evaluator.judge.oracle import Oracle
from evaluator.spec.cases import Case

SPEC = """
[axes]
rows = {{ min = 1 }}

[args]
x = {{ shape = ["rows", {columns}], dtype = "bfloat16" }}

[[workloads]]
rows = {rows}
"""
SHARP = "(x * 4 + 50).softmax(-1)"  # the sums are rounded, and the largest two share nearly all the weight
SEEDS = 100


def refusals(body, answer, rows=2, columns=16, seeds=SEEDS):
    spec = SPEC.format(rows=rows, columns=columns)
    op = Op(name="op", spec_text=spec, reference=f"def run(x):\n    return {body}\n")
    oracle, count = Oracle(op, torch.device("cpu")), 0
    case = Case(op.spec.points[0])
    for seed in range(seeds):
        tensors = oracle.inputs(case, seed)
        results = {"output": answer(tensors["x"].float()).bfloat16()}
        count += judged(oracle, results, oracle.expected(case, tensors)).problem is not None
    return count


def in_base_two(x):
    """As many roundings as the reference has, but others."""
    return (((x * 4 + 50) * 1.442695).bfloat16().float() / 1.442695).softmax(-1)


def test_an_answer_that_rounds_elsewhere_is_not_refused_by_luck(monkeypatch):
    assert refusals(SHARP, in_base_two) == 0
    monkeypatch.setattr(luck, "DRAWS", 0)
    assert refusals(SHARP, in_base_two) >= 5


@pytest.mark.parametrize(
    "spoil",
    [lambda row: row.roll(1), lambda row: row * 2, lambda row: row * torch.nan],
    ids=["moved", "doubled", "nan"],
)
def test_one_wrong_row_is_still_refused(spoil):
    def answer(x):
        right = in_base_two(x)
        return torch.stack([right[0], spoil(right[1])])

    assert refusals(SHARP, answer, seeds=20) == 20


def test_where_the_reference_rounds_only_its_result_a_row_gets_no_more_room(monkeypatch):
    body = "(x.float() * 4 + 50).softmax(-1).to(x.dtype)"
    with_draws = refusals(body, in_base_two, seeds=20)
    monkeypatch.setattr(luck, "DRAWS", 0)
    assert with_draws == refusals(body, in_base_two, seeds=20) > 15


def test_a_slight_bias_in_long_rows_is_not_taken_for_luck():
    assert refusals("x * 1.3 * 1.7", lambda x: x * 1.3 * 1.7 * (1 + 1.5 * 2**-8), columns=4096, seeds=5) == 5


def test_lost_precision_in_many_rows_is_not_taken_for_luck():
    def coarser(x):
        return ((x * 4 / 0.6).round() * 0.6).softmax(-1)  # the reference's steps are 0.25

    assert refusals(SHARP, coarser, rows=2048, seeds=5) == 5


def test_draws_that_do_not_fit_in_memory_excuse_nothing(monkeypatch):
    def nearby(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(luck, "nearby", nearby)
    assert refusals(SHARP, in_base_two) >= 5
