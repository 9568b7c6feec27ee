"""`agent optimize`: its plans of transformers' models, the search, and the whole step's verdict."""

import json
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import tiny_models
import torch
from workspaces import KERNEL, agent, git, lines, make_workspace, reply, submit, write

from agent.authoring.plans import adopt_sizes
from agent.history.steps import StepRecord, read_steps
from agent.library.scripts import Script
from agent.library.steps import try_steps, unhelpful
from agent.report.steps import graph_lines, outcome_page
from evaluator import GraphTrial, Planned, TrialOrder
from evaluator.runtime.backend import put_in

SERVE = Path(__file__).with_name("serve.py")
SMALL = """
import sys, torch
from torch import nn

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(32), nn.Linear(32, 64), nn.Linear(64, 32)

    def forward(self, x):
        return self.norm(x + self.down(torch.relu(self.up(x))))

torch.manual_seed(0)
model = nn.Sequential(Block(), Block())
print("mine", sys.argv[1:])
with torch.no_grad():
    for rows in (40, 40, 70):
        model(torch.randn(rows, 32))
"""


@pytest.fixture
def workspace(tmp_path):
    """Without the stock ops that were planned from such models, whose names are wanted."""
    torch.compiler.reset()
    workspace = make_workspace(tmp_path / "acme")
    git(workspace.root, "rm", "-rq", "ops/vit_*", "ops/qwen3moe_*")
    git(workspace.root, "commit", "-qm", "Remove ops")
    return workspace


def planned(run, workspace, *args):
    return {each["op"]: each for each in lines(run(workspace.root, "optimize", "--plan", "--json", *args))}


@pytest.mark.no_gpu
@pytest.mark.parametrize(
    ("name", "how", "wanted"),
    [
        ("llama", "loss", {"gemm_swiglu": 2, "qk_rope": 2, "residual_norm": 4, "llama_linear_loss": 1}),
        ("qwen3", "compiled", {"gemm_swiglu": 2, "qk_rope": 2, "qwen3_projections": 2}),
        ("gpt2", "eager", {"gpt2_linear_tanh": 2, "gpt2_residual_norm_2": 4}),
        ("vit", "eager", {"vit_projections": 2, "vit_attention": 2, "vit_linear_gelu": 2, "vit_residual_norm": 4}),
        ("moe", "eager", {"qwen3moe_routing": 2, "qwen3moe_experts": 2}),
    ],
)
def test_what_is_planned_can_be_installed(workspace, warm_agent, name, how, wanted):
    plan = planned(warm_agent, workspace, SERVE, name, how)
    assert wanted.items() <= {op: each["places"] for op, each in plan.items()}.items()
    assert [each["gain"] for each in plan.values()] == sorted((each["gain"] for each in plan.values()), reverse=True)
    for op in plan:
        assert submit(workspace, 5, op=op).verdict == "WIN"
    model, given, put = tiny_models.build(name), tiny_models.inputs(name, 2, 31), Counter()

    def backend(module, inputs):
        put.update(each.op.name for each in put_in(module, workspace.root / "kernels", always=True).matches)
        return torch._dynamo.lookup_backend("aot_eager")(module, inputs)

    with torch.no_grad():
        more = {"labels": given} if how == "loss" else {}
        ours, theirs = (each(given, **more) for each in (torch.compile(model, backend=backend), model))
    assert put == {op: each["places"] for op, each in plan.items()}
    torch.testing.assert_close((ours.logits, ours.loss), (theirs.logits, theirs.loss))


@pytest.mark.no_gpu
def test_generate_is_planned_with_the_stock_ops_or_without(workspace, warm_agent):
    stock = planned(warm_agent, workspace, SERVE, "qwen3", "generate")
    assert {"norm_qkv", "attention_decode", "linear_residual", "norm_swiglu", "norm_linear"} <= stock.keys()
    assert "gated_mlp" not in stock  # it matches, and is for training only
    git(workspace.root, "rm", "-rq", "ops")
    git(workspace.root, "clean", "-fdq")
    own = {op: each["operations"] for op, each in planned(warm_agent, workspace, SERVE, "qwen3", "generate").items()}
    for op in ("norm_qkv", "attention_decode", "linear_residual", "norm_swiglu", "norm_linear"):
        assert stock[op]["operations"] in own.values(), op
    assert {"rsqrt", "cat", "index_copy_"} <= set(own["qwen3_rope"])


