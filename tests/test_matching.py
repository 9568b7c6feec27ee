"""An op goes in only where the graph does exactly what its reference does, and the graph then does what it did."""

import math
import random
from collections import Counter

import pytest
import torch
from kernelyard.backend import explain
from torch._inductor.utils import run_and_get_code
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import linear, scaled_dot_product_attention, silu
from workspaces import ROOT

from evaluator.runtime.backend import put_in
from evaluator.runtime.tracing import FunctionTrace
from ops.attention_decode import reference as decoding
from ops.rope_neox import reference as rope_neox


def random_view(rng, tensor):
    dim, rank = rng.randrange(tensor.dim()), tensor.dim()
    size, order = tensor.shape[dim], rng.sample(range(rank), rank)
    part = rng.choice([each for each in range(1, size + 1) if size % each == 0])
    start, step, piece = rng.randrange(-size, size), rng.choice([1, 1, 2]), rng.randrange(2)
    return rng.choice(
        [
            lambda x: x.permute(order),
            lambda x: x.transpose(dim, -1).contiguous(),
            lambda x: x.unflatten(dim, (part, -1)),
            lambda x: x.flatten(dim, min(dim + 1, rank - 1)),
            lambda x: x[(slice(None),) * dim + (slice(start, None, step),)],
            lambda x: x[None].select(dim + 1, start),
            lambda x: x.unsqueeze(dim).expand(*x.shape[:dim], 2, *x.shape[dim:]),
            lambda x: x.repeat_interleave(2, dim),
            lambda x: x.chunk(2, dim)[-piece],
            lambda x: x[None].unbind(dim + 1)[start],
        ]
    )


@pytest.mark.parametrize("seed", range(4))
def test_a_view_names_the_elements_that_pytorch_gives(seed):
    rng, followed = random.Random(seed), 0
    for _ in range(60):
        first = last = torch.arange(math.prod(shape := rng.choices([1, 2, 3, 4, 6], k=3))).view(shape)
        steps = []
        for _ in range(4):
            steps.append(random_view(rng, last))
            last = steps[-1](last)

        def chain(x, steps=steps):
            for step in steps:
                x = step(x)
            return x

        trace = FunctionTrace(chain, [torch._subclasses.FakeTensorMode().from_tensor(first)])
        view = trace.value(trace.result).view
        if view.source is trace.inputs[0]:
            lengths, strides = zip(*view.runs or [(1, 1)], strict=True)
            assert first.as_strided(lengths, strides, view.offset).flatten().tolist() == last.flatten().tolist()
            followed += 1
    assert followed > 40


def check(function, *args):
    """The ops that go in. The results, and all that is written, must be what they were."""
    torch.compiler.reset()
    found = Counter()

    def backend(module, inputs):
        found.update(each.op.name for each in put_in(module, ROOT / "kernels", always=True).matches)
        return torch._dynamo.lookup_backend("aot_eager")(module, inputs)

    ours, theirs = ([each.clone() if torch.is_tensor(each) else each for each in args] for _ in range(2))
    with torch.no_grad():
        results = torch.compile(function, backend=backend, fullgraph=True)(*ours), function(*theirs)
    torch.testing.assert_close((results[0], ours), (results[1], theirs), check_stride=True)
    return dict(found)


def randn(*shape):
    return torch.randn(shape).bfloat16()


def later_write(x, gate, up):
    out = silu(linear(x, gate)) * linear(x, up)
    kept = out.clone()
    return out.add_(1), kept


def write_between(x, gate, up):
    gated = silu(linear(x, gate))
    return gated * linear(x.mul_(2), up)


def weight_written_between(x, gate, up):
    gated = silu(linear(x, gate))
    up[0] = 0
    return gated * linear(x, up)


def gate_overwritten_before_up_is_ready(x, gate, up):
    gated = silu(linear(x, gate))
    gate.zero_()
    return gated * linear(x, up + 1)


