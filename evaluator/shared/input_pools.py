"""New values at new addresses for every timed call, at next to no cost. The judge and the runner draw alike."""

import math
from dataclasses import dataclass

import torch

from evaluator.runtime.signature import Point, span
from evaluator.shared import inputs
from evaluator.shared.layouts import laid_out
from evaluator.spec.parts import ITEM_BYTES
from evaluator.spec.schema import Spec

DRAWS = 2048
STEP_BYTES = 512  # as PyTorch aligns its allocations
BUILDS = 3


@dataclass
class Pool:
    """The values that one input's timed calls are drawn from.

    Plain values are a long row that a window slides along. Values that the reference builds are a few, stacked.
    """

    values: torch.Tensor
    shape: list[int]
    sliding: bool
    strides: list[int] | None = None
    constant: bool = False  # a weight, which is the same in every call

    def draw(self, number: int, copy: bool = False) -> torch.Tensor:
        number = 0 if self.constant else number
        if not self.sliding:
            return laid_out(self.values[number % BUILDS], self.strides)
        start = number % DRAWS * STEP_BYTES // self.values.itemsize
        window = self.values[start : start + length(self.shape, self.strides)]
        window = window.clone() if copy else window
        return window.as_strided(self.shape, self.strides) if self.strides else window.view(self.shape)


def length(shape: list[int], strides: list[int] | None) -> int:
    return span(shape, strides) if strides else math.prod(shape)


def make_pools(spec: Spec, maker: inputs.Maker, point: Point, seed: int, device: torch.device) -> dict[str, Pool]:
    inputs.reseed(seed, f"timed {spec.label(point)}", device)
    builds = [inputs.particular(spec, maker, point, device) for _ in range(BUILDS)]

    def pool(name: str) -> Pool:
        shape, strides = list(spec.shape(name, point)), list(spec.strides(name, point) or ()) or None
        if name in builds[0]:
            return Pool(torch.stack([build[name] for build in builds]), shape, False, strides, name in spec.constants)
        extra = DRAWS * STEP_BYTES // ITEM_BYTES[spec.dtype(name, point)] + length(shape, strides) - math.prod(shape)
        return Pool(inputs.plain(spec, name, point, device, extra), shape, True, strides, name in spec.constants)

    return {name: pool(name) for name in spec.given(point)}
