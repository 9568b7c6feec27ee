"""Finds the places of a graph where an op could run."""

import contextlib
import itertools
import logging
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.utils._pytree import tree_leaves

from .dataflow import Call, Value, hint
from .dispatch import Run
from .graphs import GraphTrace, needs_gradient
from .integers import keeps_to, known_of
from .pairing import Pairing, Pattern, Unifier
from .places import Misfit, Place, placed
from .signature import LAYOUT, Point, compiled, covered, shape_of, value

MOST_PAIRINGS, MOST_GUESSES = 8, 32
MARK = 0.012345678  # times its place: a float argument, as it shows among a trace's constants
NEAR = 0.7  # of an op's calls that must agree for a miss to be worth telling


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Fake tensors log a traceback for an error that they then raise."""
    log, silence = logging.getLogger("torch._subclasses.fake_tensor"), logging.Filter("nothing")
    log.addFilter(silence)
    try:
        yield
    finally:
        log.removeFilter(silence)


@dataclass(eq=False)
class Sought:
    """An op, as far as finding it goes."""

    name: str
    signature: Mapping[str, Any]
    reference: Run
    points: Sequence[Point]  # its workloads
    gradients: Sequence[str] = ()  # of an op for training
    sketched: dict[torch.device, list[tuple[Point, Pattern]]] = field(default_factory=dict, init=False)

    @cached_property
    def fixed(self) -> Point:
        return {name: size for name, size in self.signature["axes"].items() if isinstance(size, int)}

    @cached_property
    def marks(self) -> dict[str, float]:
        args = self.signature["args"].items()
        return {name: MARK * at for at, (name, arg) in enumerate(args, 1) if arg.get("type") == "float"}

    def sketches(self, device: torch.device) -> list[tuple[Point, Pattern]]:
        """For each choice of scalars and optional tensors among its workloads: that choice, and the calls it makes."""
        if device not in self.sketched:
            chosen = self.signature["args"].keys() - self.signature["axes"].keys()
            kinds = {str(kind := {k: v for k, v in each.items() if k in chosen}): (kind, each) for each in self.points}
            with FakeTensorMode(allow_non_fake_inputs=True):
                like = torch.empty(0, device=device)
            traced = ((kind, self.traced(self.fixed | point | self.marks, like)) for kind, point in kinds.values())
            self.sketched[device] = [(kind, pattern) for kind, pattern in traced if pattern]
        return self.sketched[device]

    def traced(self, point: Point, like: torch.Tensor) -> Pattern | None:
        try:
            with quietly():
                return Pattern(self.signature, self.reference, point, like)
        except Exception:  # a reference may read its tensors' values, or refuse these sizes
            return None

    def allows(self, point: Point) -> bool:
        return covered(self.signature, point) and all(value(rule, point) for rule in self.signature["rules"])


@dataclass(eq=False)
class Match:
    """An op, and a place where the graph does just what its reference does."""

    op: Sought
    pattern: Pattern
    place: Place

    @property
    def point(self) -> Point:
        """With the sizes of the call that is being compiled."""
        return at_hints(self.pattern.point)

    def guard(self) -> None:
        """Makes the compiled graph serve only the sizes that the spec allows, and the floats that were matched."""
        self.op.allows(self.pattern.point)
        for item in tree_leaves([call.arguments for call in self.place.calls]):
            if isinstance(item, torch.SymFloat | torch.SymBool):
                guard_scalar(item)


def at_hints(point: Point) -> Point:
    return {name: tuple(map(hint, each)) if isinstance(each, tuple) else hint(each) for name, each in point.items()}


@dataclass
class Finder:
    """Looks for ops in one graph. `misses` has each place that nearly matched: the op, why not, and a call there."""

    trace: GraphTrace
    misses: list[tuple[str, str, Call]] = field(default_factory=list)
    patterns: dict[tuple[Any, ...], Pattern | None] = field(default_factory=dict)

    @cached_property
    def by_name(self) -> dict[str, list[Call]]:
        calls = defaultdict(list)
        for call in self.trace.calls:
            calls[call.name].append(call)
        return calls

    @cached_property
    def device(self) -> torch.device:
        """A GPU, if the graph has one: some operators exist only there."""
        devices = {result.example.device for call in self.trace.calls for result in call.results}
        return max(devices, key=lambda each: each.type == "cuda", default=torch.device("cpu"))

    def find(self, op: Sought, among: Collection[Call] | None = None) -> list[Match]:
        found, missed = dict[frozenset[Call], Match](), dict[Call, tuple[int, str]]()
        for kind, sketch in op.sketches(self.device):
            for first in self.by_name.get(sketch.roots[0].name, ()):
                if (among is not None and first not in among) or (op.gradients and not needs_gradient(first.node)):
                    continue
                if any(first in calls and len(calls) >= len(sketch.calls) for calls in found):
                    continue
                outcome = self.at(op, kind, sketch, first)
                if isinstance(outcome, Match):
                    found[frozenset(outcome.place.calls)] = outcome
                elif outcome[0] >= max(NEAR * len(sketch.calls), 2):
                    missed[first] = max(missed.get(first, outcome), outcome)
        self.misses += [(op.name, why, first) for first, (_, why) in missed.items()]
        return list(found.values())

    def at(self, op: Sought, kind: Point, sketch: Pattern, first: Call) -> Match | tuple[int, str]:
        """The match, or else how many calls agreed and what then differed."""
        loose, reasons = Unifier(sketch), list[tuple[int, str]]()
        for pairing in itertools.islice(self.pairings(loose, first), MOST_PAIRINGS):
            for point in itertools.islice(points_for(op, kind, pairing), MOST_GUESSES):
                try:
                    return self.exactly(op, point, first, pairing)
                except Misfit as why:
                    reasons.append((op.allows(at_hints(point)), str(why)))
            reasons.append((-1, unfitting(op.signature, pairing)))
        return (len(sketch.calls), max(reasons, key=lambda each: each[0])[1]) if reasons else loose.nearest

    def pairings(
        self, unifier: Unifier, first: Call, among: Mapping[str, list[Call]] | None = None
    ) -> Iterator[Pairing]:
        root, *others = unifier.pattern.roots
        for pairing in unifier.calls(root, first, Pairing({}, {})):
            yield from unifier.roots(others, first, among or self.by_name, pairing)

    def exactly(self, op: Sought, point: Point, first: Call, loose: Pairing) -> Match:
        if not op.allows(sizes := at_hints(point)):
            raise Misfit(outside(op, sizes))
        like = first.results[0].example
        if (key := (op, str(point), like.device)) not in self.patterns:
            self.patterns[key] = op.traced(point, like)
        if not (pattern := self.patterns[key]):
            raise Misfit("the reference fails at these sizes")
        among = defaultdict(list)
        for call in loose.calls.values():
            among[call.name].append(call)
        unifier = Unifier(pattern, exactly=True)
        pairing = next(self.pairings(unifier, first, among), None)
        if pairing is None:
            raise Misfit(unifier.nearest[1] or "the model's calls are linked in another way")
        if unused := set(pattern.args.values()) - pairing.holders.keys():
            raise Misfit(f"the reference makes no use of {min(unused)}, so nothing tells what to pass for it")
        outputs = [self.output(pairing, each) for each in pattern.results]
        writes = {pairing.calls[call]: name for call, name in pattern.writes.items()}
        for ours, name in pattern.args.items():
            if name in writes.values():  # a reshape might copy it
                pairing.holders[name] = [each for each in pairing.holders[name] if each.shape == ours.shape]
        place = placed(self.trace, pairing.calls.values(), pairing.holders, outputs, writes)
        if place.trains and not op.gradients:
            raise Misfit("a gradient is needed; run the model under torch.no_grad() if none is")
        if lacking := set(place.gradients) - set(op.gradients):
            raise Misfit(f"{min(lacking)} needs a gradient, and is not among the spec's `gradients`")
        for name, holder in place.inputs.items():
            arg, is_integer = (
                op.signature["args"][name],
                not holder.dtype.is_floating_point and holder.dtype != torch.bool,
            )
            if arg.get("as_built") or (is_integer and not keeps_to(arg, known_of(holder, place.calls), point)):
                raise Misfit(f"the spec assumes something of the values in {name} that the model does not guarantee")
        return Match(op, pattern, place)

    def output(self, pairing: Pairing, ours: Value) -> Value:
        """The graph's first value that is this result."""
        assert ours.source.call
        source = pairing.calls[ours.source.call].results[ours.source.index]
        seen = [each for used, _ in source.uses for each in [*used.lineage()][::-1]]
        found = next((each for each in [source, *seen] if each.node and each.view[1:] == ours.view[1:]), None)
        if found is None:
            raise Misfit(f"the model casts or rearranges the result of `{ours.source.call.name}` in another way")
        return found


