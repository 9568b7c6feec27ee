"""From what a function did on its examples to a spec. Pure functions."""

import copy
import itertools
import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from agent.authoring.optional import completed
from agent.authoring.strides import Product, Size, View, spell_strides
from evaluator import ArgInfo, CallInfo, InputError

Sizes = tuple[int, ...]  # of one dimension, in each example


@dataclass
class Inferred:
    """The parts of a spec that a function's examples imply."""

    axes: dict[str, Sizes] = field(default_factory=dict)
    dtypes: dict[str, tuple[str, ...]] = field(default_factory=dict)
    args: dict[str, dict[str, Any]] = field(default_factory=dict)
    scalars: dict[str, tuple[Any, ...]] = field(default_factory=dict)
    given: dict[str, tuple[bool, ...]] = field(default_factory=dict)  # of the optional tensors
    strides: dict[int, dict[str, list[Size]]] = field(default_factory=dict)  # by example, then by tensor
    constants: dict[str, str] = field(default_factory=dict)
    returns: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    gradients: list[str] = field(default_factory=list)


def agreed(calls: list[Any], what: str, get: Callable[[Any], Any]) -> Any:
    if any(get(each) != get(calls[0]) for each in calls):
        raise InputError(f"the examples differ in {what}; give examples that agree, or make an op of each kind")
    return get(calls[0])


def infer(calls: list[CallInfo]) -> Inferred:
    names = agreed(calls, "which arguments they give", lambda call: [arg.name for arg in call.args])
    columns, guesses = completed({name: [call.args[at] for call in calls] for at, name in enumerate(names)})
    for name, column in columns.items():
        agreed(column, f"the kind or rank of {name}", sort_of)
    found = Inferred(notes=guesses)
    tensors = {name: column for name, column in columns.items() if column[0].shape is not None}
    dims = {name: list(zip(*(arg.shape or [] for arg in column), strict=True)) for name, column in tensors.items()}
    numbers = {name: tuple(arg.number for arg in column) for name, column in columns.items() if name not in tensors}
    required = {name: dims[name] for name, column in tensors.items() if not any(arg.absent for arg in column)}
    spelled = name_axes(found, required, numbers)
    for name in (name for name in dims if name not in required):
        spelled |= {sizes: in_axes(found, name, sizes) for sizes in dims[name] if sizes not in spelled}
    for name, column in columns.items():
        if len({arg.text for arg in column}) > 1:
            found.args[name] = option(found, name, tuple(arg.text for arg in column))
        elif column[0].constant:
            found.constants[name] = column[0].constant
        elif name in tensors:
            found.args[name] = {"shape": [spelled[sizes] for sizes in dims[name]]} | kind_of(found, column, spelled)
            add_strides(found, name, column)
        else:
            found.args[name] = scalar(found, name, numbers[name])
    if found.strides and "strides" in found.args:
        raise InputError("an argument is named `strides`, which a workload needs for those of its tensors; rename it")
    returned = agreed(calls, "what they return", lambda call: call.returns)
    several = returned.count(None) > 1
    found.returns = [name or f"output{at if several else ''}" for at, name in enumerate(returned)]
    found.returns = [name + ("_" if name in names and name not in returned else "") for name in found.returns]
    found.gradients = [name for name, column in tensors.items() if any(arg.requires_grad for arg in column)]
    if found.gradients and any(arg.get("in_place") for arg in found.args.values()):
        found.gradients = []
        found.notes.append("It writes in place, so it gets no `gradients`, and the reference will serve in training.")
    elif found.gradients:
        found.notes.append("Its examples require grad, so it has `gradients`, and a second search for training.")
    if not found.axes:
        found.notes.append("No size varies across the examples, so kernels will serve these shapes only.")
    if any(call.reads_values for call in calls):
        found.notes.append("The function reads tensors' values on the host; check that the cases reach each branch.")
    return found


def sort_of(arg: ArgInfo) -> Any:
    """What an argument must have alike in all examples."""
    return str if arg.text is not None else (arg.constant, arg.shape is None or len(arg.shape))


