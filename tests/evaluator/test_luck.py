"""Rows whose error one rounding decides. The answers here are PyTorch's."""

from pathlib import Path

import pytest
import torch

from evaluator import Op, read_op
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


DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
TIED = (0, 0, 0)  # a batch, a head and a query, in either order


def with_a_near_tie(tensors):
    """One query sees two keys, whose scores of about 1e7 lie 16 apart. Each step takes off all but 8 bits' worth."""
    query, keys = tensors["q"][TIED], tensors["k"][0, 0]
    between = keys[0].double() - keys[1].double()
    steps = between.abs().topk(3).indices
    query[steps] = 0
    for at in steps:
        query[at] = (16 - query.double() @ between) / between[at]
    tensors["mask"][0, 0] = torch.arange(len(keys), device=keys.device) < 2
    return tensors


def attention_in_float32(q, k, v, mask):
    """It sums 16 products at a time, as tensor cores do."""
    parts = zip(q.double().split(16, -1), k.double().split(16, -1), strict=True)
    scores = sum((left @ right.mT).float() for left, right in parts)
    scores = scores.masked_fill(~mask[:, None], -torch.inf)
    weights = ((scores - scores.amax(-1, keepdim=True)) * q.shape[-1] ** -0.5).softmax(-1)
    return (weights @ v.float()).transpose(1, 2).bfloat16().contiguous()


def refusals_at_a_near_tie(device, spoil=lambda row: row, seeds=60):
    op = read_op(Path(__file__).parents[2] / "ops/attention_masked")
    oracle, count = Oracle(op, torch.device(device)), 0
    sizes = {"batch": 1, "heads": 1, "kv_heads": 1, "slots": 16, "length": 16, "size": 128}
    case = Case(op.spec.points[0] | sizes, "huge", "q")
    for seed in range(seeds):
        tensors = with_a_near_tie(oracle.inputs(case, seed))
        output = attention_in_float32(**tensors)
        output[TIED] = spoil(output[TIED])
        count += judged(oracle, {"output": output}, oracle.expected(case, tensors)).problem is not None
    return count


@pytest.mark.parametrize("device", DEVICES)
def test_scores_that_float32_can_hardly_tell_apart_are_not_refused_by_luck(device, monkeypatch):
    assert refusals_at_a_near_tie(device) == 0
    monkeypatch.setattr(luck, "FLOAT32_DRAWS", 0)
    assert refusals_at_a_near_tie(device) > 0


@pytest.mark.parametrize("device", DEVICES)
def test_a_wrong_row_at_such_a_tie_is_still_refused(device):
    assert refusals_at_a_near_tie(device, lambda row: -row, seeds=10) == 10


def test_a_steep_function_of_exact_inputs_gets_no_room():
    """Its result moves with float32's last bit, but PyTorch's error does not."""
    body = "(x.float() * 2**20).sin().to(x.dtype)"
    assert refusals(body, lambda x: (x * 2**20 * (1 + 2**-23)).sin(), seeds=10) == 10
