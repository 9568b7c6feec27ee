"""A script's graphs, with the sizes at which each was called."""

import copy
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from evaluator.models.script import Step, run_script
from evaluator.runtime.graphs import EXAMPLE, GraphTrace, traces_of
from evaluator.runtime.masks import drop_causal_masks
from evaluator.runtime.views import Sizes, at, plain


@dataclass(eq=False)
class Captured:
    """One graph. `calls` counts its calls by the values of its symbols."""

    step: str
    trace: GraphTrace
    calls: Counter[tuple[tuple[Any, int], ...]] = field(default_factory=Counter)

    def sizes(self) -> list[tuple[Sizes, int]]:
        """For each size that it was called at: what gives an expression's value there, and how many calls."""
        return [(at(dict(symbols)), count) for symbols, count in self.calls.items()]


def capture(argv: list[str]) -> list[Captured]:
    """The script runs eagerly all the same."""
    graphs: list[Captured] = []

    def backend(step: Step, module: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        drop_causal_masks(planned := copy.deepcopy(module), at_hints=True)
        calls = Counter[tuple[tuple[Any, int], ...]]()
        graphs.extend(Captured(step.name, trace, calls) for _, trace in traces_of(planned))
        examples = [node.meta.get(EXAMPLE) for node in module.graph.find_nodes(op="placeholder")]
        symbols = {at: plain(each) for at, each in enumerate(examples) if isinstance(each, torch.SymInt)}

        def counted(*args: Any) -> Any:
            calls[tuple((symbol, args[at]) for at, symbol in symbols.items() if not isinstance(symbol, int))] += 1
            return module.forward(*args)

        return counted

    run_script(argv, backend, dynamic=True)
    return [graph for graph in graphs if graph.calls and graph.trace.calls]