@pytest.mark.no_gpu
def test_a_training_script_gets_ops_with_gradients(workspace, warm_agent):
    said = warm_agent(workspace.root, "optimize", SERVE, "llama", "train", "--plan").stdout
    wanted = {"attention_prefill", "gated_mlp", "linear_loss", "qk_rope", "residual_norm", "step_projections"}
    assert wanted <= set(re.findall(r"(?m)^(\w+)_training ", said)), said
    assert re.search(r"The optimizer takes [\d.]+ ms a step, \d+% of", said)
    projections = workspace.op("step_projections_training").spec
    assert projections.gradients == list(projections.args)


@pytest.mark.no_gpu
def test_a_training_step_is_timed_and_compared_with_its_backward(workspace):
    loop = "optimizer = torch.optim.SGD(model.parameters(), 0.1)\nfor _ in range(2):\n"
    loop += "    model(torch.randn(40, 32)).square().sum().backward()\n    optimizer.step()\n"
    script = write(workspace.root / "train.py", SMALL.partition("with torch.no_grad")[0] + loop)
    record = try_steps(workspace, Script(script, []), TrialOrder(library=str(workspace.root / "kernels")), print)
    (graph,) = record.graphs
    assert graph.trains and 0 < graph.compiled.error < 1e-4 and record.optimizer.steps == 2
    (note,) = workspace.root.glob(f"kernels/_steps/{graph.key}-*.json")
    assert json.loads(note.read_text())["operations"] == graph.operations > 0
    assert "forward and backward" in (page := outcome_page(workspace, record)) and "The optimizer takes" in page


@pytest.mark.no_gpu
def test_dropout_is_left_and_named(workspace, warm_agent):
    said = warm_agent(workspace.root, "optimize", SERVE, "gpt2", "dropout", "--plan").stdout
    assert "Left to Inductor: dropout, at 5 places: it draws random numbers." in said


@pytest.mark.no_gpu
def test_joining_splitting_and_dropping(workspace, warm_agent):
    script, pair = write(workspace.root / "small.py", SMALL), "sequential_linear_relu,sequential_residual_norm"
    joined = planned(warm_agent, workspace, script, "--join", pair)
    assert [each["operations"] for each in joined.values()] == [["linear", "relu", "linear", "add", "layer_norm"]]
    parts = planned(warm_agent, workspace, script, "--split", *joined, "--drop", "sequential_relu")
    assert [each["operations"] for each in parts.values()] == [["add", "layer_norm"]]
    assert "no op 'nrom'" in warm_agent(workspace.root, "optimize", script, "--plan", "--drop", "nrom", expect=2).stderr


@pytest.mark.no_gpu
def test_the_search_goes_on_from_the_history(workspace):
    script = write(workspace.root / "small.py", SMALL)
    answer = write(workspace.root / "model.py", f"print({reply(KERNEL)!r})")
    command = ["optimize", script, "--model-command", f"{sys.executable} {answer}", "--iters", 1, "--size", 3]
    for iterations in (1, 2):
        done = agent(workspace.root, *command)
        assert "mine ['--size', '3']" in done.stderr and "Run this again on a GPU" in done.stdout
        assert (" new " in done.stdout) == (iterations == 1)
        assert len(list(workspace.root.glob("history/sequential_*/*.json"))) == iterations
    spec = workspace.op("sequential_linear_relu").spec
    assert spec.calls == {"batch=40": 4, "batch=70": 2}


@pytest.mark.parametrize("edit", ["", "# half done\n"])
def test_a_script_s_sizes_are_committed_without_the_user_s_edits(workspace, edit):
    path = workspace.root / "ops/softmax/spec.toml"
    write(path, edit + path.read_text())
    sizes = [{"rows": 7, "columns": 33, "T": "float32", "calls": 2}]
    plan = Planned(op="softmax", operations=[], places=1, microseconds=1, reach=1, workloads=sizes, covered=1)
    adopt_sizes(workspace, plan)
    assert path.read_text().startswith(edit) and "rows=7 columns=33 T=float32" in workspace.op("softmax").spec.calls
    assert "half done" not in git(workspace.root, "show", "HEAD:ops/softmax/spec.toml")
    assert bool(git(workspace.root, "status", "--short")) == bool(edit)


