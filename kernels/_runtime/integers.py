"""What a graph guarantees of an integer tensor. A kernel was checked only on the values that its spec describes."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from .dataflow import Call, Value
from .signature import Point, value
from .views import Size, plain

LOSSES = {"cross_entropy_loss", "nll_loss", "nll_loss_nd"}


class Known(NamedTuple):
    """Its values lie from 0 up to `end`, or are sentinels. With any others the model's own code fails."""

    end: Size
    sentinels: tuple[int, ...] = ()
    distinct: bool | str = False


def known_of(holder: Value, calls: Collection[Call]) -> Known | None:
    """From the call that makes it, or from one of these that takes it."""
    maker, is_whole = holder.source.call, holder.view[1:3] == holder.source.view[1:3]
    selects = maker and maker.name in ("topk", "sort", "argmax") and holder.source is maker.results[-1]
    if maker and selects and isinstance(dim := maker.arguments["dim"], int) and (shape := maker.operands[0].shape):
        by_row = is_whole and maker.name != "argmax" and holder.shape[-1:] == holder.source.shape[dim:]
        return Known(shape[dim], distinct="rows" if by_row else False)
    for used, call in (use for use in holder.source.uses if use[1] in calls):
        given = call.arguments
        if call.name == "index_copy_" and used is given["index"]:  # PyTorch leaves a repeated index undefined
            return Known(given["self"].shape[given["dim"]], distinct=True)
        if call.name in LOSSES and used is given["target"] and len(given["self"].shape) > 1:
            return Known(given["self"].shape[1], (plain(given["ignore_index"]),))
        if call.name == "embedding" and used is given["indices"]:
            return Known(given["weight"].shape[0])
    return None


def keeps_to(arg: Mapping[str, Any], known: Known | None, point: Point) -> bool:
    """Whether all that the graph may pass is within the spec."""
    if known is None or "range" not in arg:
        return False
    low, high = (plain(value(each, point)) for each in arg["range"])
    covers = high == known.end or (isinstance(high, int) and isinstance(known.end, int) and high > known.end)
    is_distinct = arg.get("distinct", False) in (False, known.distinct) or known.distinct is True
    return (
        isinstance(low, int)
        and low <= 0
        and covers
        and is_distinct
        and set(known.sentinels) <= {value(each, point) for each in arg.get("sentinels", ())}
    )
