"""Promoted ops in training, as their users call them. test_training.py runs this in a workspace of its making."""

import pytest
import torch
from kernels.add_norm import add_norm
from kernels.add_norm.reference import run as add_norm_reference
from kernels.gate import gate
from kernels.gate.reference import run as gate_reference
from kernels.mean_loss import mean_loss
from kernels.mean_loss.reference import run as mean_loss_reference
from torch.utils.checkpoint import checkpoint
from training_launches import DEVICE, LAUNCHES


@pytest.fixture(autouse=True)
def afresh():
    torch.compiler.reset()
    torch.manual_seed(0)
    LAUNCHES.clear()


def leaves(*shapes, dtype=torch.float32):
    return [torch.randn(shape, device=DEVICE).to(dtype).requires_grad_() for shape in shapes]


def agree(ours, theirs, *args, within=1e-5):
    """Returns the kernels that were launched."""
    LAUNCHES.clear()
    wanted = [each for each in args if each.requires_grad]
    got, right = ((loss := step(*args), *torch.autograd.grad(loss, wanted)) for step in (ours, theirs))
    for one, other in zip(got, right, strict=True):
        assert (one.float() - other.float()).norm() <= within * other.float().norm()
    return list(LAUNCHES)


def two_layers(op):
    return lambda a, b: op(op(a, b).sin(), b).sum()


WAYS = {
    "eager": lambda step: step,
    "compiled": lambda step: torch.compile(step, fullgraph=True),
    "dynamic": lambda step: torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager"),
}


@pytest.mark.parametrize("way", WAYS)
def test_the_kernels_give_the_gradients(way):
    step = WAYS[way](two_layers(gate))
    for count in (1500, 77):
        launched = agree(step, two_layers(gate_reference), *leaves(count, count))
        assert launched == ["forward", "forward", "backward", "backward"]


def test_a_deep_model_compiles():
    """Inductor 2.11 would not finish this one with an implicit fallback."""

    def deep(op):
        def step(a, b):
            for _ in range(24):
                a = a + op(a, b) / 32
            return a.sum()

        return step

    with torch._inductor.config.patch(implicit_fallbacks=False, force_disable_caches=True):
        assert len(agree(WAYS["compiled"](deep(gate)), deep(gate_reference), *leaves(99, 99))) == 48


@pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")
@pytest.mark.parametrize("way", ["eager", "compiled"])
def test_a_step_that_first_ran_on_another_stream_can_be_captured(way):
    def gradients(step, *args):
        return torch.autograd.grad(step(*(args := [each.detach().requires_grad_() for each in args])), args)

    step, args, graph = WAYS[way](two_layers(gate)), leaves(1500, 1500), torch.cuda.CUDAGraph()
    gradients(step, *args)
    with torch.cuda.graph(graph):
        ours = gradients(step, *args)
    args[0].detach().normal_()
    graph.replay()
    torch.testing.assert_close(ours, gradients(two_layers(gate_reference), *args))


@pytest.mark.parametrize("way", ["eager", "compiled"])
def test_a_checkpoint_runs_the_forward_again(way):
    step = WAYS[way](lambda a, b: checkpoint(two_layers(gate), a, b, use_reentrant=False))
    launched = agree(step, two_layers(gate_reference), *leaves(99, 99))
    assert launched.count("backward") == 2 and launched.count("forward") > 2


@pytest.mark.parametrize("way", WAYS)
def test_a_saved_tensor_of_its_own_and_an_input_of_integers(way):
    target = torch.tensor([3, -100, 0, 9, 1], device=DEVICE)
    step = WAYS[way](lambda *args: 3 * mean_loss(*args))
    assert agree(step, lambda *args: 3 * mean_loss_reference(*args), *leaves((5, 10)), target) == [
        "forward",
        "backward",
    ]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("used", [(0,), (1,), (0, 1)])
def test_unused_results_a_frozen_weight_and_one_gradient_for_two_inputs(way, used):
    def step(op):
        def loss(x, residual, gain):
            results = op(x.t(), residual, gain)
            return sum(results[at].float().pow(3).sum() for at in used)

        return loss

    x, residual, gain = leaves((24, 9), (9, 24), 24, dtype=torch.bfloat16)
    launched = agree(WAYS[way](step(add_norm)), step(add_norm_reference), x, residual, gain.detach(), within=0.02)
    assert launched == ["forward", "backward"]


@pytest.mark.parametrize("way", ["eager", "compiled"])
def test_autocast(way):
    with torch.autocast(DEVICE, torch.bfloat16):
        agree(WAYS[way](two_layers(gate)), two_layers(gate_reference), *leaves(99, 99))


def test_a_second_derivative_is_an_error_and_never_a_zero():
    a, b = leaves(9, 9)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad((gate(a, b) + a**3).sum(), a, create_graph=True)


def test_other_derivatives_and_inference_get_no_training_kernel():
    a, b = leaves((4, 9), 9)
    for transform in (
        lambda op: torch.func.vmap(torch.func.grad(two_layers(op)), (0, None))(a, b),
        lambda op: torch.func.jvp(op, (b, b), (b, b))[1],
    ):
        assert torch.equal(transform(gate), transform(gate_reference))
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(b, torch.ones_like(b))
        assert torch.autograd.forward_ad.unpack_dual(gate(dual, b)).tangent.any()
    with torch.no_grad():
        assert torch.equal(gate(b, b), gate_reference(b, b))
    assert not LAUNCHES


def test_a_wrong_shape_is_named():
    with pytest.raises(ValueError, match="b has shape"):
        gate(*leaves(9, 8))
