"""Puts ops into a graph of Dynamo's. Its inputs stay as they are, with the marks that CUDA graphs depend on."""

import operator
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch._inductor.inductor_prims import force_stride_order
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from .dataflow import Value, hint
from .graphs import EXAMPLE, GraphTrace
from .installed import Installed, Order
from .matching import Match, at_hints
from .pairing import leading
from .places import held
from .signature import dense_strides, strides_of
from .views import Shape, plain, product


def order_of(tensor: torch.Tensor) -> Order:
    if hint_strides(tensor) == without_ones(tensor, dense_strides([*map(hint, tensor.shape)])):
        return tuple(range(tensor.dim()))
    return tuple(sorted(range(tensor.dim()), key=lambda dim: -hint(tensor.stride(dim))))


def without_ones(tensor: torch.Tensor, strides: Sequence[Any]) -> list[int]:
    return [hint(stride) for size, stride in zip(tensor.shape, strides, strict=True) if hint(size) != 1]


def hint_strides(tensor: torch.Tensor) -> list[int]:
    return without_ones(tensor, tensor.stride())


def dense(shape: Shape) -> Shape:
    return tuple(product(shape[dim + 1 :]) for dim in range(len(shape)))


def undoing(order: Order) -> Order:
    return tuple(map(order.index, range(len(order))))


def layout(match: Match) -> int:
    """The number of the workloads' layout that the graph's tensors have, or else 0: they are then made contiguous."""
    point = at_hints(match.pattern.point)

    def has(ours: Value, table: dict[str, Any]) -> bool:
        holder, dims = match.place.inputs[match.pattern.args[ours]], table.get(match.pattern.args[ours])
        strides = dims and holder.shape == ours.shape and strides_of(dims, [*map(hint, ours.example.shape)], point)
        return not dims or bool(strides and without_ones(holder.example, strides) == hint_strides(holder.example))

    layouts = enumerate(match.op.signature.get("layouts", []), 1)
    fitting = [
        (len(table), number) for number, table in layouts if all(has(each, table) for each in match.pattern.args)
    ]
    return max(fitting, default=(0, 0))[1]


