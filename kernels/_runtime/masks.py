"""Finds the attention masks that only say "causal". transformers builds one whenever it is being compiled."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from .dataflow import hint
from .graphs import EXAMPLE, checkpoints
from .normal_forms import ATTENTION

PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


class Varies(Exception):
    """A node's value may be another in the next call."""


class Repeatable(TorchDispatchMode):
    """A mode that refuses random and unwritten values."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace != "aten" or torch.Tag.nondeterministic_seeded in func.tags or "empty" in func.__name__:
            raise Varies
        return func(*args, **(kwargs or {}))


class Constants(dict[fx.Node, Any]):
    """The values of the nodes that depend on no input. `outer` has what a checkpoint's inputs are in its caller."""

    def __init__(self, outer: dict[fx.Node, Any], at_hints: bool) -> None:
        self.outer, self.at_hints = outer, at_hints

    def size(self, size: Any) -> int:
        if isinstance(size, torch.SymInt) and not self.at_hints:
            raise Varies
        return hint(size)

    def __missing__(self, node: fx.Node) -> Any:
        example = node.meta.get(EXAMPLE)
        if isinstance(example, torch.SymInt):
            return self.size(example)
        if node in self.outer:
            return fx.node.map_arg(self.outer[node], self.__getitem__)
        is_written = isinstance(example, torch.Tensor) and example._version > 0
        if node.op not in ("call_function", "call_method") or is_written:
            raise Varies
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self.__getitem__)
        function = node.target if callable(node.target) else getattr(type(args[0]), node.target)
        with _disable_current_modes(), Repeatable():
            return self.setdefault(node, function(*args, **kwargs))


def masked_attentions(module: fx.GraphModule) -> Iterator[tuple[fx.Node, dict[str, Any]]]:
    """Those that need a gradient."""
    for node in module.graph.nodes:
        if ATTENTION in str(node.target) and getattr(node.meta.get(EXAMPLE), "requires_grad", False):
            named = dict(zip(PARAMETERS, node.args, strict=False)) | node.kwargs
            if isinstance(named.get("attn_mask"), fx.Node):
                yield node, named


def drop_causal_masks(module: fx.GraphModule, at_hints: bool = False) -> int:
    """Changes the graph in place, and returns at how many places. With a mask, a backward skips no tile.

    `at_hints` takes sizes that vary for fixed, and so gives a graph to look at, not one to run.
    """
    bodies = list(checkpoints(module))
    inputs = (zip(body.graph.find_nodes(op="placeholder"), node.args[1:], strict=True) for node, body in bodies)
    constants, count = Constants(dict(pair for pairs in inputs for pair in pairs), at_hints), 0
    for part in (module, *(body for _, body in bodies)):
        found = [(node, named) for node, named in masked_attentions(part) if is_causal(constants, named)]
        for node, named in found:
            node.args, node.kwargs = (), named | {"attn_mask": None, "is_causal": True}
        if found:
            part.recompile()
        count += len(found)
    return count


def is_causal(constants: Constants, named: dict[str, Any]) -> bool:
    try:
        mask = constants[named["attn_mask"]]
        lengths = [constants.size(named[name].meta[EXAMPLE].shape[-2]) for name in ("query", "key")]
    except Exception:  # Varies, or whatever the graph itself would raise
        return False
    if mask.dtype != torch.bool or mask.is_meta or not [*mask.shape[-2:]] == lengths == lengths[::-1]:
        return False
    with _disable_current_modes():
        return bool((mask == mask.new_ones(lengths).tril()).all())
