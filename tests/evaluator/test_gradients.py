"""Right backward kernels pass, and each bug that public ones have had is refused for its own fault."""

import re
import weakref
from pathlib import Path

import pytest
import torch

from evaluator import Contest, InputError, Job, candidate_from, read_op
from evaluator.judge.compare import compare
from evaluator.judge.gradients import Jitter, TrainingOracle
from evaluator.judge.oracle import Oracle
from evaluator.shared.backward import SAVING, WithBackward
from evaluator.shared.training import as_judged
from evaluator.spec.cases import Case, cases

CPU = torch.device("cpu")
CASES = Path(__file__).parents[1] / "gradient_cases"
NEW_GRADS = "da, db = torch.empty_like(a), torch.empty_like(b)"
BUGS = {
    "a term is missing": ("gate", {"s * (1 + x * (1 - s))": "s"}, r"a\.grad\[\d+\] is"),
    "written over the inputs": ("gate", {NEW_GRADS: "da, db = a.detach(), b.detach()"}, "memory of the input"),
    "incoming taken for ones": ("mean_loss", {" * tl.load(given)": ""}, r"logits\.grad\["),
    "incoming changed in place": (
        "gate",
        {NEW_GRADS: "da, db = given, torch.empty_like(b)"},
        r"the input output\.grad was changed",
    ),
    "incoming assumed contiguous": ("gate", {"given.contiguous()": "given"}, r"expanded values in output\.grad"),
    "a weight's summed in 16 bits": (
        "add_norm",
        {
            "total += tl.sum(given * unit, 0)": "for row in range(64):\n            "
            "term = tl.sum(tl.where(column[:, None] == row, given * unit, 0.0), 0)\n            "
            "total = (total + term).to(tl.bfloat16).to(tl.float32)"
        },
        r"gain\.grad\[.*rows=\d\d+",
    ),
    "a mean of no targets": (
        "mean_loss",
        {"tl.where(counts, slope *": "(slope * counts *", "tl.load(count), 0.0)": "tl.load(count))"},
        r"logits\.grad\[.*is nan, expected 0",
    ),
    "a mean over ignored targets too": ("mean_loss", {"/ tl.load(count)": "/ rows"}, r"logits\.grad\["),
    "the residual's is dropped": ("add_norm", {" + tl.load(d_summed + at, inside, 0.0)": ""}, r"x\.grad\["),
    "an absent one is read": (
        "add_norm",
        {"        ctx.save_for": "        ctx.set_materialize_grads(False)\n        ctx.save_for"},
        "no gradient comes in for",
    ),
    "none for a frozen input's neighbour": (
        "gate",
        {"        return da, db": "        return (da, db) if ctx.needs_input_grad[0] else (None, None)"},
        "only b requires grad",
    ),
    "what was saved is spent": (
        "mean_loss",
        {"        return out, None": "        count.data.zero_()\n        return out, None"},
        "second backward",
    ),
    "saved in the class": (
        "gate",
        {"ctx.save_for_backward(a, b)": "Gate.kept = a, b", "ctx.saved_tensors": "Gate.kept"},
        "another forward before its backward",
    ),
    "an overflow is hidden": (
        "gate",
        {"    s = tl.sigmoid(x)\n": "    s = tl.sigmoid(x)\n    g = tl.where(tl.abs(g) < float('inf'), g, 0.0)\n"},
        r"nonfinite values in output\.grad",
    ),
    "by PyTorch's arithmetic": ("gate", {"return da, db": "return da * 1, db"}, "`mul` does arithmetic"),
}


def source(op, changes=()):
    text = (CASES / op / "plain.py").read_text()
    for old, new in dict(changes).items():
        assert old in text, old
        text = text.replace(old, new)
    return candidate_from({"kernel.py": text})


def judge(executor, op, candidate, **options):
    return executor.evaluate(Job(op=op, candidate=candidate, seed=5, timeout=300, **options))


