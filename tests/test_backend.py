"""The backend of torch.compile, with this repository's library, on transformers' own models."""

import contextlib
import copy
import json
import shutil
import subprocess
import sys
from collections import Counter

import pytest
import tiny_models
import torch
import transformers
from kernelyard.backend import explain
from torch._dynamo.utils import counters
from torch.utils.flop_counter import FlopCounterMode
from workspaces import ROOT, environment, make_workspace, submit, write

from evaluator.runtime.backend import put_in
from evaluator.runtime.choosing import choose, graph_key
from evaluator.runtime.graphs import GraphTrace
from evaluator.runtime.host_time import arithmetic, operations
from ops.norm_linear import reference as norm_linear

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ALWAYS = {"kernelyard.always": True}
DECODING = {"norm_qkv": 2, "attention_decode": 2, "linear_residual": 4, "norm_swiglu": 2, "norm_linear": 1}


@pytest.fixture(autouse=True)
def afresh():
    torch.compiler.reset()
    with torch.no_grad():
        yield


def rewritten(model, **settings):
    """With the ops put in and no Inductor after, which takes long. Also a count of each graph's ops."""
    graphs = []

    def backend(module, inputs):
        graphs.append(Counter(each.op.name for each in put_in(module, ROOT / "kernels", always=True).matches))
        return torch._dynamo.lookup_backend("aot_eager")(module, inputs)

    return torch.compile(model, backend=backend, **settings), graphs


@contextlib.contextmanager
def ops_called():
    called = Counter()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as trace:
        yield called
    names = (event.name.partition("kernelyard_backend::")[2] for event in trace.events())
    called.update(op for name in names for op in DECODING | {"gemm_swiglu": 0} if name.startswith(f"{op}_"))


def assert_close(ours, theirs):
    assert (ours.float() - theirs.float()).norm() < 0.03 * theirs.float().norm()


def model_and_tokens(name="llama", dtype=torch.bfloat16):
    return tiny_models.build(name, dtype, DEVICE), tiny_models.inputs(name, device=DEVICE)


@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3"])
def test_a_decode_step_is_five_ops_a_layer_and_leaves_the_cache_as_the_model_does(name):
    model, tokens = model_and_tokens(name)
    compiled, graphs = rewritten(model)
    ours, theirs = (tiny_models.filled_cache(model, tokens) for _ in range(2))
    for token in tokens[:, :3].T.contiguous():
        assert_close(
            *(each(token[:, None], past_key_values=cache).logits for each, cache in [(compiled, ours), (model, theirs)])
        )
    assert graphs == [DECODING]
    for one, other in zip(ours.layers, theirs.layers, strict=True):
        assert one.cumulative_length == other.cumulative_length == 23
        assert_close(one.keys[:, :, 20:], other.keys[:, :, 20:])
        assert_close(one.values[:, :, 20:], other.values[:, :, 20:])


def test_padding_masks_and_hooks_keep_working():
    model, tokens = model_and_tokens("qwen3")
    mask = torch.arange(20, device=DEVICE) >= torch.tensor([[0], [3], [5]], device=DEVICE)
    model.model.layers[0].mlp.up_proj.register_forward_hook(lambda module, args, result: result + 1)
    compiled, graphs = rewritten(model)
    assert_close(*(each(tokens, attention_mask=mask.long()).logits[mask] for each in (compiled, model)))
    assert graphs == [{"attention_masked": 2, "qk_rope": 2, "residual_norm": 4, "gemm_swiglu": 1}]


def test_one_graph_serves_all_sizes():
    model, _ = model_and_tokens()
    compiled, graphs = rewritten(model, dynamic=True)
    counts = []  # Dynamo may start the first again, to fix a float
    for batch, length in [(3, 20), (5, 33), (2, 47)]:
        tokens = tiny_models.inputs("llama", batch, length, DEVICE)
        assert_close(*(each(tokens, use_cache=False).logits for each in (compiled, model)))
        counts.append(len(graphs))
    assert len(set(counts)) == 1 and graphs[-1]["gemm_swiglu"] == graphs[-1]["attention_masked"] == 2


def test_a_size_past_an_ops_bounds_gets_a_graph_without_it():
    def layer(x, weight, residual):
        return residual + x @ weight.T

    compiled, graphs = rewritten(layer, dynamic=True)
    weight = torch.nn.Parameter(torch.randn(256, 512, device=DEVICE).bfloat16())
    for rows in (4, 9, 40):
        args = (
            torch.randn(rows, 512, device=DEVICE).bfloat16(),
            weight,
            torch.randn(rows, 256, device=DEVICE).bfloat16(),
        )
        assert_close(compiled(*args), layer(*args))
    assert graphs == [{"linear_residual": 1}, {}]


def test_autocasts_casts_go_in_front_of_the_op():
    model, tokens = model_and_tokens(dtype=torch.float32)
    compiled, graphs = rewritten(model)
    with torch.autocast(DEVICE, torch.bfloat16):
        ours, theirs = (each(tokens, use_cache=False).logits for each in (compiled, model))
    assert ours.dtype == theirs.dtype and graphs == [{"gemm_swiglu": 2, "attention_masked": 2}]
    assert_close(ours, theirs)