def name_axes(found: Inferred, dims: dict[str, list[Sizes]], numbers: dict[str, Any]) -> dict[Sizes, str | int]:
    """Dimensions that vary together are one axis, and one that follows from others is an expression in them."""
    places = {sizes: f"{name}_{at}" for name in reversed(dims) for at, sizes in reversed([*enumerate(dims[name])])}
    places |= {sizes: name for name, sizes in numbers.items() if sizes in places and set(map(type, sizes)) == {int}}
    spelled: dict[Sizes, str | int] = {}
    for sizes in sorted(places, key=sum):
        related = [text for text, values in expressions(found.axes, sizes) if values == sizes]
        if len(set(sizes)) == 1:
            spelled[sizes] = sizes[0]
        elif related and places[sizes] not in numbers:
            spelled[sizes] = related[0]
            found.notes.append(f"{places[sizes]} is {related[0]} in every example; if by chance, give it an axis.")
        else:
            spelled[sizes] = places[sizes]
            found.axes[places[sizes]] = sizes
    return spelled


def expressions(axes: dict[str, Sizes], sizes: Sizes) -> Iterator[tuple[str, Sizes]]:
    """What might give these sizes, with its values. Two examples agree on a sum too easily by chance."""
    is_sure = len(set(sizes)) > 2
    for name, base in axes.items():
        times, more = sizes[0] // base[0], sizes[0] - base[0]
        yield f"{times} * {name}", tuple(times * each for each in base)
        if more == 1 or (is_sure and more > 0):
            yield f"{name} + {more}", tuple(each + more for each in base)
    for one, other in itertools.combinations(axes, 2):
        yield f"{one} * {other}", tuple(map(operator.mul, axes[one], axes[other]))
        if is_sure:
            yield f"{one} + {other}", tuple(map(operator.add, axes[one], axes[other]))


def in_axes(found: Inferred, tensor: str, sizes: Sizes) -> str | int:
    """A dimension that only an optional tensor has. It can't be an axis, since a call without that would not set it."""
    if len(set(sizes)) == 1:
        return sizes[0]
    for name, numbers in found.axes.items():
        if len(ratios := {Fraction(size, max(number, 1)) for size, number in zip(sizes, numbers, strict=True)}) == 1:
            times, over = ratios.pop().as_integer_ratio()
            return (f"{times} * {name}" if times > 1 else name) + (f" // {over}" if over > 1 else "")
    raise InputError(
        f"{tensor} is optional, and has a size that follows from no other argument's; "
        "give examples in which that size is fixed, or make one op with it and one without"
    )


def kind_of(found: Inferred, column: list[ArgInfo], spelled: dict[Sizes, str | int]) -> dict[str, Any]:
    dtypes = tuple(arg.dtype or "" for arg in column)
    kind: dict[str, Any] = {"dtype": dtypes[0]}
    if len(set(dtypes)) > 1:
        known = [name for name, each in found.dtypes.items() if each == dtypes]
        kind["dtype"] = known[0] if known else f"{column[0].name}_dtype"
        found.dtypes[kind["dtype"]] = dtypes
    if any(arg.written for arg in column):
        kind["in_place"] = True
    if any(arg.absent for arg in column):
        kind["optional"] = True
        found.given[column[0].name] = tuple(not arg.absent for arg in column)
        found.notes.append(f"{column[0].name} is None in some examples, so it is optional.")
    if any(arg.bounds for arg in column) and dtypes[0] != "bool":
        kind |= integers(found, column, spelled)
    return kind