@pytest.mark.parametrize("name", ["gate", "add_norm", "mean_loss"])
def test_a_right_backward_passes(executor, name):
    op = read_op(CASES / name).for_training
    found = judge(executor, op, source(name), probe=True, contests=[Contest(point=op.spec.points[0])])
    assert (found.status, found.weak_spec, found.errors.against) == ("passed", None, "float64"), found.reason
    assert set(found.limits) <= {"int32"}, found.notes
    for times in (each for timing in found.timings for each in (timing.candidate_times, timing.champion_times)):
        assert 0 < times.training.forward < times.mean and times.training.peak_bytes and times.training.saved_bytes


@pytest.mark.parametrize("bug", BUGS)
def test_a_wrong_backward_is_refused(executor, bug):
    name, changes, reason = BUGS[bug]
    found = judge(executor, read_op(CASES / name).for_training, source(name, changes))
    assert found.rejected and re.search(reason, found.reason), found.reason


def test_a_candidate_for_inference_answers_for_the_backward_that_it_brings(executor):
    op = read_op(CASES / "gate")
    right, wrong = (judge(executor, op, source("gate", each)) for each in ((), BUGS["a term is missing"][1]))
    assert (right.status, right.limits, wrong.status) == ("passed", [], "wrong") and "a.grad" in wrong.reason


def test_without_a_backward_it_serves_inference_only(executor):
    """The copy gives the result a `grad_fn`, though no backward was written."""
    bare = "out = a.clone()\n    forward[(triton.cdiv(len(a), 1024),)](a, b, out, len(a), BLOCK=1024)\n    return out"
    op, candidate = read_op(CASES / "gate"), source("gate", {"return Gate.apply(a.contiguous(), b.contiguous())": bare})
    found = judge(executor, op, candidate)
    assert (found.status, found.limits) == ("passed", ["no_gradient"])
    found = judge(executor, op.for_training, source("gate", {"(a.contiguous(), b.c": "(a.detach(), b.detach().c"}))
    assert found.rejected and "torch.autograd.Function" in found.reason


def test_a_backward_that_the_spec_does_not_ask_for_is_called_unused(executor):
    op = read_op(CASES / "gate")
    without = op.model_copy(update={"spec_text": op.spec_text.replace('gradients = ["a", "b"]', "")})
    found = judge(executor, without, source("gate", BUGS["a term is missing"][1]))
    assert found.status == "passed" and any("backward is unused" in note for note in found.notes)
    assert without.hash == op.hash != op.for_training.hash


def test_gradients_that_a_spec_gains_are_judged_by_the_same_evaluator(executor):
    op = read_op(CASES / "gate")
    op = op.model_copy(update={"spec_text": op.spec_text.replace("1048576", "524288")})  # which no other test has
    without = op.model_copy(update={"spec_text": op.spec_text.replace('gradients = ["a", "b"]', "")})
    wrong = source("gate", BUGS["a term is missing"][1])
    assert [judge(executor, each, wrong).status for each in (without, op)] == ["passed", "wrong"]


def oracle_of(op):
    return TrainingOracle(as_judged(op.for_training, CPU), CPU)


def test_a_gradient_whose_terms_cancel_is_judged_against_those():
    """At a target that is all but certain, p - 1 is 0 in float32."""
    oracle = oracle_of(read_op(CASES / "mean_loss"))
    logits, case = torch.tensor([[30.0] + [0] * 7, [1.0] + [0] * 7]), Case({"rows": 2, "classes": 8})
    expected = oracle.expected(
        case, {"logits": logits, "target": torch.tensor([0, 0]), "output.grad": torch.tensor(1.0)}
    )
    for scales, passes in [([0, 1], True), ([1, 1.001], False)]:
        got = expected.native["logits.grad"] * torch.tensor(scales)[:, None]
        assert oracle.compare(got, "logits.grad", expected).passed == passes


