"""Every valid answer passes, and only those. The answers here are PyTorch's, so that many kinds are quick to try."""

import pytest
import torch

from evaluator import Op
from evaluator.judge.leeway import judged
from evaluator.judge.oracle import Oracle, PassedOver
from evaluator.shared.faults import Rejected
from evaluator.spec.cases import Case, relaid_cases
from evaluator.spec.errors import InputError

SPEC = """
returns = {returns}
{more}
[axes]
rows = {{ min = 1 }}
columns = {{ min = 1 }}

[args]
x = {{ shape = ["rows", "columns"], dtype = "{dtype}" }}

[[workloads]]
rows = 64
columns = 256
"""


def oracle_of(body, returns=("y",), dtype="bfloat16", more="", helpers=""):
    spec = SPEC.format(returns=list(returns), dtype=dtype, more=more)
    reference = f"import torch\n\ndef run(x):\n    {body}\n\n{helpers}\n"
    return Oracle(Op(name="op", spec_text=spec, reference=reference), torch.device("cpu"))


def problems(oracle, answer, values="plain", exact=True):
    """On each of a few seeds."""
    found = []
    for seed in range(3):
        case = Case(oracle.spec.points[0], values, None if values == "plain" else "x")
        tensors = oracle.inputs(case, seed)
        given = answer(tensors["x"].clone())
        results = dict(zip(oracle.spec.returns, given if isinstance(given, tuple) else [given], strict=True))
        found.append(judged(oracle, results, oracle.expected(case, tensors, exact)).problem)
    return found


def passes(*args, **named):
    return problems(*args, **named) == [None] * 3


def fails(*args, saying="", **named):
    return all(problem and saying in problem for problem in problems(*args, **named))


def ranked(x, last):
    """Indices from the largest value down; of equal ones, the first or the last."""
    order = (x.flip(-1) if last else x).argsort(descending=True, stable=True)
    return x.shape[-1] - 1 - order if last else order


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize(
    ("body", "answer"),
    [
        ("return x.topk(8).indices", lambda order: order[:, :8]),
        ("return x.topk(8).indices.int()", lambda order: order[:, :8].int()),
        ("return x.topk(8, sorted=False).indices", lambda order: order[:, :8].flip(-1)),
        ("return x.topk(8).indices.sort().values", lambda order: order[:, :8].sort().values),
        ("return x.argsort(descending=True)[:, :8]", lambda order: order[:, :8]),
        ("return x.T.topk(8, dim=0).indices", lambda order: order[:, :8].T),
        ("return x.argmax(-1)", lambda order: order[:, 0]),
        ("return (-x).min(-1, keepdim=True).indices", lambda order: order[:, :1]),
        ("return x.float().softmax(-1).topk(8).indices", lambda order: order[:, :8]),
    ],
)
def test_any_choice_among_equal_values_passes(body, answer, last, exact):
    oracle = oracle_of(body)
    assert passes(oracle, lambda x: answer(ranked(x, last)), "equal", exact)
    assert fails(oracle, lambda x: answer(ranked(x, last).roll(-1, -1)), exact=exact)


def test_a_repeated_index_fails_though_its_value_is_right():
    def answer(x):
        values = x.topk(8).values
        return (x[:, None, :] == values[:, :, None]).int().argmax(-1)

    assert fails(oracle_of("return x.topk(8).indices"), answer, "equal", saying="repeats an index")


def test_a_stable_sort_and_a_spec_with_exact_ties_leave_no_choice():
    stable = oracle_of("return x.argsort(descending=True, stable=True)")
    assert passes(stable, lambda x: ranked(x, False), "equal") and fails(stable, lambda x: ranked(x, True), "equal")
    strict = oracle_of("return x.argmax(-1)", more="exact_ties = true")
    assert passes(strict, lambda x: ranked(x, False)[:, 0], "equal")
    assert fails(strict, lambda x: ranked(x, True)[:, 0], "equal", saying="PyTorch's own choice")


def test_what_follows_from_a_choice_must_fit_that_choice():
    body = "at = x.topk(4).indices; return at, at.float().sqrt()"
    oracle = oracle_of(body, returns=("at", "root"))
    assert passes(oracle, lambda x: (at := ranked(x, True)[:, :4], at.float().sqrt()), "equal")
    assert fails(oracle, lambda x: (ranked(x, True)[:, :4], ranked(x, False)[:, :4].float().sqrt()), "equal")


@pytest.mark.parametrize("last", [False, True])
def test_a_choice_that_no_result_shows(last):
    oracle = oracle_of("return x.topk(4).indices.float().sqrt().sum(-1)")
    assert passes(oracle, lambda x: ranked(x, last)[:, :4].float().sqrt().sum(-1), "equal")
    assert fails(oracle, lambda x: ranked(x, last)[:, 1:5].float().sqrt().sum(-1))


def test_a_spec_can_say_what_makes_two_results_the_same():
    helpers = "def as_set(y, x):\n    return x.gather(1, y).sort().values, y.sort().values.diff().ne(0)"
    oracle = oracle_of("return x.topk(8).indices", more='canonical = "as_set"', helpers=helpers)
    assert passes(oracle, lambda x: ranked(x, True)[:, :8].flip(-1), "equal")
    assert fails(oracle, lambda x: ranked(x, True)[:, :1].expand(-1, 8), "equal")
    with pytest.raises(Rejected, match="refuses these results"):
        problems(oracle, lambda x: ranked(x, True)[:, :8] + 256)


