"""An op from a function and its examples."""

import math
import textwrap
import tomllib

import pytest
from workspaces import KERNEL, agent, git, logged, make_workspace

from agent.authoring.functions import make_op, read_examples
from agent.formats.drafts import key_text, spec_toml, toml
from evaluator import InputError


@pytest.fixture
def added(tmp_path, executor):
    def add(source, *examples, function="f"):
        (tmp_path / "model.py").write_text("import torch\n" + textwrap.dedent(source))
        return make_op("mine", read_examples(f"{tmp_path / 'model.py'}::{function}", list(examples)), executor)

    return add


def test_a_function_becomes_an_op_that_is_judged_like_any_other(tmp_path, warm_agent):
    root, path = make_workspace(tmp_path / "acme").root, tmp_path / "my model.py"
    source = (
        "import torch\nimport not_installed\nGAIN = 2\n\ndef double(x):\n    return x * GAIN\n\nraise SystemExit(9)\n"
    )
    path.write_bytes(b"\xef\xbb\xbf" + source.replace("\n", "\r\n").encode())
    command = ["add", f"{path}::double", "--example", "torch.randn(8)", "--example", "x=torch.randn(900)"]
    assert "in float64 too" in agent(root, *command).stdout
    reference = "GAIN = 2\n\n\ndef double(x):\n    return x * GAIN\n\n\ndef run(x):\n    return double(x)\n"
    assert (root / "ops/double/reference.py").read_text() == reference
    assert git(root, "status", "--porcelain") == "?? ops/double/\n"
    (tmp_path / "right.py").write_text(KERNEL)
    (tmp_path / "wrong.py").write_text(KERNEL.replace("triton.cdiv(len(x), BLOCK)", "1"))
    warm_agent(root, "submit", "--op", "double", tmp_path / "right.py", tmp_path / "wrong.py", expect=1)
    assert [each["status"] for each in logged(root)] == ["passed", "wrong"]
    assert "--replace" in warm_agent(root, *command, expect=2).stderr
    assert "is no name" in warm_agent(root, *command, "--name", "../outside", expect=2).stderr


def test_axes_dtypes_scalars_constants_writes_and_results(added):
    found = added(
        '''
        def f(x, residual, weight, eps, *, mode):
            """Add, then "normalise"."""
            residual.add_(x)
            scale = torch.rsqrt(residual.float().square().mean(-1, keepdim=True) + eps)
            return (residual * scale * weight).to(x.dtype), residual, scale

        def examples():
            for rows, dtype, eps in [(4, torch.bfloat16, 1e-6), (300, torch.float16, 1e-5)]:
                x, weight = torch.randn(rows, 64, dtype=dtype), torch.randn(64)
                yield dict(x=x, residual=x + 1, weight=weight, eps=eps, mode="rms")
        '''
    )
    spec = found.op.spec
    assert spec.description == 'Add, then "normalise".'
    assert spec.points == [
        {"x_0": 4, "x_dtype": "bfloat16", "eps": 1e-6},
        {"x_0": 300, "x_dtype": "float16", "eps": 1e-5},
    ]
    assert spec.signature["args"]["residual"] == {"shape": ["x_0", 64], "dtype": "x_dtype", "in_place": True}
    assert spec.returns == ["output0", "residual", "output2"]
    assert found.op.reference.endswith("return f(x, residual, weight, eps, mode='rms')\n")
    assert "examples" not in found.op.reference and not found.test.weak_spec


def test_indices_stay_inside_the_dimension_that_they_index(added):
    found = added(
        "def f(logits, target): return torch.nn.functional.cross_entropy(logits, target, reduction='none')",
        "torch.randn(90, 50), torch.arange(90) % 50",
        "torch.randn(700, 200), torch.arange(700) % 200",
    )
    assert found.op.spec.args["target"].range == (0, "logits_1") and found.problem is None