@pytest.mark.parametrize("whose", ["pytorch", "candidate"])
def test_without_float64_a_cancelled_rows_remainder_passes_and_a_small_rows_error_does_not(whose):
    """The first query has one key, so its gradient is 0, or what a sum in float32 leaves."""
    oracle = oracle_of(read_op(CASES.parents[1] / "ops/attention_prefill"))
    case = Case({"batch": 1, "heads": 2, "kv_heads": 2, "length": 64, "size": 64, "strides": 0})
    tensors = oracle.inputs(case, 0)
    tensors["output.grad"][:, :, 9] /= 100
    expected = oracle.expected(case, tensors, exact=False)
    native = expected.native["q.grad"]
    native[:, :, 0] = 0
    got = native.clone()
    (native if whose == "pytorch" else got)[:, :, 0] = 2e-7
    assert expected.exact is None and oracle.compare(got, "q.grad", expected).passed
    got[:, :, 9] *= 1.2
    assert not oracle.compare(got, "q.grad", expected).passed


@pytest.mark.parametrize(("noise", "passes"), [(0, True), (0.05, False)])
def test_without_float64_a_gradient_may_differ_from_pytorchs_as_that_does_from_itself(noise, passes):
    """Here PyTorch's is off by several roundings, so the right one is far from it."""
    reference = "def run(a, b):\n    return (a * 9.3 - a * 8.3) * b\n"
    op = read_op(CASES / "gate").model_copy(update={"reference": reference})
    op = op.model_copy(update={"spec_text": op.spec_text.replace("float32", "float16")})
    oracle, case = oracle_of(op), Case({"count": 4096})
    expected = oracle.expected(case, tensors := oracle.inputs(case, 0), exact=False)
    got = tensors["output.grad"] * tensors["b"] * (1 + noise)
    assert not Oracle.compare(oracle, got, "a.grad", expected).passed
    assert oracle.compare(got, "a.grad", expected).passed == passes


def test_a_result_is_judged_against_its_terms_where_pytorch_has_rows_far_off():
    """With one value all over `down`, an output is a multiple of its hidden row's sum, which may be near 0."""
    oracle = oracle_of(read_op(CASES.parents[1] / "ops/gated_mlp"))
    case = Case({"M": 4096, "N": 128, "K": 128}, "offset", "down")
    expected = oracle.expected(case, oracle.inputs(case, 0))
    x, gate, up, down = (expected.tensors[name] for name in ("x", "gate", "up", "down"))
    fused = (torch.nn.functional.silu((x @ gate.T).float()) * (x @ up.T)).bfloat16() @ down.T
    assert not Oracle.compare(oracle, fused, "output", expected).passed
    assert oracle.compare(fused, "output", expected).passed
    assert not oracle.compare(fused * 1.1, "output", expected).passed


def test_a_result_that_pytorch_has_right_gets_nothing_for_terms_that_cancel():
    op = read_op(CASES / "gate").model_copy(update={"reference": "def run(a, b):\n    return (a - a.mean()) * b\n"})
    oracle, case = oracle_of(op), Case({"count": 4096}, "offset", "a")
    expected = oracle.expected(case, oracle.inputs(case, 0))
    assert not oracle.compare(expected.native["output"] * 1.01, "output", expected).passed
    assert oracle.cancelled_terms(expected)["output"].all()


def out_of_memory(*args, **kwargs):
    raise torch.OutOfMemoryError


@pytest.mark.parametrize("fits", [True, False])
@pytest.mark.parametrize(("scale", "passes"), [(1, True), (1.2, False)])
def test_where_pytorch_itself_is_far_off_a_gradient_may_follow_it_within_roundings(scale, passes, fits, monkeypatch):
    """Huge logits in bfloat16 have another largest one than in float64. Here the incoming gradient is applied last."""
    if not fits:
        monkeypatch.setattr(Jitter, "__torch_dispatch__", out_of_memory)
    oracle = oracle_of(read_op(CASES.parents[1] / "ops/linear_loss"))
    case = Case({"T": 256, "V": 2000, "H": 128, "ignore_index": -100, "reduction": "sum"}, "huge", "x")
    tensors = oracle.inputs(case, 0) | {"loss.grad": torch.tensor(0.7)}
    got = oracle.native(case, tensors | {"loss.grad": torch.tensor(1.0)})["x.grad"] * (0.7 * scale)
    assert oracle.compare(got, "x.grad", oracle.expected(case, tensors)).passed == passes


