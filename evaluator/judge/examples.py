"""Calls a user's function on their examples."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from evaluator.judge.checks import same_bits
from evaluator.spec.errors import InputError
from evaluator.spec.records import ArgInfo, CallInfo, Examples, Observation


def observe(examples: Examples) -> Observation:
    scope: dict[str, Any] = {"__name__": "examples", "torch": torch}
    try:
        exec(compile(examples.source, examples.path, "exec"), scope)
        given = [eval(f"(lambda *args, **named: (args, named))({text})", scope) for text in examples.arguments]
        for example in [] if given else scope["examples"]():
            named = isinstance(example, dict)
            given.append(((), example) if named else (example if isinstance(example, tuple | list) else [example], {}))
        function = scope[examples.function]
        return Observation(calls=[watch(function, inspect.signature(function).bind(*a, **k)) for a, k in given])
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{examples.path}: the examples do not run: {type(error).__name__}: {error}") from None


def seen(name: str, given: Any, written: bool) -> ArgInfo:
    if isinstance(given, torch.Tensor):
        whole = not (given.is_floating_point() or given.is_complex()) and given.numel()
        bounds = (int(given.min()), int(given.max())) if whole else None
        dtype = str(given.dtype).removeprefix("torch.")
        return ArgInfo(name=name, shape=list(given.shape), dtype=dtype, bounds=bounds, written=written)
    if type(given) in (int, float, bool):
        return ArgInfo(name=name, number=given)
    parts = given if isinstance(given, tuple | list) else [given]
    if not all(isinstance(part, str | int | torch.dtype | None) for part in parts):
        raise InputError(f"{name} is a {type(given).__name__}; an op takes tensors and numbers, so wrap the function")
    return ArgInfo(name=name, constant=repr(given))


def watch(function: Callable[..., Any], call: inspect.BoundArguments) -> CallInfo:
    parameters = call.signature.parameters
    if odd := [name for name in call.arguments if parameters[name].kind.name.startswith("VAR_")]:
        raise InputError(f"*{odd[0]} has no fixed arguments; wrap the function in one that names them")

    def called(change: Callable[[torch.Tensor], torch.Tensor]) -> tuple[dict[str, Any], Any]:
        args = {name: change(arg) if torch.is_tensor(arg) else arg for name, arg in call.arguments.items()}
        copy = inspect.BoundArguments(call.signature, args)
        return args, function(*copy.args, **copy.kwargs)

    def tensors(result: Any) -> list[torch.Tensor]:
        results = [] if result is None else list(result) if isinstance(result, tuple | list) else [result]
        if not all(map(torch.is_tensor, results)):
            raise InputError(f"the function returns a {type(result).__name__}; an op returns a tensor, a tuple or None")
        return results

    states = generator_states()
    args, result = called(lambda tensor: tensor.detach().clone())
    now = generator_states()
    results, again = tensors(result), tensors(called(lambda tensor: tensor.detach().clone())[1])
    written = [name for name, arg in args.items() if torch.is_tensor(arg) and arg._version]
    unsteady = any(
        one.shape != other.shape or not (same_bits(one, other) or is_close(one, other))
        for one, other in zip(results, again, strict=True)
    )
    try:
        called(lambda tensor: torch.empty_like(tensor, device="meta"))
        reads_values = False
    except (RuntimeError, NotImplementedError, TypeError):
        reads_values = True
    return CallInfo(
        args=[seen(name, call.arguments[name], name in written) for name in args],
        by_position=len(call.args),
        returns=[next((name for name in written if args[name] is each), None) for each in results],
        random=unsteady or not all(map(torch.equal, states, now)),
        reads_values=reads_values,
    )


def generator_states() -> list[torch.Tensor]:
    return [torch.get_rng_state(), *(torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else ())]


def is_close(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Atomic sums differ between runs by rounding, which is not randomness."""
    return one.is_floating_point() and torch.allclose(one.double(), other.double(), 0.02, 1e-3, equal_nan=True)
