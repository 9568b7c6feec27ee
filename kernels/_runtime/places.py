"""Whether some calls of a graph can be made as one, and before which of its nodes."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from .dataflow import Call, Value
from .graphs import GraphTrace


class Misfit(Exception):
    """The calls are right, and can't be replaced. The message says why."""


@dataclass(eq=False)
class Place:
    """Calls of a graph, with the values that go in and come out."""

    calls: list[Call]
    inputs: dict[str, Value]
    outputs: list[Value]
    writes: dict[Call, str]  # to which input
    at: int

    @property
    def inner(self) -> set[Value]:
        return {result for call in self.calls for result in call.results if call not in self.writes}

    @property
    def trains(self) -> bool:
        return any(each.example.requires_grad for each in self.outputs)

    @property
    def gradients(self) -> list[str]:
        """The inputs that need one."""
        return [name for name, each in self.inputs.items() if self.trains and held(each).example.requires_grad]

    def hides(self, value: Value) -> bool:
        return value.source in self.inner and not set(value.lineage()) & set(self.outputs)

    def clashes(self, other: "Place") -> bool:
        def blocks(one: Place, user: Place) -> bool:
            taken = [each for each in user.inputs.values() if each.source in one.inner]
            return any(map(one.hides, taken)) or bool(taken and user.at <= one.at)

        return bool(set(self.calls) & set(other.calls)) or blocks(self, other) or blocks(other, self)


def placed(
    trace: GraphTrace,
    calls: Collection[Call],
    holders: dict[str, list[Value]],
    outputs: list[Value],
    writes: dict[Call, str],
) -> Place:
    """As early as its inputs allow, since a model may go on to change one, such as its cache's length."""
    calls = sorted(calls, key=lambda call: call.at)
    start, end, inside = calls[0].at, calls[-1].at, set(calls)

    def is_written(value: Value, before: int) -> bool:
        return any(
            held(value).born < each.at < before and each not in inside for each in trace.writes[held(value).memory]
        )

    def choose(name: str) -> Value:
        targets = {each.memory for call in writes for each in call.written if writes[call] == name}
        fitting = [each for each in holders[name] if not is_written(each, start) and targets <= {each.memory}]
        if not fitting:
            raise Misfit(f"the model changes {name} before the op could read it")
        return fitting[0]

    inputs = {name: choose(name) for name in holders}
    place = Place(calls, inputs, outputs, writes, max(start, *(held(each).born + 1 for each in inputs.values())))
    inner = place.inner
    if writes and (place.trains or any(inputs[name].example.requires_grad for name in writes.values())):
        raise Misfit("it writes in place, and a gradient is needed; run the model under torch.no_grad() if none is")
    if any(start <= at <= max(end, place.at) for at in trace.barriers):
        raise Misfit("the model changes a mode, such as autocast, among these calls")
    if any(each.source in inner or is_written(each, place.at) for each in inputs.values()):
        raise Misfit("an input is not ready, or is changed, among these calls")
    if any(each.source not in inner for call in inside - set(writes) for each in call.written):
        raise Misfit("the model writes in place where the op does not")
    for value, user in (use for source in inner for use in source.uses):
        if user not in inside and place.hides(value):
            raise Misfit(
                f"the model has another use for the result of `{value.source.call and value.source.call.name}`"
            )
    nodes = {call.at for call in calls}
    # An early view of a result would keep the old calls, which must not run ahead of a write that has moved.
    viewed = [at for each in outputs for at, _ in trace.reads[each]] if writes else []
    if any(at < place.at for at in [*readers(outputs, inside), *viewed]):
        raise Misfit("the model uses a result before the op's last input is ready")
    for call, name in writes.items():
        memory, (low, high) = inputs[name].memory, sorted((place.at, call.at))
        is_shared = any(held(each).memory == memory for other, each in inputs.items() if other != name)
        if is_shared or any(low <= at <= high and at not in nodes for at in trace.touches[memory]):
            raise Misfit(f"the model has another use for {name} while the op would write to it")
    return place


def held(value: Value) -> Value:
    """Itself, or what autocast made it of."""
    return next(each for each in value.lineage() if each.node)


def readers(outputs: list[Value], inside: set[Call]) -> Iterable[int]:
    """Where calls outside read a result."""
    for output in outputs:
        yield from (user.at for value, user in output.source.uses if user not in inside and output in value.lineage())
