"""How much of the host's time a training step can hide behind its products, and which ops fit in that.

The figures are an H100's, with a slow host. Another machine may hide more, which `agent optimize` finds.
"""

import math
from collections.abc import Sequence

import torch

from .dataflow import Call, hint
from .graphs import GraphTrace, examples_of
from .matching import Match
from .normal_forms import ATTENTION
from .views import Sizes, at, plain, product

SUSTAINED = 6e8  # operations a microsecond, at the power limit
IN_TRAINING = 3  # a backward costs about two forwards
# The host's microseconds, forward and backward: Inductor's for a product and the calls around it, and what an op adds.
PRODUCT_MICROSECONDS, OP_MICROSECONDS = 180, 750


def arithmetic(call: Call, size: Sizes) -> float:
    if not call.is_product:
        return 0
    first, second = call.operands[:2]
    if call.name == ATTENTION:
        is_causal = call.arguments["is_causal"] or (call.arguments["attn_mask"] and size(first.shape[-2]) > 1)
        return (2 if is_causal else 4) * size(product(first.shape)) * size(second.shape[-2])
    inner = math.prod(map(size, second.shape[1:])) if "conv" in call.name else size(first.shape[-1])
    return 2 * size(product((first if "transpose" in call.name else call.results[0]).shape)) * inner


def sizes_of(trace: GraphTrace) -> Sizes:
    """In the call that was traced."""
    return at({plain(each): hint(each) for each in examples_of(trace.nodes) if isinstance(each, torch.SymInt)})


def operations(trace: GraphTrace) -> float:
    size = sizes_of(trace)
    return sum(arithmetic(call, size) for call in trace.calls)


def unhidden(trace: GraphTrace, matches: Sequence[Match]) -> list[Match]:
    """Those for which the GPU would wait. An op keeps all its places or none, those with most arithmetic first."""
    size = sizes_of(trace)

    def busy(calls: Sequence[Call]) -> float:
        return IN_TRAINING * sum(arithmetic(call, size) for call in calls) / SUSTAINED

    if not (training := [match for match in matches if match.place.trains]):
        return []
    training.sort(key=lambda match: -busy(match.place.calls))
    spare, refused = busy(trace.calls) - PRODUCT_MICROSECONDS * sum(call.is_product for call in trace.calls), []
    for name in dict.fromkeys(match.op.name for match in training):
        places = [match for match in training if match.op.name == name]
        if (cost := OP_MICROSECONDS * len(places)) <= spare:
            spare -= cost
        else:
            refused += places
    return refused
