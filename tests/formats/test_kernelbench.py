"""KernelBench problems and their ModelNew."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from data_sets import SAMPLES, add, judge, save
from workspaces import ROOT

from agent.formats.kernelbench import from_model_new, to_model_new
from agent.formats.submissions import read_proposal
from evaluator import InputError, candidate_from, read_op
from evaluator.runtime.load import load

PROBLEM, MODEL_NEW = ((SAMPLES / name).read_text() for name in ("problem.py", "model_new.py"))


@pytest.fixture(scope="module")
def op(executor):
    return add(SAMPLES / "problem.py", executor).op


def edited(tmp_path, executor, edits, **options):
    text = PROBLEM
    for old, new in edits.items():
        assert old in text
        text = text.replace(old, new)
    return add(save(tmp_path / "level2" / "7_Some_Problem_.py", text), executor, **options)


def test_weights_become_arguments_and_the_batch_an_axis(op):
    assert list(op.spec.args) == ["x", "scale", "linear_weight", "linear_bias"]
    assert op.spec.args["x"].shape == ["batch_size", 24] and op.spec.points == [{"batch_size": 4096}]
    assert op.spec.allow == ["matmul"]


def test_a_model_new_is_judged_and_may_not_ignore_a_weight_that_starts_as_ones(tmp_path, executor, op):
    assert (found := judge(SAMPLES / "model_new.py", op, executor)).status == "passed", found.reason
    ignoring = MODEL_NEW.replace(" * tl.load(scale + at % WIDTH)", "")
    assert judge(save(tmp_path / "new.py", ignoring), op, executor).status == "wrong"
    fewer = MODEL_NEW.replace("nn.Linear(features, outputs)", "nn.Linear(features, outputs, bias=False)")
    assert "must match Model's" in judge(save(tmp_path / "new.py", fewer), op, executor).reason
    with pytest.raises(InputError, match="rope was not added from a KernelBench problem"):
        read_proposal(SAMPLES / "model_new.py", "test", read_op(ROOT / "ops/rope"), executor)


def test_threads_that_call_a_model_new_each_get_their_own_weights(tmp_path, op):
    slow = MODEL_NEW.partition("        y = self.fc")[0] + "        time.sleep(0.05)\n        return self.gain * 1\n"
    (candidate := from_model_new(f"import time\n{slow}", op)).write(tmp_path)
    run, width = load(tmp_path, candidate.entry), op.spec.args["scale"].shape[0]

    def call(number):
        weights = [torch.full(shape, float(number)) for shape in ([width], [width, 24], [width])]
        return run(torch.ones(1, 24), *weights).tolist()

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(call, range(4))) == [[number] * width for number in range(4)]


@pytest.mark.gpu
def test_a_model_new_that_builds_its_cuda_inline(executor, op):
    assert (found := judge(SAMPLES / "model_new_inline.py", op, executor)).status == "passed", found.reason


@pytest.mark.parametrize("imports", ["", "import launch\n"])
def test_any_candidate_is_exported_as_a_model_new(tmp_path, executor, op, imports):
    kernel = imports + MODEL_NEW.partition("class ModelNew")[0]
    kernel += "def run(x, scale, weight, bias):\n    y = torch.addmm(bias, x, weight.T)\n"
    kernel += "    finish[(triton.cdiv(y.numel(), 1024),)](y, scale, y.numel(), y.shape[1])\n    return y\n"
    exported = save(tmp_path / "new.py", to_model_new(candidate_from({"kernel.py": kernel}), op))
    assert (found := judge(exported, op, executor)).status == "passed", found.reason


def test_sizes_are_cut_to_the_card_only_when_asked(tmp_path, executor):
    vast = {"batch_size = 4096": "batch_size = 2**32"}
    assert edited(tmp_path, executor, vast).op.spec.points == [{"batch_size": 2**32}]
    fitted = edited(tmp_path, executor, vast, fit=True)
    assert fitted.op.name == "level2_7_some_problem" and "batch_size was cut" in fitted.notes[0]
    assert 2**30 < fitted.op.spec.input_bytes(fitted.op.spec.points[0]) < executor.machine().memory_bytes / 16


def test_a_convolution_gets_its_least_size_and_is_its_own_to_write(tmp_path, executor):
    edits = {
        "nn.Linear(features, outputs)": "nn.Conv1d(features, outputs, 5)",
        "torch.relu(self.linear(x) * self.scale)": "self.linear(x)",
        "batch_size = 4096": "batch_size, length = 8, 99",
        "torch.rand(batch_size, features)": "torch.rand(batch_size, features, length).tril()",
    }
    spec = edited(tmp_path, executor, edits).op.spec
    assert (spec.free["length"].min, spec.allow, spec.args["x"].as_built) == (5, [], True)
    assert spec.tf32


@pytest.mark.parametrize(
    ("edits", "said"),
    [
        ({"torch.relu(": "nn.functional.dropout("}, "is random"),
        ({"[features, outputs]": "[features]"}, r"Problem_.py does not run without values: TypeError"),
        ({"class Model(": "class Model(:"}, r"Problem_.py:5: "),
    ],
)
def test_a_problem_that_cannot_be_an_op_is_refused_with_the_cause(tmp_path, executor, edits, said):
    with pytest.raises(InputError, match=said):
        edited(tmp_path, executor, edits)