def unfitting(signature: Mapping[str, Any], pairing: Pairing) -> str:
    for name, holders in pairing.holders.items():
        wanted = signature["dtypes"].get(dtype := signature["args"][name]["dtype"], [dtype])
        if not any(dtype_of(each) in wanted for each in holders):
            return f"{name} is {dtype_of(holders[-1])}, not {' or '.join(wanted)}"
    return "its tensors' sizes do not fit the op's arguments"


def dtype_of(holder: Value) -> str:
    return str(holder.dtype).removeprefix("torch.")


def outside(op: Sought, point: Point) -> str:
    axes = op.signature["axes"]
    if rule := next((rule for rule in op.signature["rules"] if not value(rule, point)), None):
        return f"{rule} must hold, but {', '.join(f'{k}={point[k]}' for k in compiled(rule).co_names if k in point)}"
    past = (name for name in axes if not covered({"axes": {name: axes[name]}, "args": {}}, point))
    return next((f"{name}={point[name]} is outside the spec" for name in past), "a string is outside the spec")


def points_for(op: Sought, kind: Point, pairing: Pairing) -> Iterator[Point]:
    """Guesses, the likeliest first. The reference is then traced at each, and compared in full."""
    known = op.fixed | kind | {LAYOUT: 0}
    for ours, theirs in pairing.calls.items():
        for key, constant in ours.constants.items():
            for name in (name for name, mark in op.marks.items() if isinstance(constant, float) and constant == mark):
                known |= {name: float(given)} if isinstance(given := theirs.constants.get(key), int | float) else {}

    def telling(name: str) -> tuple[bool, int]:
        rank = len(op.signature["args"][name]["shape"])
        return all(len(each.shape) != rank for each in pairing.holders[name]), -rank

    tensors = [(op.signature["args"][name], pairing.holders[name]) for name in sorted(pairing.holders, key=telling)]
    return completed(op.signature, tensors, known)