@pytest.mark.parametrize(
    ("text", "message"),
    [("raise SystemExit(4)", "ended with status 4"), ("import torch", "called no module"), (None, "does not exist")],
)
def test_a_script_that_gives_no_step(workspace, warm_agent, text, message):
    script = workspace.root / "mine.py" if text is None else write(workspace.root / "mine.py", text)
    assert message in warm_agent(workspace.root, "optimize", script, "--plan", expect=2).stderr


@pytest.mark.no_gpu
def test_an_op_that_slows_the_step_is_left_out_of_that_model(workspace, warm_agent):
    """On the CPU an op runs its reference, which this one's makes slow."""
    script = write(workspace.root / "small.py", SMALL.replace("(40, 40, 70)", "(40, 40)"))
    planned(warm_agent, workspace, script)
    reference = workspace.root / "ops/sequential_linear_relu/reference.py"
    write(
        reference,
        "import time\n" + reference.read_text().replace("    linear =", "    time.sleep(0.002)\n    linear ="),
    )
    submit(workspace, 5, op="sequential_linear_relu")
    order = TrialOrder(library=str(workspace.root / "kernels"), always=True)
    record = try_steps(workspace, Script(script, []), order, print)
    ((graph,), (left,)) = record.graphs, record.left_out
    assert (left.op, graph.calls, graph.places) == ("sequential_linear_relu", 2, {}) and graph.compiled.error < 1e-5
    assert read_steps(workspace) == [record] and not git(workspace.root, "status", "--short", "history", "kernels")
    assert "Nothing is gained" in outcome_page(workspace, record)
    warm_agent(workspace.root, "report", "--out", page := workspace.root / "report.html")
    assert "Left out: sequential_linear_relu" in page.read_text()
    check = "from kernels.backend import explain\nwith torch.no_grad(): print(explain(model, torch.randn(64, 32)))"
    said = printed(workspace, script.read_text() + check)
    assert "is no faster with it" in said
    submit(workspace, 3, op="sequential_linear_relu")
    assert "sequential_linear_relu is put in at 2 places" in printed(workspace, script.read_text() + check)


def printed(workspace, code):
    return subprocess.run(
        [sys.executable, "-c", code], cwd=workspace.root, capture_output=True, text=True, check=True
    ).stdout


@pytest.mark.parametrize(
    ("share", "mode", "told"), [(0.97, None, True), (0.5, None, False), (0.97, "reduce-overhead", False)]
)
def test_a_step_that_waits_for_the_host_is_sent_to_cuda_graphs(share, mode, told):
    graph = trial_of(0.01, norm=(1.1, 0.01)).model_copy(update={"host_share": share, "mode": mode})
    assert ("--mode reduce-overhead" in graph_lines(graph)[-1]) == told


def trial_of(error, **without):
    def variant(gain, error):
        return {
            "microseconds": 100 * gain,
            "error": error,
            "speedup": {"ratio": gain, "low": gain - 0.01, "high": gain + 0.01},
        }

    return GraphTrial(
        key="k",
        step="Model",
        inputs="1x1",
        mode="reduce-overhead",
        calls=1,
        places=dict.fromkeys(without, 1),
        seals=dict.fromkeys(without, "s"),
        compiled=variant(1.3, 0.02),
        optimized={"microseconds": 100, "error": error},
        without={op: variant(*each) for op, each in without.items()},
    )


def test_the_whole_step_decides_by_time_and_by_error():
    def out(graph):
        return [op for op, _ in unhelpful(graph)]

    assert out(trial_of(0.024, fast=(1.2, 0.02), also=(1.01, 0.02))) == []
    assert out(trial_of(0.024, fast=(1.2, 0.02), slow=(0.99, 0.02))) == ["slow"]
    assert out(trial_of(0.026, fast=(1.2, 0.026), rough=(1.1, 0.02))) == ["rough"]


def test_the_outcome_ends_with_the_line_to_add(workspace):
    record = StepRecord(
        script="serve.py", machine={"gpu": "H100", "arch": "sm_90"}, graphs=[trial_of(0.02, fast=(1.2, 0.02))]
    )
    page = outcome_page(workspace, record)
    assert "1.30x the speed" in page and page.endswith('backend="acme_kernels", mode="reduce-overhead")')
    project = workspace.root / "pyproject.toml"
    write(project, project.read_text().replace("torch_dynamo_backends", "other"))
    assert "from acme_kernels.backend import backend" in outcome_page(workspace, record)