@pytest.mark.parametrize(
    ("function", "matches"),
    [
        (lambda x, gate, up: linear(x, up) * silu(linear(x, gate)), True),
        (lambda x, gate, up: (silu(x.flatten(0, 1).mm(gate.t())).view(4, 32, -1) * (x @ up.mT)).view(-1), True),
        (lambda x, gate, up: silu(linear(y := x.transpose(0, 1), gate)) * linear(y, up), True),
        (lambda x, gate, up: silu(x @ gate) * (x @ up), False),
        (later_write, True),
        (weight_written_between, True),
        (lambda x, gate, up: silu(linear(x, gate)) * linear(x.flip(0), up), False),
        (lambda x, gate, up: silu(linear(x[:2], gate)) * linear(x[2:], up), False),
        (lambda x, gate, up: silu(linear(x, gate)) * linear(x, up).view(128, 128).T.reshape(4, 32, 128), False),
        (lambda x, gate, up: silu(linear(x, gate)) * linear(x, up, up[0]), False),
        (lambda x, gate, up: silu(linear(x, gate).float()).bfloat16() * linear(x, up), False),
        (lambda x, gate, up: (silu(raw := linear(x, gate)) * linear(x, up), raw), False),
        (write_between, False),
        (gate_overwritten_before_up_is_ready, False),
    ],
)
def test_spellings_of_a_gated_product(function, matches):
    assert check(function, randn(4, 32, 128), randn(128, 128), randn(128, 128)) == (
        {"gemm_swiglu": 1} if matches else {}
    )


@pytest.mark.parametrize(
    ("repeat", "settings", "matches"),
    [
        (lambda x: x, {"enable_gqa": True}, True),
        (lambda x: x.repeat_interleave(2, 1), {"scale": 0.125}, True),
        (lambda x: x[:, None].expand(-1, 2, -1, -1, -1).flatten(1, 2), {}, True),  # with its own copies of the heads
        (lambda x: x, {"enable_gqa": True, "scale": 0.126}, False),
        (lambda x: x, {"enable_gqa": True, "is_causal": False}, False),
    ],
)
def test_spellings_of_attention(repeat, settings, matches):
    def attend(q, k, v):
        return scaled_dot_product_attention(q, repeat(k), repeat(v), **{"is_causal": True} | settings)

    found = check(attend, randn(2, 4, 8, 64), randn(2, 2, 8, 64), randn(2, 2, 8, 64))
    assert found == ({"attention_prefill": 1} if matches else {})


@pytest.mark.parametrize("kind", [SDPBackend.FLASH_ATTENTION, SDPBackend.MATH])
def test_a_result_that_follows_its_arguments_layout_is_not_copied(kind):
    def attend(*args):
        return scaled_dot_product_attention(*(each.transpose(1, 2) for each in args), is_causal=True)

    args = [randn(2, 8, 4, 64) for _ in "qkv"]
    compiled = torch.compile(attend, backend="kernelyard", options={"kernelyard.always": True})
    with sdpa_kernel(kind), torch.no_grad():
        assert check(attend, *args) == {"attention_prefill": 1}
        _, (code,) = run_and_get_code(compiled, *args)
    assert "attention_prefill" in code and "fused_clone" not in code


def reads_the_cache_first(q, k, v, cos, sin, keys, values, position, mask):
    query = decoding.rotated(q[:, None], None, cos[:, None], sin[:, None], 0)
    before = keys.sum()
    keys.index_copy_(2, position, decoding.rotated(k[:, None], None, cos[:, None], sin[:, None], 0))
    values.index_copy_(2, position, v[:, :, None])
    return before, scaled_dot_product_attention(query, keys, values, mask[:, None, None], enable_gqa=True)


def writes_to_copies(q, k, v, cos, sin, keys, values, position, mask):
    return decoding.run(q, k, v, cos, sin, keys.clone(), values.clone(), position, mask, None, None, 0)


def reads_the_cache_after(q, k, v, cos, sin, keys, values, position, mask):
    earlier_view = keys[0]
    out = decoding.run(q, k, v, cos, sin, keys, values, position, mask, None, None, 0)
    return out, earlier_view.sum(), values * 2, position.add_(1) * 2


@pytest.mark.parametrize(
    ("function", "matches"), [(reads_the_cache_first, False), (writes_to_copies, True), (reads_the_cache_after, True)]
)
def test_a_write_keeps_its_place_among_the_reads(function, matches):
    tensors = [randn(2, 4, 64), randn(2, 2, 64), randn(2, 2, 64), randn(2, 64), randn(2, 64)]
    caches = [randn(2, 2, 9, 64), randn(2, 2, 9, 64), torch.tensor([3]), torch.arange(9).expand(2, 9) <= 3]
    assert ("attention_decode" in check(function, *tensors, *caches)) == matches


def test_indices_that_the_spec_does_not_cover_keep_an_op_out():
    """The reference takes a negative position as PyTorch does, and no kernel was checked on one."""
    args = randn(5, 2, 128), torch.tensor([0, 1, -1, 3, -2]), torch.randn(8, 128)
    assert check(rope_neox.run, *args) == {}
    assert "assumes something of the values in positions" in str(explain(rope_neox.run, *args))
