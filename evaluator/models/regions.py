"""Cuts a graph into regions: what a kernel can do better than Inductor, which fuses nothing with a product."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

import torch
from torch import fx

from evaluator.runtime.dataflow import Call, Value, hint
from evaluator.runtime.graphs import GraphTrace
from evaluator.runtime.integers import LOSSES
from evaluator.runtime.normal_forms import ATTENTION, NORMS, is_pointwise

FEW_ROWS = 16  # up to which a product is bound by reading its weights, and each block can afford to redo a norm
LOOKUPS = {"embedding"}
SELECTIONS = {"topk", "argmax"}
ACTIVATIONS = ("gelu", "silu", "relu", "tanh", "sigmoid")


@dataclass(eq=False)
class Region:
    """Calls of one graph, and a word for what they do."""

    kind: str
    calls: list[Call]


def is_weight(value: Value) -> bool:
    node = value.source.node
    is_buffer = isinstance(node, fx.Node) and node.op == "placeholder" and "_buffers_" in node.name
    return value.source.call is None and (isinstance(value.source.example, torch.nn.Parameter) or is_buffer)


def obstacle(call: Call) -> str | None:
    """Why no op can make this call."""
    if not call.function:
        return "it is not made of ATen calls on known sizes"
    draws = torch.Tag.nondeterministic_seeded in call.function.tags or call.name == "dropout"
    if draws and (call.name != ATTENTION or call.arguments["dropout_p"]):
        return "it draws random numbers"
    if call.function.namespace != "aten":
        return "it is another library's operator"
    return None


def components(calls: Iterable[Call], joined: Callable[[Call, Call], bool]) -> list[list[Call]]:
    """`joined` is asked of each producer and its consumer."""
    groups = {call: [call] for call in calls}
    for call in list(groups):
        for producer in call.producers:
            if producer in groups and groups[producer] is not groups[call] and joined(producer, call):
                groups[producer] += groups[call]
                groups.update(dict.fromkeys(groups[call], groups[producer]))
    return list({id(group): group for group in groups.values()}.values())


def rows_of(call: Call) -> int:
    result = call.results[0]
    return result.elements // max(hint(result.example.shape[-1]), 1) if result.shape else 1


class Cutter:
    """First into the chains that Inductor would fuse. Each then goes to the products that it belongs with."""

    def __init__(self, trace: GraphTrace, taken: Collection[Call] = ()) -> None:
        self.active: set[Call] = set()  # the calls that depend on a step's data; not its masks and tables
        for call in trace.calls:
            inputs = [each for each in call.operands if not each.source.call and not is_weight(each)]
            is_fed = any(each.source.dtype.is_floating_point for each in inputs) or set(call.producers) & self.active
            self.active |= {call} if is_fed or call.name in LOOKUPS else set()
        self.free = [call for call in trace.calls if call in self.active and call not in taken and not obstacle(call)]
        self.products = [call for call in self.free if call.is_product]
        self.attentions = [call for call in trace.calls if call.name == ATTENTION]
        self.routing = {call for each in self.free if each.name in SELECTIONS for call in self.routing_of(each)}
        self.chains = components(
            (call for call in self.free if not call.is_product and call.name not in LOOKUPS), self.fuses
        )
        self.chain_of = {call: chain for chain in self.chains for call in chain}
        self.regions: list[Region] = []
        self.placed: set[Call] = set()

    def routing_of(self, selection: Call) -> list[Call]:
        """A selection, what scores the choices, and what is made of the chosen scores alone."""
        found = [selection]
        for call in found:
            found += [each for each in call.producers if each.name in ("softmax", "sigmoid") and each not in found]
        values = {selection.results[0]}
        for call in self.free:
            if call.operands and all(each.source in values and each.dtype.is_floating_point for each in call.operands):
                found.append(call)
                values.update(call.results)
        return found

    def is_residual(self, call: Call) -> bool:
        """A sum of two activations that a norm follows."""
        if call.name != "add" or len(call.operands) != 2 or any(map(is_weight, call.operands)):
            return False
        after = [
            *call.consumers,
            *(each for user in call.consumers if user.name in ("pow", "square") for each in user.consumers),
        ]
        is_normed = any(each.name in (*NORMS, "mean") for each in after)
        return is_normed and all(each.source.call in self.active or not each.source.call for each in call.operands)

    def fuses(self, producer: Call, consumer: Call) -> bool:
        is_stored = any(each.is_product for each in producer.consumers) and not producer.written
        apart = (producer in self.routing) != (consumer in self.routing) or self.is_residual(consumer)
        return not (is_stored or apart or (self.is_residual(producer) and rows_of(producer) <= FEW_ROWS))

    def before(self, calls: Collection[Call]) -> list[Call]:
        found = (each for call in calls for each in call.producers if each not in calls and each in self.active)
        return list(dict.fromkeys(found))

    def after(self, calls: Collection[Call]) -> list[Call]:
        return list(dict.fromkeys(each for call in calls for each in call.consumers if each not in calls))

    def chains_among(self, calls: Iterable[Call]) -> list[list[Call]]:
        chains = (self.chain_of[call] for call in calls if call in self.chain_of and call not in self.placed)
        return list({id(chain): chain for chain in chains}.values())

    def add(self, kind: str, *parts: Iterable[Call]) -> None:
        calls = list(dict.fromkeys(call for part in parts for call in part if call not in self.placed))
        self.regions += [Region(kind, calls)] if calls else []
        self.placed.update(calls)

    def open_products(self, name: str | None = None) -> Iterable[Call]:
        return (call for call in self.products if call not in self.placed and name in (None, call.name))

    def cut(self) -> list[Region]:
        for rule in (self.experts, self.attention, self.projections, self.other_chains):
            rule()
        for region in self.regions:
            region.calls = sorted([*region.calls, *self.own_constants(region.calls)], key=lambda call: call.at)
        return self.regions

    def experts(self) -> None:
        """From the sorting of the tokens to the sum of their experts' results."""

        def is_expert(call: Call) -> bool:
            picks = (each.name == "index" and is_weight(each.operands[0]) for each in call.producers)
            return call.is_product and (call.name == "_grouped_mm" or any(picks))

        def beside(calls: list[Call]) -> list[Call]:
            near = [*self.before(calls), *self.after(calls)]
            chains = [
                chain
                for chain in self.chains_among(near)
                if not (self.is_norm(chain) or any(map(self.is_residual, chain)))
            ]
            light = [call for chain in chains for call in chain if call not in self.routing]
            return [call for call in (*light, *filter(is_expert, near)) if call not in calls and call in self.free]

        for product in filter(is_expert, self.open_products()):
            calls = [product]
            while more := beside(calls):
                calls = list(dict.fromkeys([*calls, *more]))
            self.add("experts", calls)

    def attention(self) -> None:
        """For one token, with its norms, RoPE and cache write. For more, those are a region of their own."""
        spelled_out = [
            [*self.before(chain), *chain, *self.after(chain)]
            for chain in self.chains
            if any(call.name == "softmax" for call in chain)
            and [call.name in ("matmul", "bmm") for call in (*self.before(chain), *self.after(chain))] == [True, True]
        ]
        for calls in [[call] for call in self.attentions] + spelled_out:
            feeding = [call for chain in self.chains_among(self.before(calls)) for call in chain]
            is_free = calls[0] in self.products
            if is_free and hint(calls[0].results[0].example.shape[-2]) == 1:
                self.add("attention", feeding, calls)
            else:
                self.add("rope", feeding if any(map(is_pointwise, feeding)) else [])
                self.add("attention", calls if is_free else [])

    def projections(self) -> None:
        """Products on the same input, with the chain that follows them; for few rows, with the norm before them too."""
        siblings = defaultdict(list)
        for call in self.open_products("linear"):
            siblings[call.operands[0].view].append(call)
        for products in siblings.values():
            following = [
                chain for chain in self.chains_among(self.after(products)) if self.is_epilogue(chain, products)
            ]
            norms = [chain for chain in self.chains_among(self.before(products)) if self.is_norm(chain)]
            is_normed = norms and rows_of(norms[0][-1]) <= FEW_ROWS and set(self.after(norms[0])) <= set(products)
            names = [call.name for chain in following for call in chain]
            does = "loss" if LOSSES & set(names) else next((each for each in ACTIVATIONS if each in names), "add")
            if following:
                kind = f"linear_{does}" if len(products) == 1 else f"gated_{does}"
            else:
                kind = "linear" if len(products) == 1 else "projections"
            if following or is_normed or len(products) > 1:
                self.add(f"norm_{kind}" if is_normed else kind, *(norms[:1] if is_normed else []), products, *following)

    def is_epilogue(self, chain: list[Call], products: list[Call]) -> bool:
        if any(call.name in LOSSES for call in chain):
            return True
        others = [call for call in self.before(chain) if call not in products]
        is_ready = all(call.at < products[0].at for call in others)
        return is_ready and all(map(is_pointwise, chain)) and not set(chain) & self.routing

    def is_norm(self, chain: list[Call]) -> bool:
        return any(call.name in (*NORMS, "rsqrt") for call in chain)

    def other_chains(self) -> None:
        """Inductor makes one good kernel of a pointwise chain, so only those that reduce or select are kept."""
        for chain in self.chains:
            if chain[0] in self.routing:
                self.add("routing", chain)
            elif self.is_norm(chain):
                self.add("residual_norm" if any(map(self.is_residual, chain)) else "norm", chain)
            elif named := [call.name for call in chain if call.name in ("softmax", "log_softmax", "cumsum", *LOSSES)]:
                self.add(named[0].removesuffix("_loss"), chain)

    def own_constants(self, calls: list[Call]) -> list[Call]:
        """What only this region uses, and makes of nothing or of weights: an `arange`, or one plus a gain."""

        def is_own(call: Call) -> bool:
            filling = [each for each in call.consumers if each.written]
            return set(call.consumers).union(*(each.consumers for each in filling)) <= set(calls)

        found = (each for call in calls for each in call.producers if each not in self.active and not obstacle(each))
        return [call for call in dict.fromkeys(found) if all(map(is_weight, call.operands)) and is_own(call)]