def test_each_side_of_a_graph_break_gets_its_ops():
    model, tokens = model_and_tokens()
    mlp = model.model.layers[0].mlp

    def broken(x):
        x = mlp(x)
        torch._dynamo.graph_break()
        return mlp(x)

    compiled, graphs = rewritten(broken)
    assert_close(compiled(x := model.model.embed_tokens(tokens)), broken(x))
    assert graphs == [{"gemm_swiglu": 1}] * 2


def test_a_step_that_needs_gradients_gets_only_ops_for_training():
    model, tokens = model_and_tokens()
    compiled, graphs = rewritten(twin := copy.deepcopy(model))
    with torch.enable_grad():
        for each in (compiled, model):
            each(tokens, labels=tokens, use_cache=False).loss.backward()
        assert "a gradient is needed" in str(explain(model, tokens))
    assert graphs[0]["gated_mlp_training"] == 2 and all(op.endswith("_training") for each in graphs for op in each)
    assert_close(twin.lm_head.weight.grad, model.lm_head.weight.grad)


def test_by_its_name_through_inductor_and_its_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    model, tokens = model_and_tokens()
    for hits in (0, 1):
        torch.compiler.reset()
        counters.clear()
        compiled = torch.compile(model, backend="kernelyard", fullgraph=True, options=ALWAYS)
        caches = [tiny_models.filled_cache(model, tokens) for _ in range(2)]
        compiled(tokens[:, :1].contiguous(), past_key_values=caches[0])
        model(tokens[:, :1], past_key_values=caches[1])
        with ops_called() as called:
            ours = compiled(tokens[:, 1:2].contiguous(), past_key_values=caches[0]).logits
        assert_close(ours, model(tokens[:, 1:2], past_key_values=caches[1]).logits)
        assert called == DECODING and counters["inductor"]["fxgraph_cache_hit"] == hits


@pytest.mark.no_gpu
def test_without_a_gpu_it_is_inductor():
    model, tokens = model_and_tokens()
    mlp, x = model.model.layers[0].mlp, model.model.embed_tokens(tokens)
    compiled = torch.compile(mlp, backend="kernelyard", mode="reduce-overhead")
    with ops_called() as called:
        ours = compiled(x)
    assert not called and torch.equal(ours, torch.compile(mlp)(x))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kernelyard.without": ["gem_swiglu"]}, "no op of this library"),
        ({"max_autotone": True}, "Unexpected optimization"),
    ],
)
def test_a_misspelt_option_is_refused(options, message):
    with pytest.raises(Exception, match=message):
        torch.compile(torch.sin, backend="kernelyard", options=options)(torch.ones(2))


@pytest.mark.gpu
def test_a_decode_step_is_one_cuda_graph():
    model, tokens = model_and_tokens()
    counters.clear()
    compiled = torch.compile(model, backend="kernelyard", mode="reduce-overhead")
    ours, theirs = (tiny_models.filled_cache(model, tokens, 1024) for _ in range(2))
    for token in tokens[:, :6].T.contiguous():
        with ops_called() as called:
            logits = compiled(token[:, None].clone(), past_key_values=ours).logits
        assert_close(logits, model(token[:, None], past_key_values=theirs).logits)
    assert not called and not counters["inductor"]["cudagraph_skips"]
    assert explain(model, tokens[:, :1], past_key_values=ours).replaced["attention_decode"] == 2


def test_greedy_tokens_of_a_pretrained_model_through_transformers_compile_config():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).to(DEVICE)
    except OSError:
        pytest.skip(f"{name} can't be downloaded here")
    prompts = ["1, 2, 3, 4, 5, 6,", "Monday, Tuesday, Wednesday,"]
    given = tokenizer(prompts, padding=True, return_tensors="pt").to(DEVICE)
    how = {"max_new_tokens": 6, "do_sample": False, "cache_implementation": "static"}
    config = transformers.CompileConfig(backend="kernelyard", mode=None, options=ALWAYS)
    config._compile_all_devices = True
    theirs = model.generate(**given, **how, disable_compile=True)
    model.generate(**given, **how, compile_config=config)
    with ops_called() as called:
        ours = model.generate(**given, **how, compile_config=config)
    assert tokenizer.batch_decode(ours) == tokenizer.batch_decode(theirs) and "Friday" in tokenizer.decode(ours[1])
    assert called["attention_decode"] == called["norm_swiglu"] == 5 * model.config.num_hidden_layers


def test_explain_says_what_goes_in_and_why_the_rest_does_not():
    model, tokens = model_and_tokens("gemma")
    found = explain(model, tokens[:, :1], past_key_values=tiny_models.filled_cache(model, tokens, 1024))
    assert found.replaced["attention_decode"] == 2 and "norm_qkv" not in found.replaced
    assert "norm_qkv is left out at" in str(found) and "gain is float32" in str(found)
    assert "M=60 is outside the spec" in str(explain(model_and_tokens()[0], tokens))


