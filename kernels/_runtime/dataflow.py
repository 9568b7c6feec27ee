"""A graph of ATen calls, in which each tensor is a value that never changes: a write makes a new one."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx
from torch.multiprocessing.reductions import StorageWeakRef

from . import views
from .views import Change, Shape, View


@dataclass(eq=False, repr=False)
class Value:
    """An input, a result of a call, or a view of either."""

    shape: Shape
    dtype: torch.dtype
    example: Any = None  # a fake tensor; None for a view that only a normal form has
    call: "Call | None" = None
    index: int = 0  # among the call's results
    parent: "Value | None" = None  # of a view
    change: Change = views.same  # from its parent
    node: fx.Node | None = None  # of Dynamo's graph, which holds it from `born` on
    born: int = 0
    uses: list[tuple["Value", "Call"]] = field(default_factory=list)  # of a source: each view of it that a call reads
    view: View = field(init=False)

    def __post_init__(self) -> None:
        self.view = (self.parent and self.change(self.parent.view)) or views.whole(self, self.shape)
        if self.view.source is self:
            self.parent = None

    @property
    def source(self) -> "Value":
        return self.view.source

    @property
    def memory(self) -> StorageWeakRef:
        return memory_of(next(each for each in self.lineage() if each.example is not None).example)

    @property
    def elements(self) -> int:
        """In the call that is being compiled."""
        return hint(self.example.numel())

    def lineage(self) -> Iterator["Value"]:
        """From itself to its source."""
        yield self
        yield from self.parent.lineage() if self.parent else ()

    def seen(self, change: Change, shape: Shape) -> "Value":
        return Value(shape, self.dtype, parent=self, change=change)

    def rebased(self, start: View) -> View | None:
        """What it would be a view of, if its source were that view."""
        if self.parent is None:
            return start
        view = self.parent.rebased(start)
        return view and self.change(view)


@dataclass(eq=False, repr=False)
class Call:
    """One ATen call, as it was made and in its normal form. What can't be looked into has no `function`."""

    function: Any
    arguments: dict[str, Any]  # by the schema's names, with values for tensors
    results: list[Value] = field(default_factory=list)
    written: list[Value] = field(default_factory=list)
    node: fx.Node | None = None
    at: int = 0  # that node's place in its graph

    name: str = ""
    operands: list[Value] = field(default_factory=list)
    constants: dict[str, Any] = field(default_factory=dict)

    @property
    def is_product(self) -> bool:
        """Inductor leaves these to a library, and fuses nothing with them. `upsample_bilinear2d` has only the name."""
        named = any(word in self.name for word in ("linear", "matmul", "attention", "conv")) or self.name.endswith("mm")
        return named and len(self.operands) > 1

    @property
    def producers(self) -> list["Call"]:
        return [each.source.call for each in self.operands if each.source.call]

    @property
    def consumers(self) -> list["Call"]:
        return list(dict.fromkeys(call for each in self.results for _, call in each.uses))


def memory_of(tensor: torch.Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def shape_of_tensor(tensor: torch.Tensor) -> Shape:
    return tuple(map(views.plain, tensor.shape))


def hint(size: Any) -> Any:
    """A size that varies, as it was in the call that is being compiled. This adds no guard."""
    return size.node.hint if isinstance(size, torch.SymInt) else size