def completed(signature: Mapping[str, Any], tensors: list[tuple[Any, list[Value]]], known: Point) -> Iterator[Point]:
    if not tensors:
        dtypes = {name: each[0] for name, each in signature["dtypes"].items()}
        yield from [dtypes | known] if signature["axes"].keys() <= known.keys() else []
        return
    (arg, holders), *rest = tensors
    guesses: dict[str, Point] = {}
    for holder in holders:
        dtype, variable = dtype_of(holder), arg["dtype"]
        if dtype in ([known[variable]] if variable in known else signature["dtypes"].get(variable, [variable])):
            typed = {variable: dtype} if variable in signature["dtypes"] else {}
            found = sizes_from(list(holder.example.shape), arg["shape"], signature["axes"], known)
            guesses |= {str(each | typed): each | typed for each in [*found, {}]}
    for guess in sorted(guesses.values(), key=lambda each: -len(each)):
        yield from completed(signature, rest, known | guess)


def sizes_from(sizes: list[Any], dims: list[Any], axes: Mapping[str, Any], known: Point) -> Iterator[Point]:
    """What a tensor's shape, or else its number of elements, says of the axes that are not yet known."""
    unknown = [dim for dim in dims if dim in axes and dim not in known]
    count, extra = math.prod(sizes), len(sizes) - len(dims)
    ranked = [at for at, dim in enumerate(dims) if isinstance(axes.get(dim), dict) and "rank" in axes[dim]]
    if ranked and extra >= -1:
        sizes[ranked[0] : ranked[0] + extra + 1] = [tuple(sizes[ranked[0] : ranked[0] + extra + 1])]
    elif extra > 0:
        sizes[: extra + 1] = [math.prod(sizes[: extra + 1])]
    if len(sizes) == len(dims):
        given = at_hints(dict(zip(dims, sizes, strict=True)))
        if all(size == given[name] for name, size in at_hints(known).items() if name in given):
            yield {dim: size for dim, size in zip(dims, sizes, strict=True) if dim in unknown}
    if len(unknown) == 1 and not ranked and all(dim in axes or isinstance(dim, int) for dim in dims):
        others = math.prod(shape_of([dim for dim in dims if dim not in unknown], known))
        if hint(others) and hint(count) % hint(others) == 0:
            yield {unknown[0]: count // others}
