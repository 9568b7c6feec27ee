"""Traces a graph of Dynamo's, and keeps which of its nodes holds, reads and writes each value."""

import contextlib
import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx
from torch._higher_order_ops.wrap import tag_activation_checkpoint
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._pytree import tree_leaves

from .dataflow import Value, hint, memory_of, shape_of_tensor
from .normal_forms import ATTENTION
from .tracing import Trace, tensors_in

EXAMPLE = "example_value"
NUMBERS = (int, float, torch.Size, torch.SymInt, torch.SymFloat, torch.SymBool)
SIZED = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)
QUERIES = {"size", "stride", "dim", "numel", "storage_offset", "sym_size", "sym_numel", getattr}


class GraphTrace(Trace):
    """Of a graph of Dynamo's. Each node is run again on its examples, and the graph is left as it is."""

    def __init__(self, graph: fx.Graph) -> None:
        super().__init__()
        self.nodes = list(graph.nodes)
        self.reads: dict[Value, list[tuple[int, fx.Node]]] = defaultdict(list)  # which node takes it, from which other
        self.touches: dict[Any, list[int]] = defaultdict(list)  # by memory: the nodes that read or write it
        self.barriers: list[int] = []  # the nodes that may change a mode, such as autocast
        self.views: set[fx.Node] = set()  # the nodes that only rearrange a tensor, or give a size
        examples = tensors_in([node.meta.get(EXAMPLE) for node in self.nodes])
        if not examples or not all(isinstance(each, FakeTensor) and each.layout == torch.strided for each in examples):
            return
        self.fake_mode = examples[0].fake_mode  # type: ignore[attr-defined]
        for node in self.nodes:
            tie_sizes(node)
        torch.clear_autocast_cache()
        with contextlib.ExitStack() as self.autocasts:
            self.entered: dict[fx.Node, contextlib.ExitStack] = {}
            for at, node in enumerate(self.nodes):
                self.at, self.node = at, node
                self.step(node)
        torch.clear_autocast_cache()
        self.forget_unused({memory_of(each) for each in tensors_in(examples_of(graph.find_nodes(op="placeholder")))})

    def forget_unused(self, inputs: set[Any]) -> None:
        """Inductor will drop a call whose results nobody reads, so it must not keep an op out."""
        unused = set()
        for call in reversed(self.calls):
            is_seen = any(each.uses for each in call.results) or any(each.memory in inputs for each in call.written)
            if call.function and call.results and not is_seen:
                unused.add(call)
                for source in {each.source for each in call.operands}:
                    source.uses = [use for use in source.uses if use[1] is not call]
        self.calls = [call for call in self.calls if call not in unused]

    def step(self, node: fx.Node) -> None:
        example, sources = node.meta.get(EXAMPLE), [each for each in node.all_input_nodes if EXAMPLE in each.meta]
        if node.target is torch.amp._enter_autocast:
            self.entered[node] = self.autocasts.enter_context(contextlib.ExitStack())
            self.entered[node].enter_context(torch.autocast(*node.args))  # type: ignore[arg-type]
        elif node.target is torch.amp._exit_autocast:
            self.entered[node.all_input_nodes[0]].close()
        if node.target is torch._C._log_api_usage_once:
            return
        if isinstance(example, NUMBERS) and (node.target in QUERIES or not tensors_in(examples_of(sources))):
            self.views |= {node} if node.op != "placeholder" and not isinstance(example, torch.SymBool) else set()
            return
        given = [self.value(tensor) for tensor in tensors_in(examples_of(sources))]
        for source in (each for each in sources if isinstance(each.meta[EXAMPLE], torch.Tensor)):
            self.reads[self.value(source.meta[EXAMPLE])].append((self.at, source))
        made, count = tensors_in(example), len(self.calls)
        values = self.rerun(node) if made or node.target is operator.setitem else None
        if values is None or len(values) != len(made):
            is_input = node.op in ("placeholder", "get_attr")
            call = None if is_input else self.opaque(given, writes=node.op != "output" and node.target != "item")
            values = [Value(shape_of_tensor(each), each.dtype, each, call, at) for at, each in enumerate(made)]
            self.barriers += [self.at] if call and example is None else []
        elif len(self.calls) == count and not any(map(self.is_written_now, given)):
            self.views.add(node)
        if len(self.calls) > count or {memory_of(each) for each in made} - {each.memory for each in given}:
            for value in given:
                self.touches[value.memory].append(self.at)
        for tensor, value in zip(made, values, strict=True):
            self.adopt(tensor, value, node if tensor is example else None)

    def is_written_now(self, value: Value) -> bool:
        return any(call.at == self.at for call in self.writes[value.memory][-1:])

    def rerun(self, node: fx.Node) -> list[Value] | None:
        """The values of its results. None for what is not made of plain ATen calls on known sizes."""
        examples = examples_of(node.all_input_nodes)
        if node.op not in ("call_function", "call_method") or isinstance(node.target, torch._ops.HigherOrderOperator):
            return None
        sized = [each for each in tree_leaves([examples, node.meta.get(EXAMPLE)]) if isinstance(each, SIZED)]
        if any(each is None for each in examples) or any(map(free_unbacked_symbols, sized)):
            return None
        if reshapes_in_place(node):
            raise Untraceable(f"it calls {node.target}, which changes a tensor's shape in place")
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda each: each.meta[EXAMPLE])
        function = node.target if callable(node.target) else getattr(type(args[0]), node.target)
        count = len(self.calls)
        try:
            with self.recording(self.fake_mode):
                result = function(*args, **kwargs)
        except Exception:  # whatever it is, Inductor gets it as it was
            return None
        values = list(map(self.value, tensors_in(result)))
        if len(self.calls) == count and stops_gradient(node):
            cut = self.opaque(values)
            return [Value(each.shape, each.dtype, each.example, cut, at) for at, each in enumerate(values)]
        return values

    def adopt(self, tensor: torch.Tensor, value: Value, node: fx.Node | None) -> None:
        """The graph's own example stands for the value from here on."""
        if value.shape != shape_of_tensor(tensor):  # run again, the call took a size that varies for a fixed one
            value = Value(shape_of_tensor(tensor), tensor.dtype, tensor, self.opaque([value]))
        elif value.example is not tensor and (value.node or not value.call or value.call.at != self.at):
            value = Value(value.shape, value.dtype, tensor, parent=value)  # one run copied, and the other did not
        value.example = tensor
        if value.node is None and node:
            value.node, value.born = node, self.at
        self.hold(tensor, value)


