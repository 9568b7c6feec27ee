"""A place's time under torch.compile, and the time within reach, as far as its bytes and arithmetic tell.

The rates are an H100's. They rank a plan where there is no GPU to measure on.
"""

from collections.abc import Iterable

from evaluator.models.regions import components
from evaluator.runtime.dataflow import Value
from evaluator.runtime.host_time import arithmetic
from evaluator.runtime.normal_forms import ATTENTION
from evaluator.runtime.places import Place
from evaluator.runtime.views import Sizes, product
from evaluator.spec.records import LAUNCH_MICROSECONDS

BYTES, OPERATIONS = 3e6, 7.5e8  # a microsecond
LIBRARY_SHARE = {ATTENTION: 0.5, "_grouped_mm": 0.6}  # of those rates, where a library falls well short of them
SLOW_LAUNCHES = {"sort": 10, "topk": 10, "histc": 3}  # what PyTorch's own kernels for these take, in launches


def nbytes(values: Iterable[Value], size: Sizes) -> int:
    return sum(size(product(each.shape)) * each.dtype.itemsize for each in set(values))


def within_reach(place: Place, size: Sizes) -> float:
    moved = nbytes([*place.inputs.values(), *place.outputs], size)
    return LAUNCH_MICROSECONDS + max(moved / BYTES, sum(arithmetic(call, size) for call in place.calls) / OPERATIONS)


def under_inductor(place: Place, size: Sizes) -> float:
    """A kernel for each product, and one for each chain between them. A repeated operand is first written out."""
    total = 0.0
    for kernel in components(place.calls, lambda one, other: not one.is_product and not other.is_product):
        operands = [each for call in kernel for each in call.operands if each.source.call not in kernel]
        stored = [each for call in kernel for each in call.results if any(user not in kernel for _, user in each.uses)]
        moved = nbytes([each.source for each in operands if each not in kernel[0].written] + stored, size)
        if kernel[0].name == ATTENTION:
            moved += 2 * nbytes(
                (each for each in operands[1:3] if product(each.shape) != product(each.source.shape)), size
            )
        busy = max(moved / BYTES, sum(arithmetic(call, size) for call in kernel) / OPERATIONS)
        launches = 1 + kernel[0].is_product + sum(SLOW_LAUNCHES.get(call.name, 0) for call in kernel)
        total += busy / LIBRARY_SHARE.get(kernel[0].name, 1) + launches * LAUNCH_MICROSECONDS
    return total
