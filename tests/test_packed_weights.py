"""A promoted op whose kernel packs its weights. Without a GPU the CPU poses as sm_90, and Triton interprets."""

import gc
import importlib
import shutil
import sys
import types

import pytest
import torch
import triton
from scripted_executor import costing
from workspaces import ROOT, campaign, make_workspace

from agent.formats.bundles import as_package, equipped
from agent.proposers.base import Proposal
from evaluator import candidate_from

KERNEL = (ROOT / "prompts/examples/prepared.py").read_text() + "\n\nprepare.calls = 0\n"
KERNEL = KERNEL.replace("    return torch.stack", "    prepare.calls += 1\n    return torch.stack")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(scope="session")
def promoted(tmp_path_factory):
    workspace = make_workspace(tmp_path_factory.mktemp("packed") / "packed")
    shutil.copytree(ROOT / "tests/evaluator/samples/affine", workspace.root / "ops/affine")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("agent.judging.baselines.cache_folder", lambda: workspace.root.parent)
        candidate = candidate_from({"kernel.py": costing(KERNEL, 5)})
        campaign(workspace, "affine", limits=["contiguous"]).run(Proposal(author="test", candidate=candidate))
    package = sys.modules["packed_kernels"] = types.ModuleType("packed_kernels")
    package.__path__ = [str(workspace.root / "kernels")]
    return importlib.import_module("packed_kernels.affine")


@pytest.fixture
def op(promoted, monkeypatch):
    monkeypatch.setattr("packed_kernels._runtime.dispatch.architecture", lambda device: "sm_90")
    promoted._plans.clear()
    promoted._dispatcher.loaded.clear()
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.interpret = DEVICE == "cpu"
        yield promoted


def whole(*shape):
    return torch.randint(-9, 9, shape, device=DEVICE).float()


def packings(op, gain, bias):
    """How many times weights have been packed, after one more call that must be right."""
    x = whole(3, 8)
    with torch.no_grad():
        assert torch.equal(op.affine(x, gain, bias), x * gain + bias)
    return sum(each.prepare.calls for each in op._dispatcher.preparing)


def test_each_weight_is_packed_once_and_its_memory_goes_with_it(op):
    layers = [(torch.nn.Parameter(whole(8)), whole(8)) for _ in range(3)]
    assert [packings(op, *layer) for layer in layers * 2] == [1, 2, 3, 3, 3, 3]
    assert op.prepared_bytes() == 3 * 64
    layers.pop()
    assert op.prepared_bytes() == 2 * 64
    layers.clear()
    assert op.prepared_bytes() == 0


def test_fresh_views_of_one_tensor_are_packed_once_each(op):
    table = whole(2, 2, 8)
    assert [packings(op, *table[at]) for at in (0, 1, 0, 1)] == [1, 2, 2, 2]
    table[0] += 1
    assert packings(op, *table[0]) == 3


def optimised(layer):
    layer.weight.grad = torch.ones_like(layer.weight)
    torch.optim.SGD([layer.weight], lr=1).step()


def moved_away_and_back(layer):
    for _ in range(4):  # the allocator soon gives the first address again
        layer.weight.data = layer.weight.data + 1


def under_inference_mode(layer):
    with torch.inference_mode():
        layer.bias.add_(1)


@pytest.mark.parametrize(
    "change",
    [
        optimised,
        moved_away_and_back,
        under_inference_mode,
        lambda layer: layer.load_state_dict({"weight": whole(8), "bias": whole(8)}),
        lambda layer: layer.load_state_dict({"weight": whole(8), "bias": whole(8)}, assign=True),
        lambda layer: layer.bias.detach()[2:].fill_(5),
    ],
)
def test_a_change_is_noticed(op, change):
    layer = torch.nn.LayerNorm(8, device=DEVICE)
    packings(op, layer.weight, layer.bias)
    change(layer)
    gc.collect()
    assert [packings(op, layer.weight, layer.bias) for _ in range(2)] == [2, 2] and op.prepared_bytes() == 64


def test_a_write_that_pytorch_does_not_count_can_be_announced(op):
    gain, bias = whole(8), whole(8)
    packings(op, gain, bias)
    gain.data += 1
    op.weights_changed()
    assert packings(op, gain, bias) == 2


def test_weights_that_count_no_changes_go_to_pytorch_with_a_warning(op):
    with torch.inference_mode(), pytest.warns(UserWarning, match="outside that mode"):
        gain, bias = whole(8), whole(8)
        assert packings(op, gain, bias) == packings(op, gain.add_(1), bias) == 0


def test_weights_that_are_new_in_each_call_are_right_and_get_a_warning(op):
    gain, bias = whole(8), whole(8)
    with pytest.warns(UserWarning, match="packed anew for each call"):
        assert [packings(op, gain.add_(1).data, bias) for _ in range(10)][-1] == 10
    assert op.prepared_bytes() == 0


def test_an_export_packs_for_itself(op, tmp_path, monkeypatch):
    candidate = equipped(candidate_from({"src/kernel.py": KERNEL}), [1, 2])
    candidate.model_copy(update={"files": as_package(candidate.files, candidate.main)}).write(tmp_path / "packs")
    monkeypatch.syspath_prepend(tmp_path)
    run = importlib.import_module("packs." + candidate.main.removesuffix(".py").replace("/", ".")).run
    x, gain, bias = whole(3, 8), whole(8), whole(8)
    assert all(torch.equal(run(x, gain, bias), x * gain + bias) for _ in range(2)) and run.prepare.calls == 1


@pytest.mark.gpu
@pytest.mark.parametrize("warm", [False, True])
def test_a_graph_sees_new_weights_after_one_call_outside_it(op, warm):
    x, gain, bias = whole(3, 8), whole(8), whole(8)
    packings(op, gain, bias if warm else whole(8))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = op.affine(x, gain, bias)
    gain += 1
    packings(op, gain, bias)
    graph.replay()
    assert torch.equal(out, x * gain + bias)


@pytest.mark.gpu
def test_torch_compiles_graphs_pack_once(op):
    layer = torch.nn.LayerNorm(8, device="cuda").requires_grad_(False)
    layer.forward = lambda x: op.affine(x + 1, layer.weight, layer.bias) + 1
    step = torch.compile(layer, mode="reduce-overhead", fullgraph=True)
    for x in whole(5, 3, 8):
        assert torch.equal(step(x), x + 2)
    assert packings(op, layer.weight, layer.bias) == 1
