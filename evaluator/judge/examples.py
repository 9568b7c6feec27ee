"""Calls a user's function on their examples."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from evaluator.judge.checks import same_bits
from evaluator.judge.integers import census_of, with_integers
from evaluator.judge.uses import Use, Uses, holds_integers
from evaluator.runtime.signature import span
from evaluator.spec.errors import InputError
from evaluator.spec.records import ArgInfo, CallInfo, Examples, Observation


def observe(examples: Examples) -> Observation:
    scope: dict[str, Any] = {"__name__": "examples", "torch": torch}
    try:
        exec(compile(examples.source, examples.path, "exec"), scope)
        with torch.enable_grad():  # a cast of a tensor that requires grad must require it too
            given = [eval(f"(lambda *args, **named: (args, named))({text})", scope) for text in examples.arguments]
            listed = [] if given else [*scope["examples"]()]
        for example in listed:
            named = isinstance(example, dict)
            given.append(((), example) if named else (example if isinstance(example, tuple | list) else [example], {}))
        function = scope[examples.function]
        calls = with_defaults([inspect.signature(function).bind(*args, **named) for args, named in given])
        return Observation(calls=with_uses(function, calls, [watch(function, call) for call in calls]))
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{examples.path}: the examples do not run: {type(error).__name__}: {error}") from None


def with_defaults(calls: list[inspect.BoundArguments]) -> list[inspect.BoundArguments]:
    """What one example gives, and another leaves out, has its default there."""
    given = {name for call in calls for name in call.arguments}
    for call in calls:
        call.apply_defaults()
        call.arguments = {name: arg for name, arg in call.arguments.items() if name in given}
    return calls


def seen(name: str, given: Any, written: bool) -> ArgInfo:
    if isinstance(given, torch.Tensor):
        whole = not (given.is_floating_point() or given.is_complex()) and given.numel()
        bounds = (int(given.min()), int(given.max())) if whole else None
        dtype = str(given.dtype).removeprefix("torch.")
        strides = None if given.is_contiguous() else list(given.stride())
        return ArgInfo(
            name=name,
            shape=list(given.shape),
            dtype=dtype,
            bounds=bounds,
            written=written,
            strides=strides,
            requires_grad=given.requires_grad,
        )
    if type(given) in (int, float, bool):
        return ArgInfo(name=name, number=given)
    parts = given if isinstance(given, tuple | list) else [given]
    if not all(isinstance(part, str | int | torch.dtype | None) for part in parts):
        raise InputError(f"{name} is a {type(given).__name__}; an op takes tensors and numbers, so wrap the function")
    return ArgInfo(name=name, constant=repr(given), text=given if type(given) is str else None, absent=given is None)


def copy_of(tensor: torch.Tensor, device: str | None = None) -> torch.Tensor:
    """With the same strides: `clone` would close gaps, and give an expanded tensor memory for each element."""
    memory = tensor.detach().as_strided([span(tensor.shape, tensor.stride())], [1])
    return memory.to(device or tensor.device, copy=True).as_strided(tensor.shape, tensor.stride())


def copied(call: inspect.BoundArguments, copy: Callable[[torch.Tensor], torch.Tensor]) -> inspect.BoundArguments:
    args = {name: copy(arg) if torch.is_tensor(arg) else arg for name, arg in call.arguments.items()}
    return inspect.BoundArguments(call.signature, args)


def watch(function: Callable[..., Any], call: inspect.BoundArguments) -> CallInfo:
    parameters = call.signature.parameters
    if odd := [name for name in call.arguments if parameters[name].kind.name.startswith("VAR_")]:
        raise InputError(f"*{odd[0]} has no fixed arguments; wrap the function in one that names them")

    def called(change: Callable[[torch.Tensor], torch.Tensor]) -> tuple[dict[str, Any], Any]:
        copy = copied(call, change)
        return copy.arguments, function(*copy.args, **copy.kwargs)

    def tensors(result: Any) -> list[torch.Tensor]:
        results = [] if result is None else list(result) if isinstance(result, tuple | list) else [result]
        if not all(map(torch.is_tensor, results)):
            raise InputError(f"the function returns a {type(result).__name__}; an op returns a tensor, a tuple or None")
        return results

    states = generator_states()
    args, result = called(copy_of)
    now = generator_states()
    results, again = tensors(result), tensors(called(copy_of)[1])
    written = [name for name, arg in args.items() if torch.is_tensor(arg) and arg._version]
    unsteady = any(
        one.shape != other.shape or not (same_bits(one, other) or is_close(one, other))
        for one, other in zip(results, again, strict=True)
    )
    try:
        called(lambda tensor: tensor.new_empty_strided(tensor.shape, tensor.stride(), device="meta"))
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


def with_uses(
    function: Callable[..., Any], calls: list[inspect.BoundArguments], found: list[CallInfo]
) -> list[CallInfo]:
    """Adds what the examples together show of each integer tensor."""
    uses = [uses_of(function, call) for call in calls]
    for place, name in enumerate(calls[0].arguments if calls else ()):
        censuses = {at: census_of(call.arguments[name]) for at, call in enumerate(calls)}
        if not (given := {at: [census] for at, census in censuses.items() if census}):
            continue
        least = min((calls[at] for at in given), key=lambda call: call.arguments[name].numel())
        column = with_integers(
            [found[at].args[place] for at in given],
            list(given.values()),
            [uses[at][name] for at in given],
            functools.partial(takes, function, least, name),
        )
        for at, arg in zip(given, column, strict=True):
            found[at].args[place] = arg
    return found


def uses_of(function: Callable[..., Any], call: inspect.BoundArguments) -> dict[str, Use]:
    if not any(map(holds_integers, call.arguments.values())):
        return {}
    copy = copied(call, copy_of)
    with Uses(copy.arguments) as uses:
        function(*copy.args, **copy.kwargs)
    uses.note_loops()
    return uses.found


def takes(function: Callable[..., Any], call: inspect.BoundArguments, name: str, sentinel: int) -> bool:
    """A comparison may be an assertion. This is tried on the CPU, since a bad index on a GPU ends its context."""

    def runs(marked: bool) -> bool:
        copy = copied(call, functools.partial(copy_of, device="cpu"))
        if marked:
            copy.arguments[name][(-1,) * copy.arguments[name].dim()] = sentinel
        try:
            function(*copy.args, **copy.kwargs)
        except Exception:  # a function may refuse a value in any way
            return False
        return True

    return runs(marked=True) or not runs(marked=False)


def generator_states() -> list[torch.Tensor]:
    return [torch.get_rng_state(), *(torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else ())]


def is_close(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Atomic sums differ between runs by rounding, which is not randomness."""
    return one.is_floating_point() and torch.allclose(one.double(), other.double(), 0.02, 1e-3, equal_nan=True)
