"""Which elements of a tensor a view has, in row-major order. Shapes play no part, so a reshape changes nothing."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

Size = Any  # an int, or a SymPy expression in the sizes that vary. Comparing those adds no guard to a compiled graph
Sizes = Callable[[Size], int]
Shape = tuple[Size, ...]
Run = tuple[Size, Size]  # a length and a stride


class View(NamedTuple):
    """Two views that are equal hold the same values in the same order."""

    source: Any
    offset: Size
    runs: tuple[Run, ...]  # outermost first
    casts: tuple[torch.dtype, ...]


Change = Callable[[View], View | None]  # None where the result is no view


def plain(size: Any) -> Size:
    size = size.node.expr if isinstance(size, torch.SymInt) else size
    return size if isinstance(size, int) else int(size) if size.is_Integer else size.expand()


def at(symbols: dict[Any, int]) -> Sizes:
    """What gives a size's value, where its symbols have these."""
    return lambda size: size if isinstance(size, int) else int(size.xreplace(symbols))


def product(sizes: Iterable[Size]) -> Size:
    return plain(functools.reduce(operator.mul, sizes, 1))


def quotient(size: Size, part: Size) -> Size | None:
    """None unless the division is always exact."""
    if isinstance(size, int) and isinstance(part, int):
        return size // part if part and size % part == 0 else None
    ratio = size / part
    ratio = ratio if ratio.is_integer else ratio.cancel()
    return plain(ratio) if ratio.is_integer else None


def merged(runs: Iterable[Run]) -> tuple[Run, ...]:
    kept: list[Run] = []
    for length, stride in (run for run in runs if run[0] != 1):
        if kept and kept[-1][1] == product((length, stride)):
            length = product((kept.pop()[0], length))
        kept.append((length, stride))
    return tuple(kept)


def whole(source: Any, shape: Shape) -> View:
    return View(source, 0, merged([(product(shape), 1)]), ())


def by_dimension(view: View, shape: Shape) -> list[list[Run]] | None:
    runs, dims = list(view.runs), list[list[Run]]()
    for size in shape:
        dims.append([])
        while size != 1:
            if not runs:
                return None
            length, stride = runs.pop(0)
            if (rest := quotient(size, length)) is None:
                if (inner := quotient(length, size)) is None:
                    return None
                runs.insert(0, (inner, stride))
                length, stride, rest = size, product((stride, inner)), 1
            dims[-1].append((length, stride))
            size = rest
    return dims


def rearranged(shape: Shape, arrange: Callable[[list[list[Run]]], Iterable[list[Run]]]) -> Change:
    def change(view: View) -> View | None:
        dims = by_dimension(view, shape)
        return None if dims is None else view._replace(runs=merged(run for dim in arrange(dims) for run in dim))

    return change


def same(view: View) -> View:
    return view


def cast(dtype: torch.dtype) -> Change:
    return lambda view: view._replace(casts=(*view.casts, dtype))


def permuted(shape: Shape, order: Sequence[int]) -> Change:
    return rearranged(shape, lambda dims: [dims[at] for at in order])


def expanded(shape: Shape, to: Shape) -> Change:
    shape = (1,) * (len(to) - len(shape)) + shape
    if shape == to:
        return same
    return rearranged(shape, lambda dims: [dim or [(size, 0)] for dim, size in zip(dims, to, strict=True)])


def repeated(shape: Shape, dim: int, times: Size) -> Change:
    return rearranged(shape, lambda dims: [*dims[: dim + 1], [(times, 0)], *dims[dim + 1 :]])


def narrowed(shape: Shape, dim: int, start: Size, length: Size, step: Size = 1) -> Change:
    def change(view: View) -> View | None:
        dims = by_dimension(view, shape)
        if dims is None or len(dims[dim]) != 1:
            return None
        ((_, stride),) = dims[dim]
        dims[dim] = [(length, product((stride, step)))]
        runs = merged(run for each in dims for run in each)
        return view._replace(offset=plain(view.offset + start * stride), runs=runs)

    return same if length == shape[dim] else change