def test_explain_takes_a_model_without_weights():
    with torch.device("meta"), torch.enable_grad():
        model, tokens = tiny_models.build("llama", torch.bfloat16, "meta").train(), torch.zeros(2, 12, dtype=torch.long)
        assert explain(tiny_models.loss, model, tokens).graphs == 1


@pytest.mark.parametrize(("batch", "dynamic"), [(1, False), (2, True), (4, False)])
def test_a_training_step_gets_only_the_ops_whose_time_on_the_host_it_hides(tmp_path, batch, dynamic):
    """Unless it is a CUDA graph, or `agent optimize` has timed it at no larger a size."""
    config, traces = transformers.LlamaConfig(hidden_size=2048, intermediate_size=8192, num_hidden_layers=2), []
    with torch.device("meta"), torch.enable_grad():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        torch._dynamo.mark_dynamic(tokens := torch.zeros(batch, 2048, dtype=torch.long), [0] * dynamic)
        torch.compile(tiny_models.loss, backend=lambda module, _: traces.append(GraphTrace(module.graph)) or module)(
            model, tokens
        )

    def chosen(library=ROOT / "kernels", **how):
        return {each.op.name.removesuffix("_training") for each in choose(*traces, library, "sm_90", **how).matches}

    every = chosen(graphed=True)
    assert every >= {"linear_loss", "gated_mlp", "residual_norm"}
    assert chosen() == every if batch == 4 else "linear_loss" in chosen() and "residual_norm" not in chosen()
    shutil.copytree(ROOT / "kernels", library := tmp_path / "kernels")
    for timed, expected in [(operations(*traces), every), (2 * operations(*traces), chosen()), (None, chosen())]:
        note = json.dumps({"left_out": {}, "operations": timed})
        write(library / f"_steps/{graph_key(*traces)}-sm_90-1.json", note)
        assert chosen(library) == expected


@pytest.mark.parametrize(
    "call",
    [
        lambda x: torch.nn.functional.interpolate(x, scale_factor=2, mode="bilinear"),
        lambda x: torch.conv2d(x, x),
        lambda x: torch.conv_transpose2d(x, x, stride=2),
        lambda x: x @ x,
    ],
)
def test_a_calls_arithmetic_is_counted_as_pytorch_counts_it(call):
    traces, x = [], torch.randn(4, 4, 5, 5)
    torch.compile(call, backend=lambda module, _: traces.append(GraphTrace(module.graph)) or module)(x)
    with FlopCounterMode(display=False) as counter:
        call(x)
    assert sum(arithmetic(each, int) for each in traces[0].calls) == counter.get_total_flops()


def test_the_compiler_can_be_reset_before_inductor_is_loaded():
    use = """
import torch
torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
torch.compiler.reset()
torch.compile(lambda x: x, backend="kernelyard")
torch.compiler.reset()
"""
    subprocess.run([sys.executable, "-c", use], env=environment(), check=True)


def test_a_workspaces_wheel_needs_nothing_of_the_tool_and_sees_each_promotion(tmp_path):
    workspace, site = make_workspace(tmp_path / "acme"), tmp_path / "site"
    submit(workspace, 9, op="gemm_swiglu")  # torch.compile is said to take 8
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-build-isolation", "--target", site]
    subprocess.run([*pip, workspace.root], check=True)
    submit(workspace, 4, op="gemm_swiglu")
    shutil.copytree(workspace.kernels("gemm_swiglu"), tmp_path / "later")
    use = """
import shutil, sys, torch
from acme_kernels.backend import explain
def mlp(x, gate, up):
    return torch.nn.functional.silu(x @ gate.T) * (x @ up.T)
args = [torch.randn(rows, 2048).bfloat16() for rows in (16, 8192, 8192)]
assert "0.89x the speed of torch.compile" in str(explain(mlp, *args))
shutil.copytree("later", "site/acme_kernels/gemm_swiglu", dirs_exist_ok=True)
assert explain(mlp, *args).replaced == {"gemm_swiglu": 1}
assert torch._dynamo.lookup_backend("acme_kernels").__module__.startswith("acme_kernels.")
assert not {"agent", "evaluator", "kernelyard"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", use], cwd=tmp_path, env=environment(PYTHONPATH=str(site)), check=True)


def test_an_op_that_first_comes_at_the_end_of_a_deep_model_compiles():
    """Inductor 2.11 would not finish this one with an implicit fallback."""

    def deep(x, weight, gain):
        for _ in range(48):
            x = x + x @ weight.T
        return norm_linear.run(x, gain, weight, 1e-5)

    args = [torch.randn(shape, device=DEVICE).bfloat16() for shape in [(1, 256), (256, 256), (256,)]]
    args[1] /= 256
    with torch._inductor.config.patch(implicit_fallbacks=False, force_disable_caches=True):
        assert_close(torch.compile(deep, backend="kernelyard", options=ALWAYS)(*args), deep(*args))
