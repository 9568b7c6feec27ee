"""The backend in training steps, with the stock ops' starts. test_training.py runs this in a workspace."""

import copy
from collections import Counter
from pathlib import Path

import pytest
import tiny_models
import torch
import torch.distributed
from torch._dynamo.utils import counters
from training_launches import DEVICE, LAUNCHES

from kernels._runtime.backend import put_in
from kernels.backend import backend, explain
from kernels.qk_rope import qk_rope
from kernels.qk_rope.reference import run as qk_rope_reference

LAYERS = {"attention_prefill": 2, "qk_rope": 2, "gated_mlp": 2, "residual_norm": 4, "rms_norm": 1, "linear_loss": 1}


@pytest.fixture(autouse=True)
def afresh():
    torch.compiler.reset()
    LAUNCHES.clear()


def rewriting(put):
    """With no Inductor after, which takes long."""

    def rewrite(module, inputs):
        put.update(each.op.name.removesuffix("_training") for each in put_in(module, Path("kernels"), True).matches)
        return torch._dynamo.lookup_backend("aot_eager")(module, inputs)

    return rewrite


def gradients(model, step, batches=1):
    model.zero_grad()
    for batch in range(batches):
        step(model, tiny_models.inputs("llama", 2, 12, DEVICE).roll(batch)).backward()
    return {name: each.grad for name, each in model.named_parameters() if each.requires_grad}


def trained(model, step=tiny_models.loss, batches=1, **settings):
    """Each gradient must be as near to float32's as eager PyTorch's is. Returns the ops that were put in."""
    put = Counter()
    exact = gradients(copy.deepcopy(model).float(), tiny_models.loss, batches)
    eager = gradients(model, step, batches)
    ours = gradients(model, torch.compile(step, **settings or {"backend": rewriting(put)}), batches)
    for name, right in exact.items():
        assert (ours[name] - right).norm() < 1.5 * (eager[name] - right).norm(), name
    assert LAUNCHES
    return put


def build(name="llama", dtype=torch.bfloat16):
    return tiny_models.build(name, dtype, DEVICE).train()


@pytest.mark.parametrize("name", ["llama", "qwen3"])
def test_every_region_trains_and_gradients_accumulate(name):
    assert trained(build(name), batches=2) == LAYERS


def test_with_inductor():
    trained(build(), backend=backend, options={"kernelyard.always": True})


@pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")
def test_with_cuda_graphs():
    """The first call warms up, the second is captured, and the third is a replay."""
    model, options = build(), {"kernelyard.always": True, "triton.cudagraphs": True}
    step = torch.compile(tiny_models.loss, backend=backend, options=options)
    right = gradients(copy.deepcopy(model).float(), tiny_models.loss)
    counters.clear()
    for _ in range(3):
        LAUNCHES.clear()
        ours = gradients(model, step)
        assert all((ours[name] - each).norm() < 0.05 * each.norm() for name, each in right.items())
    assert not LAUNCHES and not counters["inductor"]["cudagraph_skips"]


def test_an_eager_call_has_the_references_strides(monkeypatch):
    if DEVICE == "cpu":  # its launcher asks
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    q, k, cos = (torch.randn(2, 5, *heads, 64, device=DEVICE).bfloat16() for heads in ([4], [2], []))
    ours, theirs = (op(q.requires_grad_(), k, cos, cos, None, None, 1e-6) for op in (qk_rope, qk_rope_reference))
    assert LAUNCHES and [each.stride() for each in ours] == [each.stride() for each in theirs]


def test_float32_weights_under_autocast():
    def step(model, tokens):
        with torch.autocast(DEVICE, torch.bfloat16):
            return tiny_models.loss(model, tokens)

    assert trained(build(dtype=torch.float32), step) == {"attention_prefill": 2, "gated_mlp": 2, "linear_loss": 1}


class Adapted(torch.nn.Module):
    """LoRA."""

    def __init__(self, base):
        super().__init__()
        like = {"bias": False, "dtype": base.weight.dtype, "device": DEVICE}
        self.base, self.down = base, torch.nn.Linear(base.in_features, 8, **like)
        self.up = torch.nn.Linear(8, base.out_features, **like)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def test_frozen_weights_with_adapters():
    model = build().requires_grad_(False)
    for attention in (layer.self_attn for layer in model.model.layers):
        attention.q_proj, attention.v_proj = Adapted(attention.q_proj), Adapted(attention.v_proj)
    assert trained(model) == Counter(LAYERS) - Counter(rms_norm=1)


def test_an_adapter_on_the_down_projection_leaves_gate_and_up():
    model = build()
    mlp = model.model.layers[0].mlp
    mlp.down_proj = Adapted(mlp.down_proj)
    assert trained(model) == LAYERS | {"gated_mlp": 1, "gemm_swiglu": 1}


def test_activation_checkpointing():
    model = build()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert trained(model) == LAYERS | {"residual_norm": 2, "rms_norm": 3}


def test_data_parallel(tmp_path):
    """Dynamo cuts the graph at each bucket, so that the reductions overlap the backward."""
    torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    model, put, tokens = build(), Counter(), tiny_models.inputs("llama", 2, 12, DEVICE)
    right = gradients(copy.deepcopy(model).float(), tiny_models.loss)
    parallel = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
    torch.compile(parallel, backend=rewriting(put))(tokens, labels=tokens, use_cache=False).loss.backward()
    torch.distributed.destroy_process_group()
    assert put["attention_prefill"] and put["residual_norm"] and LAUNCHES
    assert all((each.grad - right[name]).norm() < 0.05 * right[name].norm() for name, each in model.named_parameters())


@pytest.mark.parametrize("stop", [torch.Tensor.detach, lambda tensor: tensor.data], ids=["detach", "data"])
def test_a_gradient_that_the_model_stops_stays_stopped(stop):
    def norm(x, gain):
        wide = x.float()
        return gain * (wide * stop(torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6))).to(x.dtype)

    def layer(x, gain):
        return norm(stop(x) * 1, gain), norm(x, gain)

    x, gain = (torch.randn(shape, device=DEVICE).bfloat16().requires_grad_() for shape in [(5, 64), 64])
    compiled = torch.compile(layer, backend=rewriting(put := Counter()))
    ours, theirs = (torch.autograd.grad(sum(each(x, gain)).float().square().sum(), x)[0] for each in (compiled, layer))
    assert (ours - theirs).norm() < 0.02 * theirs.norm() and put["rms_norm"] <= 1


@pytest.mark.parametrize("mask", ["padding", "window"])
def test_a_mask_that_says_more_than_causal_stays(mask):
    def attend(q, allowed):
        at = torch.arange(8, device=DEVICE)
        causal = at[:, None] >= at
        more = allowed if mask == "padding" else at[:, None] - at < 3
        return [torch.nn.functional.scaled_dot_product_attention(q, q, q, each) for each in (causal, causal & more)]

    q = torch.randn(1, 2, 8, 16, device=DEVICE, requires_grad=True)
    assert explain(attend, q, torch.ones(8, dtype=torch.bool, device=DEVICE)).unmasked == 1
