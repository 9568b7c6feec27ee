"""The promoted ops beyond the six that have tests of their own."""

from types import SimpleNamespace

import pytest
import torch
from test_library import OPS, ROOT, anywhere, entry, module

from evaluator import read_op
from evaluator.judge.compare import compare
from evaluator.judge.decisions import Selection
from evaluator.judge.leeway import judged
from evaluator.judge.oracle import Oracle
from evaluator.runner import fences
from evaluator.runtime.results import as_list
from evaluator.shared.inputs import arguments
from evaluator.spec.cases import Case, small

FOR_INFERENCE = {path.name for path in ROOT.glob("ops/*") if (ROOT / "kernels" / path.name / "routes.json").exists()}


@anywhere
@pytest.mark.parametrize("op", sorted(FOR_INFERENCE - set(OPS)))
def test_the_other_promoted_ops_agree_with_their_references_on_odd_strides_too(op, device):
    the_op = read_op(ROOT / "ops" / op)
    if device == "cpu" and "aten.histc(sort.to(torch.int32)" in the_op.reference:
        pytest.skip("it was planned on a GPU, and PyTorch has no histogram of integers on the CPU")
    oracle, case = Oracle(the_op, torch.zeros(1, device=device).device), Case(small(the_op.spec, the_op.spec.points[0]))
    tensors = oracle.inputs(case, seed=0)
    wanted = oracle.expected(case, tensors)
    for layout in ("dense", "spaced", "misaligned"):
        placed = {name: fences.placed(name, tensor, layout).tensor for name, tensor in tensors.items()}
        results = as_list(entry(op)(*arguments(the_op.spec, case, placed)), the_op.spec.returns)
        named = dict(zip(the_op.spec.returns, results, strict=True))
        if any(isinstance(each, Selection) for each in wanted.decisions):  # ties may come in any order
            assert judged(oracle, named, wanted).problem is None
        else:
            assert all(compare(got, wanted.exact[name], wanted.native[name]).passed for name, got in named.items())


@pytest.mark.parametrize(("start", "row"), [(1, 64), (4, 64), (0, 65), (0, 68)])
def test_pytorchs_attention_is_never_routed_an_unaligned_tensor(monkeypatch, start, row):
    attention, offsets = torch.nn.functional.scaled_dot_product_attention, []

    def watched(*tensors, **options):
        offsets.extend(tensor[0, 0, at].data_ptr() % 16 for tensor in tensors if not tensor.is_meta for at in (0, 1))
        return attention(*tensors, **options)

    dispatcher = module("attention_prefill")._dispatcher
    monkeypatch.setattr("kernelyard._runtime.dispatch.architecture", lambda device: "sm_90")
    monkeypatch.setattr(dispatcher, "plans", {})
    monkeypatch.setattr(dispatcher, "routers", {"sm_90": SimpleNamespace(serving=lambda point: "PyTorch")})
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", watched)
    q, k, v = torch.randn(start + 30 * row, dtype=torch.bfloat16)[start:].view(3, 1, 2, 5, row)[..., :64]
    got = entry("attention_prefill")(q, k, v)
    assert offsets == [0] * 6 and torch.equal(got, attention(q.clone(), k.clone(), v.clone(), is_causal=True))