def integers(found: Inferred, column: list[ArgInfo], spelled: dict[Sizes, str | int]) -> dict[str, Any]:
    bounds = {at: arg.bounds for at, arg in enumerate(column) if arg.bounds}
    arg, low = column[min(bounds)], min(0, *(low for low, _ in bounds.values()))
    high = range_end({at: top + 1 for at, (_, top) in bounds.items()}, spelled, bool(arg.distinct))
    kind: dict[str, Any] = {"range": [low, high]}
    found.notes.append(f"{arg.name} will be drawn from {low} up to {high}; check that `range`.")
    if arg.distinct:
        kind["distinct"] = arg.distinct
        where = "in a row of" if arg.distinct == "rows" else "in"
        found.notes.append(f"No value will occur twice {where} {arg.name}; delete `distinct` if one can in real calls.")
    if arg.sentinels:
        kind["sentinels"] = arg.sentinels
        listed = " and ".join(map(str, arg.sentinels))
        found.notes.append(f"{arg.name} will also hold {listed}, which kernels must handle; check those `sentinels`.")
    return kind


def range_end(ends: dict[int, int], spelled: dict[Sizes, str | int], distinct: bool) -> str | int:
    """`ends` has, by example, one more than the highest index. Indices fill most of the dimension that they index."""
    flattened = {  # such as the slots of a paged cache
        tuple(a * b for a, b in zip(one, other, strict=True)): Product()
        .times(spelled[one])
        .times(spelled[other])
        .spelled
        for one, other in itertools.combinations(spelled, 2)
        if distinct or len(set(ends.values())) > 1
    }
    for sizes, text in [*spelled.items(), *flattened.items()]:
        if all(sizes[at] == end for at, end in ends.items()):
            return text
    above = [sizes for sizes in spelled if all(end <= sizes[at] for at, end in ends.items())]
    indexed = [sizes for sizes in above if any(sizes[at] <= 2 * end for at, end in ends.items())]
    return spelled[min(indexed, key=sum)] if indexed else max(ends.values())


def add_strides(found: Inferred, name: str, column: list[ArgInfo]) -> None:
    views = {
        at: View(arg.shape, arg.strides, {axis: sizes[at] for axis, sizes in found.axes.items()})
        for at, arg in enumerate(column)
        if arg.shape and arg.strides
    }
    if any(view.overlaps for view in views.values()):
        found.notes.append(f"Elements of {name} overlap, which a spec can't say; there it will be timed as contiguous.")
        views = {at: view for at, view in views.items() if not view.overlaps}
    for at, strides in spell_strides(found.args[name]["shape"], views).items():
        found.strides.setdefault(at, {})[name] = strides
    if views:
        found.notes.append(f"{name} is not contiguous, and will be checked and timed with the workloads' `strides`.")


def option(found: Inferred, name: str, texts: tuple[str | None, ...]) -> dict[str, Any]:
    found.scalars[name] = texts
    found.notes.append(f"{name} is a string option; kernels will serve its `values`, and the reference any other.")
    return {"type": "str", "values": list(dict.fromkeys(texts))}


def scalar(found: Inferred, name: str, values: tuple[Any, ...]) -> dict[str, Any]:
    if name in found.axes:
        return {"type": "int"}
    kind = next(kind for kind in (float, int, bool) if kind in map(type, values))
    found.scalars[name] = tuple(map(kind, values))
    return {"type": kind.__name__, "values": list(dict.fromkeys(found.scalars[name]))}


def spec_of(found: Inferred, description: str, examples: int, step: int = 1) -> dict[str, Any]:
    """With a `step`, each axis keeps to multiples of as much of it as all its examples do."""
    multiples = {name: math.gcd(step, *sizes) for name, sizes in found.axes.items()}
    varying = {**found.axes, **found.dtypes, **found.scalars, **found.given}
    workloads: list[dict[str, Any]] = [{name: each[at] for name, each in varying.items()} for at in range(examples)]
    for at, strides in found.strides.items():
        workloads[at]["strides"] = strides
    return {
        "description": description,
        "returns": None if found.returns == ["output"] else found.returns,
        "gradients": found.gradients or None,
        "axes": {name: {"min": 1} | ({"multiple_of": n} if n > 1 else {}) for name, n in multiples.items()},
        "dtypes": {name: list(dict.fromkeys(dtypes)) for name, dtypes in found.dtypes.items()},
        "args": copy.deepcopy(found.args),
        "workloads": workloads,
    }
