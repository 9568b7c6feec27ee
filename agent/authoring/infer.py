"""From what a function did on its examples to a spec. Pure functions."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from evaluator import ArgInfo, CallInfo, InputError

Sizes = tuple[int, ...]  # of one dimension, in each example


@dataclass
class Inferred:
    """The parts of a spec that a function's examples imply."""

    axes: dict[str, Sizes] = field(default_factory=dict)
    dtypes: dict[str, tuple[str, ...]] = field(default_factory=dict)
    args: dict[str, dict[str, Any]] = field(default_factory=dict)
    scalars: dict[str, tuple[Any, ...]] = field(default_factory=dict)
    constants: dict[str, str] = field(default_factory=dict)
    returns: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def agreed(calls: list[Any], what: str, get: Callable[[Any], Any]) -> Any:
    if any(get(each) != get(calls[0]) for each in calls):
        raise InputError(f"the examples differ in {what}; give examples that agree, or make an op of each kind")
    return get(calls[0])


def infer(calls: list[CallInfo]) -> Inferred:
    names = agreed(calls, "which arguments they give", lambda call: [arg.name for arg in call.args])
    columns = {name: [call.args[at] for call in calls] for at, name in enumerate(names)}
    for name, column in columns.items():
        agreed(column, f"the kind or rank of {name}", lambda arg: (arg.constant, arg.shape is None or len(arg.shape)))
    found = Inferred()
    tensors = {name: column for name, column in columns.items() if column[0].shape is not None}
    dims = {name: list(zip(*(arg.shape or [] for arg in column), strict=True)) for name, column in tensors.items()}
    numbers = {name: tuple(arg.number for arg in column) for name, column in columns.items() if name not in tensors}
    spelled = name_axes(found, dims, numbers)
    for name, column in columns.items():
        if column[0].constant:
            found.constants[name] = column[0].constant
        elif name in tensors:
            found.args[name] = {"shape": [spelled[sizes] for sizes in dims[name]]} | kind_of(found, column, spelled)
        else:
            found.args[name] = scalar(found, name, numbers[name])
    returned = agreed(calls, "what they return", lambda call: call.returns)
    several = returned.count(None) > 1
    found.returns = [name or f"output{at if several else ''}" for at, name in enumerate(returned)]
    found.returns = [name + ("_" if name in names and name not in returned else "") for name in found.returns]
    if not found.axes:
        found.notes.append("No size varies across the examples, so kernels will serve these shapes only.")
    if any(call.reads_values for call in calls):
        found.notes.append("The function reads tensors' values on the host; check that the cases reach each branch.")
    return found


def name_axes(found: Inferred, dims: dict[str, list[Sizes]], numbers: dict[str, Any]) -> dict[Sizes, str | int]:
    """Dimensions that vary together are one axis, and one that is a multiple of another is an expression in it."""
    places = {sizes: f"{name}_{at}" for name in reversed(dims) for at, sizes in reversed([*enumerate(dims[name])])}
    places |= {sizes: name for name, sizes in numbers.items() if sizes in places and set(map(type, sizes)) == {int}}
    spelled: dict[Sizes, str | int] = {}
    for sizes in sorted(places, key=sum):
        multiples = [
            f"{sizes[0] // base[0]} * {name}"
            for name, base in found.axes.items()
            if all(size == other * (sizes[0] // base[0]) for size, other in zip(sizes, base, strict=True))
        ]
        if len(set(sizes)) == 1:
            spelled[sizes] = sizes[0]
        elif multiples and places[sizes] not in numbers:
            spelled[sizes] = multiples[0]
            found.notes.append(f"{places[sizes]} is {multiples[0]} in every example; if by chance, give it an axis.")
        else:
            spelled[sizes] = places[sizes]
            found.axes[places[sizes]] = sizes
    return spelled


def kind_of(found: Inferred, column: list[ArgInfo], spelled: dict[Sizes, str | int]) -> dict[str, Any]:
    dtypes = tuple(arg.dtype or "" for arg in column)
    kind: dict[str, Any] = {"dtype": dtypes[0]}
    if len(set(dtypes)) > 1:
        known = [name for name, each in found.dtypes.items() if each == dtypes]
        kind["dtype"] = known[0] if known else f"{column[0].name}_dtype"
        found.dtypes[kind["dtype"]] = dtypes
    if any(arg.written for arg in column):
        kind["in_place"] = True
    if (bounds := [arg.bounds for arg in column if arg.bounds]) and dtypes[0] != "bool":
        low, high = min(0, *(low for low, _ in bounds)), max(high for _, high in bounds)
        # Indices fill most of the dimension that they index.
        above = [sizes for sizes in spelled if all(top < size for (_, top), size in zip(bounds, sizes, strict=False))]
        indexed = [
            sizes for sizes in above if any(size <= 2 * top + 2 for (_, top), size in zip(bounds, sizes, strict=False))
        ]
        kind["range"] = [low, spelled[min(indexed, key=sum)] if indexed else high + 1]
        found.notes.append(f"{column[0].name} will be drawn from {low} up to {kind['range'][1]}; check that `range`.")
    return kind


def scalar(found: Inferred, name: str, values: tuple[Any, ...]) -> dict[str, Any]:
    if name in found.axes:
        return {"type": "int"}
    kind = next(kind for kind in (float, int, bool) if kind in map(type, values))
    found.scalars[name] = tuple(map(kind, values))
    return {"type": kind.__name__, "values": list(dict.fromkeys(found.scalars[name]))}


def spec_of(found: Inferred, description: str, examples: int, step: int = 1) -> dict[str, Any]:
    """With a `step`, each axis keeps to multiples of as much of it as all its examples do."""
    multiples = {name: math.gcd(step, *sizes) for name, sizes in found.axes.items()}
    varying = {**found.axes, **found.dtypes, **found.scalars}
    return {
        "description": description,
        "returns": None if found.returns == ["output"] else found.returns,
        "axes": {name: {"min": 1} | ({"multiple_of": n} if n > 1 else {}) for name, n in multiples.items()},
        "dtypes": {name: list(dict.fromkeys(dtypes)) for name, dtypes in found.dtypes.items()},
        "args": copy.deepcopy(found.args),
        "workloads": [{name: each[at] for name, each in varying.items()} for at in range(examples)],
    }
