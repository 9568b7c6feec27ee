"""A masked key stays out of attention however large its score is, also where PyTorch's own lets it in."""

import contextlib
import math
from pathlib import Path

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from evaluator import Op, read_op
from evaluator.judge.leeway import judged
from evaluator.judge.oracle import Oracle
from evaluator.spec.cases import Case

SPEC = """
[axes]
rows = { min = 1 }

[args]
q = { shape = [2, 4, "rows", 64], dtype = "bfloat16" }
k = { shape = [2, 4, 64, 64], dtype = "bfloat16" }
v = { shape = [2, 4, 64, 64], dtype = "bfloat16" }
mask = { shape = ["rows", 64], dtype = "bool" }

[[workloads]]
rows = 8
"""
CALLS = [
    "F.scaled_dot_product_attention(q, k, v, mask)",
    "F.scaled_dot_product_attention(query=q, key=k, value=v, attn_mask=mask, scale=0.125)",
    "torch.ops.aten.scaled_dot_product_attention(q, k, v, mask, 0.0)",
    "torch.ops.aten.scaled_dot_product_attention.default(q, k, v, attn_mask=mask)",
]
FINITE = -65504.0


class LikeCudnn(TorchFunctionMode):
    """What PyTorch 2.11 does on an H100."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        def finite(arg):
            is_mask = isinstance(arg, torch.Tensor) and arg.dtype == torch.bool
            return torch.where(arg, 0, FINITE).bfloat16() if is_mask else arg

        kwargs = kwargs or {}
        if "scaled_dot_product_attention" in str(func) and (kwargs.get("query") if not args else args[0]).itemsize == 2:
            args, kwargs = map(finite, args), {name: finite(arg) for name, arg in kwargs.items()}
        return func(*args, **kwargs)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    with LikeCudnn() if request.param == "cpu" else contextlib.nullcontext():
        yield torch.device(request.param)


def problem(call, device, hidden):
    reference = f"import torch\nimport torch.nn.functional as F\n\ndef run(q, k, v, mask):\n    return {call}\n"
    op = Op(name="op", spec_text=SPEC, reference=reference)
    oracle, case = Oracle(op, device), Case(op.spec.points[0], "huge", "k")
    tensors = oracle.inputs(case, 0)
    q, k, v, mask = tensors.values()
    scores = q.float() @ k.float().mT / 8 + torch.where(mask, 0, hidden)
    answer = (scores.softmax(-1) @ v.float()).bfloat16()
    return judged(oracle, {"output": answer}, oracle.expected(case, tensors)).problem


@pytest.mark.parametrize("call", CALLS)
def test_a_kernel_whose_mask_is_finite_is_refused(call, device):
    assert problem(call, device, -math.inf) is None
    assert "elements are wrong" in problem(call, device, FINITE)


def test_a_kernel_that_rounds_as_the_reference_does_is_not_refused(device):
    """A rounding in RoPE can change which of two huge scores wins. Only the native run shows that this is valid."""
    op = read_op(Path(__file__).parents[2] / "ops" / "attention_decode")
    oracle, kernel = Oracle(op, device), Oracle(op, device)
    kernel.module.scaled_dot_product_attention = in_float32
    case, changed_winners = Case(op.spec.points[0] | {"batch": 16, "slots": 32}, "huge", "keys"), 0
    for seed in range(4):
        tensors = oracle.inputs(case, seed)
        results, expected = kernel.native(case, tensors), oracle.expected(case, tensors)
        changed_winners += (results["output"] - expected.exact["output"]).abs().amax(-1).gt(1).sum()
        assert judged(oracle, results, expected).problem is None
    assert changed_winners


def in_float32(q, k, v, mask):
    with sdpa_kernel(SDPBackend.MATH):
        return scaled_dot_product_attention(q.float(), k.float(), v.float(), mask).to(q.dtype)


def test_a_query_with_no_key_is_expected_to_give_zeros(device):
    op = read_op(Path(__file__).parents[2] / "ops" / "attention_decode")
    oracle, case = Oracle(op, device), Case(op.spec.points[0])
    tensors = oracle.inputs(case, 0)
    tensors["mask"].fill_(False)
    assert not oracle.native(case, tensors)["output"].any()
