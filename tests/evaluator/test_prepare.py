"""A candidate that packs constant weights once: what is checked, and what is timed."""

import pytest
from judging import SAMPLES, example_job, replaced

from evaluator import Contest, InputError, read_op

STACK = "    return torch.stack([gain, bias], dim=1)\n"
ALLOCATE = "    out = torch.empty_like(x)\n"


def affine(edits=None, **settings):
    return example_job("prepared.py", "affine", edits, **settings)


@pytest.mark.parametrize(
    "edits",
    [
        {},
        {STACK: "    return torch.stack([gain * 1, bias.neg().neg()], dim=1)\n"},
        {STACK: "    return gain, torch.stack([gain, bias], dim=1), bias[:1]\n", "(x, prepared,": "(x, prepared[1],"},
    ],
    ids=["the prompt's example", "with PyTorch's arithmetic", "a tuple"],
)
def test_a_right_one_passes(executor, edits):
    found = executor.evaluate(affine(edits, diagnose=True))
    assert found.status == "passed" and found.compiled, found.reason


@pytest.mark.parametrize(
    ("edits", "status", "said"),
    [
        ({"[gain, bias], dim": "[bias, gain], dim"}, "wrong", "expected"),
        ({STACK: "    return torch.stack([gain, bias], dim=1).half().float()\n"}, "wrong", "expected"),
        ({STACK: "    return gain.shape[0]\n"}, "crashed", "a tensor or a tuple of tensors, not int"),
        ({STACK: "    return gain.view(7, -1, 5)\n"}, "crashed", "kernel.py:7"),
        (
            {STACK: "    pairs = torch.stack([gain, bias], dim=1)\n    gain.zero_()\n    return pairs\n"},
            "rule_broken",
            "input gain was changed",
        ),
        (
            {"    return out\n": "    prepared.zero_()\n    return out\n"},
            "rule_broken",
            "wrote to what prepare returned",
        ),
        ({ALLOCATE: ALLOCATE + "    prepared = prepared * 1\n"}, "rule_broken", "does arithmetic"),
        (
            {STACK: "    return vars(run).setdefault(id(gain), (gain, torch.stack([gain, bias], dim=1)))[1]\n"},
            "wrong",
            "called again on the same tensors",
        ),
    ],
    ids=["order", "precision", "no tensor", "raises", "spoils a weight", "writes to it", "cheats in run", "keeps it"],
)
def test_a_wrong_one_is_refused(executor, edits, status, said):
    found = executor.evaluate(affine(edits))
    assert found.status == status and said in found.reason, found.reason


def test_prepare_is_an_ordinary_name_where_the_spec_has_no_constants(executor):
    job = affine({"gain, bias, prepared):\n": "gain, bias):\n    prepared = prepare(gain, bias)\n"})
    op = job.op.model_copy(update={"spec_text": job.op.spec_text.replace(", constant = true", "")})
    assert executor.evaluate(job.model_copy(update={"op": op})).status == "passed"


@pytest.mark.parametrize(
    ("edits", "said"),
    [
        ({'"N"], dtype = "float32" }': '"N"], dtype = "float32", constant = true }'}, "nothing to time"),
        ({"constant = true": "constant = true, in_place = true"}, "written in place can't be `constant`"),
    ],
)
def test_a_spec_must_leave_something_to_time_and_not_write_a_constant(edits, said):
    op = read_op(SAMPLES / "affine")
    with pytest.raises(InputError, match=said):
        _ = op.model_copy(update={"spec_text": replaced(op.spec_text, edits)}).spec


@pytest.mark.gpu
def test_packing_is_not_timed_and_its_memory_is_recorded(executor):
    job = affine({STACK: "    torch.cuda._sleep(2_000_000)\n" + STACK}, probe=True, sanitize=True)
    found = executor.evaluate(job.model_copy(update={"contests": [Contest(point=job.op.spec.points[0])]}))
    (timing,) = found.timings
    assert timing.candidate_times.launches == 1 and timing.prepared_bytes == 1024 * 2 * 4
    assert "no_graph" not in found.limits and set(found.sanitizers.values()) <= {"passed", "not installed"}
