"""The promoted ops beyond the six that have tests of their own."""

import pytest
import torch
from test_library import OPS, ROOT, anywhere, entry

from evaluator import read_op
from evaluator.judge.compare import compare
from evaluator.judge.oracle import Oracle
from evaluator.runner import fences
from evaluator.runtime.results import as_list
from evaluator.shared.inputs import arguments
from evaluator.spec.cases import Case, small


@anywhere
@pytest.mark.parametrize("op", sorted({path.parent.name for path in ROOT.glob("kernels/*/routes.json")} - set(OPS)))
def test_the_other_promoted_ops_agree_with_their_references_on_odd_strides_too(op, device):
    the_op = read_op(ROOT / "ops" / op)
    oracle, case = Oracle(the_op, torch.zeros(1, device=device).device), Case(small(the_op.spec, the_op.spec.points[0]))
    tensors = oracle.inputs(case, seed=0)
    wanted = oracle.expected(case, tensors)
    for layout in ("dense", "spaced", "misaligned"):
        placed = {name: fences.placed(name, tensor, layout).tensor for name, tensor in tensors.items()}
        results = as_list(entry(op)(*arguments(the_op.spec, case, placed)), the_op.spec.returns)
        for name, got in zip(the_op.spec.returns, results, strict=True):
            assert compare(got, wanted.exact[name], wanted.native[name]).passed