def test_a_multiple_of_an_axis_and_an_int_that_is_one(added):
    found = added(
        "def run(x, gate, width): return x[:, :width] * x[:, width:] * gate",
        "torch.randn(5, 14), torch.randn(7), 7",
        "torch.randn(5, 60), torch.randn(30), 30",
        function="run",
    )
    assert found.op.spec.args["x"].shape == [5, "2 * width"] and found.problem is None


def test_a_function_that_needs_even_sizes_gets_them(added):
    found = added("def f(x): return x.view(-1, 2).sum(1)", "torch.randn(64)", "torch.randn(4096)")
    assert found.op.spec.free["x_0"].multiple_of == 2 and found.problem is None


def test_one_example_fixes_the_shapes_and_says_so(added):
    found = added("def f(x): return x.exp() if x.max().item() < 5 else x * 2", "torch.randn(3, 5)")
    assert "No size varies" in found.notes[0] and "reads tensors' values" in found.notes[1]
    assert len(found.op.spec.points) == 1 and found.problem is None


def test_a_spec_that_fails_its_test_or_is_weak_says_why(added):
    assert "IndexError" in added("def f(x): return x[200] * x", "torch.randn(512)", "torch.randn(1024)").problem
    assert "the unchanged input" in added("def f(x): return x.clone()", "torch.randn(9)").test.weak_spec


@pytest.mark.parametrize(
    ("source", "examples", "said"),
    [
        ("def f(x): return torch.nn.functional.dropout(x, 0.5)", ["torch.randn(99)"], "is random"),
        ("import random\ndef f(x): return x + random.uniform(1, 1e9)", ["torch.randn(9)"], "is random"),
        ("def f(x): return x[x > 0]", ["torch.randn(99)", "torch.randn(9)"], "depends on the values"),
        ("def f(x): return x", ["torch.randn(9)", "torch.randn(9, 9)"], "differ in the kind or rank of x"),
        ("def f(x): return {'y': x}", ["torch.randn(9)"], "returns a dict"),
        ("def f(x): return x[0]", ["[torch.randn(9)]"], "x is a list"),
        ("def f(*xs): return xs[0] + 1", ["torch.randn(9)"], "no fixed arguments"),
        ("def f(x): return x.abs()", ["torch.randn(9, dtype=torch.cfloat)"], "'complex64' is no dtype"),
        ("def f(x): return x @ x", ["torch.randn(2, 3)"], "the examples do not run: RuntimeError"),
        ("def f(x): return x", ["torch.randn(9"], "--example:1"),
        ("def f(x): return x", [], "needs example inputs"),
        ("def g(x): return x", ["torch.randn(9)"], "defines no `f`"),
    ],
)
def test_what_cannot_be_an_op_is_refused_with_the_cause(added, source, examples, said):
    with pytest.raises(InputError, match=said):
        added(source, *examples)


def test_a_spec_is_written_with_a_line_for_each_argument_and_each_workload_once():
    first, second = {"n": 8, "cap": math.inf}, {"n": 9, "recorded": {"x": "a.safetensors:x"}, "cap": 1.0}
    spec = {
        "workloads": [first, second, first],
        "args": {"x": {"shape": ("n",), "dtype": "float32"}},
        "axes": {"n": {"min": 1}},
        "dtypes": {},
        "returns": None,
        "description": 'A "red"\x1b[31m\nword',
    }
    assert spec_toml(spec).split("\n\n") == [
        'description = "A \\"red\\"\ufffd[31m\\nword"',
        "[axes]\nn = {min = 1}",
        '[args]\nx = {shape = ["n"], dtype = "float32"}',
        "[[workloads]]\nn = 8\ncap = inf",
        '[[workloads]]\nn = 9\nrecorded = {x = "a.safetensors:x"}\ncap = 1.0\n',
    ]
    assert "workloads" not in tomllib.loads(spec_toml(spec | {"workloads": []}))


@pytest.mark.parametrize("item", [math.nan, -math.inf, 1e-5, True, "\\", [{"a.b": {"": 1}}], {}])
def test_a_key_and_a_value_are_read_back(item):
    assert repr(tomllib.loads(f"{key_text('a.b')} = {toml(item)}")) == repr({"a.b": item})