SCALED = "x.float() / (x.float().abs().amax(-1, keepdim=True) / {})"


def steps(x, top):
    return x.float() * (top / x.float().abs().amax(-1, keepdim=True))


def away_from_zero(values):
    return (values + 0.5 * values.sign()).trunc()


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("values", ["plain", "equal"])
def test_half_way_may_go_either_way_and_a_bias_may_not(values, exact):
    oracle = oracle_of(f"return ({SCALED.format(127)}).round().to(torch.int8)")
    assert passes(oracle, lambda x: away_from_zero(steps(x, 127)).to(torch.int8), values, exact)
    assert fails(oracle, lambda x: (steps(x, 127) + 0.48).floor().to(torch.int8), exact=exact, saying="bias")


def test_a_bias_fails_where_the_reference_rounds_coarsely_itself():
    oracle = oracle_of("return ((x * 7.3 + 100.3) - 100.3).round().to(torch.int8)")
    assert passes(oracle, lambda x: (x.float() * 7.3).round().to(torch.int8))
    assert passes(oracle, oracle.module.run)
    assert fails(oracle, lambda x: (x.float() * 7.3 + 0.3).floor().to(torch.int8))


def test_values_that_are_only_rounded_have_one_answer():
    oracle = oracle_of("return x.round().int()")
    assert passes(oracle, lambda x: x.round().int()) and fails(oracle, lambda x: away_from_zero(x.float()).int())


def test_packed_values_each_go_their_own_way():
    def packed(rounded):
        nibbles = (rounded + 8).to(torch.uint8)
        return nibbles[:, ::2] | nibbles[:, 1::2] << 4

    body = f"q = (({SCALED.format(7)}).round() + 8).to(torch.uint8); return q[:, ::2] | q[:, 1::2] << 4"
    assert passes(oracle_of(body), lambda x: packed(away_from_zero(steps(x, 7))), "equal")
    assert fails(oracle_of(body), lambda x: packed(steps(x, 7).trunc()))


def test_float8_is_held_to_its_rounding():
    oracle = oracle_of(f"return ({SCALED.format(448)}).to(torch.float8_e4m3fn)")
    assert passes(oracle, lambda x: steps(x, 448).bfloat16().to(torch.float8_e4m3fn))
    assert fails(oracle, lambda x: (steps(x, 448) * 0.98).to(torch.float8_e4m3fn))


def test_an_intermediate_may_be_flushed_to_zero():
    oracle = oracle_of("return (torch.nn.functional.silu(x.float() / 8 - 88) * 100).bfloat16()")

    def silu(x, least):
        sigmoid = (x.float() / 8 - 88).sigmoid()
        return ((x.float() / 8 - 88) * sigmoid.masked_fill(sigmoid < least, 0) * 100).bfloat16()

    assert passes(oracle, lambda x: silu(x, torch.finfo(torch.float32).tiny))
    assert fails(oracle_of("return (x.float() - 40).exp().bfloat16()"), torch.zeros_like)


def test_a_wrong_integer_is_told_in_full_and_a_computed_nan_is_not_called_unwritten():
    oracle = oracle_of("return torch.full(x.shape, 123456789)")
    assert fails(oracle, lambda x: torch.full(x.shape, 123456788), saying="is 123456788, expected 123456789")
    all_ones = torch.full((64, 256), -1, dtype=torch.int16).view(torch.bfloat16)
    assert all(
        "is nan" in each and "never" not in each for each in problems(oracle_of("return x * 2"), lambda x: all_ones)
    )


def test_a_reference_that_refuses_odd_strides_still_answers_their_probes():
    oracle = oracle_of("assert x.is_contiguous(); return x * 2")
    for case in (probes := relaid_cases(oracle.spec, gpu=False)):
        expected = oracle.expected(case, oracle.inputs(case, 0))
        assert not expected.tensors["x"].is_contiguous() and expected.exact
        assert all(torch.equal(each, expected.tensors["x"] * 2) for each in expected.native.values())
    assert len(probes) == 3


def test_a_reference_that_fails_only_far_past_the_workloads_is_passed_over():
    oracle = oracle_of("assert 1 < len(x) < 65536, 'grid'; return x * 2")
    for rows, error in [(70001, PassedOver), (1, InputError)]:
        case = Case({"rows": rows, "columns": 2})
        with pytest.raises(error, match="grid"):
            oracle.expected(case, oracle.inputs(case, 0))


def test_a_loop_in_python_is_cut_short_away_from_the_workloads():
    oracle = oracle_of("return torch.stack([row * 2 for row in x])")

    def expected(rows):
        case = Case({"rows": rows, "columns": 256})
        return oracle.expected(case, oracle.inputs(case, 0))

    assert expected(1).exact and expected(1025).exact
    with pytest.raises(PassedOver, match="loops in Python"):
        expected(9000)
    assert expected(64).native["y"].shape == (64, 256)