@pytest.mark.parametrize(("size", "off", "passes"), [(1e4, 100, True), (1e4, 1000, False), (1, 0.03, False)])
def test_in_such_a_row_so_may_an_element_that_pytorch_has_right_by_chance(size, off, passes):
    right = torch.tensor([[0.0] + [1, -1] * 4], dtype=torch.float64)
    got = (native := (right * size).bfloat16()).clone()
    got[0, 0] = off
    assert compare(got, right, native, floor=torch.zeros(1, 1)).passed == passes


class Sine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a)
        return a.sin() + b


@pytest.mark.parametrize("last", [lambda a, b: a.sin() + b, Sine.apply], ids=["pytorch", "function"])
def test_the_graph_that_is_measured_holds_only_what_was_saved(last):
    seen = []

    def run(a, b):
        seen.extend(weakref.ref(each.untyped_storage()) for each in (a, b))
        return last(a, b)

    both = WithBackward(run, ["a", "b"], ["output"], ["a", "b"], ["output"])
    graph = both(*torch.ones(3, 4), SAVING)
    assert graph and [each() is not None for each in seen] == [True, False]


def test_every_stock_op_for_training_has_cases_that_its_reference_takes():
    for op in (op for op in map(read_op, CASES.parents[1].glob("ops/*/")) if op.spec.gradients):
        spec = as_judged(op.for_training, CPU).spec
        assert all(spec.input_bytes(case.point) for case in cases(spec, seed=0, gpu=False))


def test_a_backward_may_hand_on_its_incoming_gradient(executor):
    op = read_op(CASES / "gate").model_copy(update={"reference": "def run(a, b):\n    return a + b\n"})
    changes = {"x * tl.sigmoid(x) * y": "x + y", "return da, db": "return given, given"}
    assert (found := judge(executor, op.for_training, source("gate", changes))).status == "passed", found.reason


@pytest.mark.parametrize(
    "changes",
    [
        {"ctx.save_for_backward(a, b)": "ctx.kept = a, b", "ctx.saved_tensors": "ctx.kept"},
        {"        return out\n": "        ctx.first = float(a[0])\n        return out\n"},
    ],
)
def test_one_that_only_eager_calls_can_run_has_that_limit(executor, changes):
    found = judge(executor, read_op(CASES / "gate").for_training, source("gate", changes), probe=True)
    assert found.status == "passed" and "no_compile" in found.limits, found.reason


@pytest.mark.gpu
def test_a_backward_that_sums_with_atomics_is_nondeterministic(executor):
    changes = {
        "range(0, rows, 64)": "range(tl.program_id(0) * 64, rows, 64 * tl.num_programs(0))",
        "tl.store(d_gain + column, total,": "tl.atomic_add(d_gain + column, total,",
        "backward[(1,)]": "backward[(64,)]",
        "torch.empty_like(gain)": "torch.zeros_like(gain)",
    }
    op = read_op(CASES / "add_norm")
    op = op.model_copy(update={"spec_text": op.spec_text.replace("bfloat16", "float32")})
    found = judge(executor, op, source("add_norm", changes), probe=True)
    assert found.status == "passed" and "nondeterministic" in found.limits, found.reason


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ('["logits"]', '["target"]', "needs floats"),
        ('["logits"]', '["logit"]', "must name tensor arguments"),
        ('"float32" }', '"float32", in_place = true }', "in_place"),
        ("classes = 50", "classes = 50\n[[training.workloads]]\nrows = 8", "no value for the axis classes"),
        ("classes = 50", 'classes = 50\n[training]\nonly = "yes"', "true or false"),
    ],
)
def test_gradients_that_can_not_be_are_refused(tmp_path, old, new, said):
    (folder := tmp_path / "loss").mkdir()
    (folder / "spec.toml").write_text((CASES / "mean_loss/spec.toml").read_text().replace(old, new))
    (folder / "reference.py").write_text((CASES / "mean_loss/reference.py").read_text())
    with pytest.raises(InputError, match=said):
        read_op(folder)