class Untraceable(Exception):
    """A graph whose examples can't be trusted, so that nothing in it is replaced."""


def checkpoints(module: fx.GraphModule) -> Iterator[tuple[fx.Node, fx.GraphModule]]:
    """Each call of a checkpoint, with its graph. One that several calls share stays closed."""
    for node in module.graph.find_nodes(op="call_function", target=tag_activation_checkpoint):
        if len((body := node.all_input_nodes[0]).users) == 1:
            yield node, (inner := getattr(module, str(body.target)))
            yield from checkpoints(inner)


def traces_of(module: fx.GraphModule) -> list[tuple[fx.GraphModule, GraphTrace]]:
    """Of a graph, and then of its checkpoints. None, if one of them can't be trusted."""
    try:
        return [(each, GraphTrace(each.graph)) for each in (module, *(body for _, body in checkpoints(module)))]
    except Untraceable:
        return []


def needs_gradient(node: fx.Node | None) -> bool:
    return bool(node and any(each.requires_grad for each in tensors_in(node.meta.get(EXAMPLE))))


def examples_of(nodes: Sequence[fx.Node]) -> list[Any]:
    return [node.meta.get(EXAMPLE) for node in nodes]


def tie_sizes(node: fx.Node) -> None:
    """Sizes that must be equal for a call to run become one symbol. On fake tensors PyTorch lets some stay apart."""
    is_attention, pairs = ATTENTION in str(node.target), list[tuple[Any, Any]]()
    if not is_attention and node.target != "index_copy_":
        return
    names = ("query", "key", "value", "attn_mask") if is_attention else ("self", "dim", "index", "source")
    named: dict[str, Any] = dict(zip(names, node.args, strict=False)) | node.kwargs
    sizes = {name: [*each.meta[EXAMPLE].shape] for name, each in named.items() if is_tensor_node(each)}
    if is_attention and sizes.keys() >= set(names[:3]):
        pairs += [*zip(sizes["key"][:-1], sizes["value"], strict=False), (sizes["query"][-1], sizes["key"][-1])]
        pairs += [(sizes["attn_mask"][-1], sizes["key"][-2])] if sizes.get("attn_mask") else []
    elif sizes.keys() >= {"self", "source"} and isinstance(dim := named["dim"], int):
        pairs += zip(sizes["self"], sizes["source"], strict=False)
        del pairs[dim : dim + 1 or None]
    for one, other in pairs:
        if hint(one) is not None and hint(one) == hint(other):
            bool(one == other)  # which adds the guard


def is_tensor_node(item: Any) -> bool:
    return isinstance(item, fx.Node) and isinstance(item.meta.get(EXAMPLE), torch.Tensor)


def stops_gradient(node: fx.Node) -> bool:
    """As `detach` does. Its values are a view's, but an op that took it for one would pass the gradient on."""
    is_float = any(each.is_floating_point() for each in tensors_in(node.meta.get(EXAMPLE)))
    return is_float and not needs_gradient(node) and any(map(needs_gradient, node.all_input_nodes))


def reshapes_in_place(node: fx.Node) -> bool:
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    packet = getattr(torch.ops.aten, name, None) if name.endswith("_") and not name.startswith("_") else None
    return packet is not None and any(
        torch.Tag.inplace_view in getattr(packet, each).tags for each in packet.overloads()
    )