class Rewriter:
    """Replaces matches that do not clash."""

    def __init__(self, graph: fx.Graph, trace: GraphTrace) -> None:
        self.graph, self.trace = graph, trace
        self.tracer = fx.proxy.GraphAppendingTracer(graph)
        self.replaced: dict[Value, fx.Node] = {}
        self.shared: dict[tuple[Any, ...], fx.Node] = {}
        self.sizes: dict[Any, fx.Proxy] = {}
        for node in graph.find_nodes(op="placeholder"):
            if isinstance(example := node.meta.get(EXAMPLE), torch.SymInt):
                self.sizes.setdefault(plain(example), fx.Proxy(node, self.tracer))

    def replace(self, matches: list[Match]) -> None:
        self.takers = Counter(each for match in matches for each in match.place.inputs.values())
        for match in sorted(matches, key=lambda match: match.place.at):
            with self.graph.inserting_before(self.trace.nodes[match.place.at]):
                self.insert(match)
        for value, node in self.replaced.items():
            for at, source in self.trace.reads[value]:
                if self.trace.nodes[at] > node:
                    self.trace.nodes[at].replace_input_with(source, node)
        for call in (call for match in matches for call in match.place.writes):
            assert call.node
            call.node.replace_all_uses_with(call.node.all_input_nodes[0])
        calls = [(call, match) for match in matches for call in match.place.calls]
        kept = {call.node for call, match in calls if call.written and call not in match.place.writes}
        spent = ({call.node for call, _ in calls} - kept) | self.trace.views
        self.graph.eliminate_dead_code(lambda node: node not in spent)
        self.count_last({each.node for each in self.takers} & set(self.graph.find_nodes(op="placeholder")))

    def count_last(self, taken: set[fx.Node | None]) -> None:
        """Each layer of a cache adds to its own length, and Inductor would launch a kernel for each between our ops.

        Those that nothing reads afterwards are made as one, at the end.
        """
        steps = defaultdict(list)
        for call in self.trace.calls:
            if call.name == "add_" and len(call.operands) == 1 and call.node and not call.node.users:
                (counter,), step = call.written, call.arguments["other"]
                is_last = self.trace.touches[counter.memory][-1] == call.at and not counter.example.is_floating_point()
                if is_last and counter.node and counter.node in taken and type(step) is int:
                    steps[step * call.arguments["alpha"]].append(counter.node)
                    self.graph.erase_node(call.node)
        for step, counters in steps.items():
            with self.graph.inserting_before(self.trace.nodes[-1]):
                self.graph.call_function(torch._foreach_add_, (counters, step))

    def insert(self, match: Match) -> None:
        op, pattern, place = match.op, match.pattern, match.place
        assert isinstance(op, Installed)
        number = layout(match)
        as_they_are = {*place.writes.values(), *(op.signature["layouts"][number - 1] if number else ())}
        tensors = {
            name: self.argument(place.inputs[name], ours.shape, name in as_they_are)
            for ours, name in pattern.args.items()
        }
        args = [
            tensors.get(name) if "shape" in arg else self.scalar(pattern.point[name])
            for name, arg in op.signature["args"].items()
        ]
        results = list(zip(pattern.results, place.outputs, strict=True))
        # The pattern was traced on contiguous arguments, and a result's strides may follow theirs.
        orders = [
            order_of((theirs if number and ours.shape == theirs.shape else ours).example) for ours, theirs in results
        ]
        called = self.graph.call_function(op.operator(orders), tuple(args))
        for at, (ours, theirs) in enumerate(results):
            node = self.graph.call_function(operator.getitem, (called, at)) if len(orders) > 1 else called
            node = self.reshaped(self.permuted(node, undoing(orders[at])), ours.shape, theirs.shape)
            order = order_of(theirs.example)
            if order != orders[at] or ours.shape != theirs.shape:  # a `view` after it needs its strides
                node = self.permuted(self.method("contiguous", self.permuted(node, order)), undoing(order))
            self.replaced[theirs] = node

    def argument(self, holder: Value, shape: Shape, as_it_is: bool) -> fx.Node:
        node = self.node_of(holder)
        if as_it_is:
            return node
        if (key := (holder, shape)) not in self.shared or self.trace.writes[held(holder).memory]:
            at = leading(holder, shape)
            node = self.reshaped(node, holder.shape, shape[at:])
            node = self.method("expand", node, self.shape(shape)) if at else node
            node = self.method("contiguous", node)
            # Inductor would otherwise compute and store a mask again for each layer.
            is_shared = self.takers[holder] > 1 and holder.source.call and holder not in self.replaced
            if is_shared and not held(holder).example.requires_grad:
                node = self.graph.call_function(force_stride_order, (node, self.shape(dense(shape))))
            self.shared[key] = node
        return self.shared[key]

    def node_of(self, value: Value) -> fx.Node:
        if value in self.replaced:
            return self.replaced[value]
        assert value.node or value.parent
        return value.node or self.method("to", self.node_of(value.parent), value.dtype)  # type: ignore[arg-type]

    def method(self, name: str, *args: Any) -> fx.Node:
        return self.graph.call_method(name, args)

    def permuted(self, node: fx.Node, order: Order) -> fx.Node:
        return node if order == tuple(sorted(order)) else self.method("permute", node, order)

    def reshaped(self, node: fx.Node, shape: Shape, to: Shape) -> fx.Node:
        return node if shape == to else self.method("reshape", node, self.shape(to))

    def shape(self, shape: Shape) -> list[Any]:
        return [
            size if isinstance(size, int) else sympy_interp(PythonReferenceAnalysis, self.sizes, size).node
            for size in shape
        ]

    def scalar(self, item: Any) -> Any:
        return self.shape((plain(item),))[0] if isinstance(item, torch.SymInt) else item
