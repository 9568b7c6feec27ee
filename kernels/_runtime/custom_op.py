"""Registers a promoted op with torch.library, which is how torch.compile and torch.export see it."""

import sys
from typing import Any

import torch

from .dispatch import Dispatcher, Run
from .results import as_list, as_result


def register(namespace: str, dispatcher: Dispatcher, entry: Run) -> Any:
    """The op returns only the results that are new: a custom op may not return an argument."""
    returns, args = dispatcher.returns, dispatcher.args
    fresh = [at for at, name in enumerate(returns) if name not in args]

    def new_results(result: Any) -> Any:
        results = as_list(result, returns)
        return as_result([results[at] for at in fresh])

    def run(*values: Any) -> Any:
        with torch.no_grad():
            return new_results(entry(*values))

    def sketch(*values: Any) -> Any:
        tell_inductor(getattr(getattr(torch.ops, namespace), dispatcher.name).default)
        return new_results(dispatcher.call_reference(*values)) if fresh else None

    op = torch.library.custom_op(
        f"{namespace}::{dispatcher.name}",
        run,
        mutates_args=[name for name, arg in args.items() if arg.get("in_place")],
        schema=f"({', '.join(parameters(args))}) -> ({', '.join(['Tensor'] * len(fresh))})",
        tags=[torch.Tag.needs_exact_strides],
    )
    op.register_fake(sketch)
    if not dispatcher.written:
        differentiate_by_reference(op, dispatcher)
    return op


def tell_inductor(operator: Any) -> None:
    """Left to meet an operator by itself, Inductor 2.11 prints its inputs, in time exponential in the model's depth.

    Importing Inductor takes seconds, so this is for fake kernels, which it runs once it is loaded.
    """
    if (lowering := sys.modules.get("torch._inductor.lowering")) and operator not in lowering.lowerings:
        lowering.make_fallback(operator, warn=False)


def parameters(args: dict[str, Any]) -> list[str]:
    def kind(at: int, arg: dict[str, Any]) -> str:
        if "shape" in arg:
            return f"Tensor(a{at}!)" if arg.get("in_place") else "Tensor?" if arg.get("optional") else "Tensor"
        return arg["type"].replace("int", "SymInt") + ("?" if "none_means" in arg else "")

    return [f"{kind(at, arg)} {name}" for at, (name, arg) in enumerate(args.items())]


def differentiate_by_reference(op: Any, dispatcher: Dispatcher) -> None:
    def save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.save_for_backward(*(inputs[at] for at in dispatcher.tensors))
        ctx.scalars = [None if at in dispatcher.tensors else arg for at, arg in enumerate(inputs)]

    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[Any, ...]:
        args = list(ctx.scalars)
        for at, tensor in zip(dispatcher.tensors, ctx.saved_tensors, strict=True):
            args[at] = None if tensor is None else tensor.detach().requires_grad_(ctx.needs_input_grad[at])
        wanted = [at for at in dispatcher.tensors if ctx.needs_input_grad[at]]
        with torch.enable_grad():
            results = as_list(dispatcher.reference(*args), dispatcher.returns)
        live = [(result, grad) for result, grad in zip(results, grads, strict=True) if result.requires_grad]
        found = torch.autograd.grad(
            [result for result, _ in live], [args[at] for at in wanted], [grad for _, grad in live], allow_unused=True
        )
        return tuple(map(dict(zip(wanted, found, strict=True)).get, range(len(args))))

    op.register_autograd(backward, setup_context=save)
