"""New values at new addresses for every timed call, at next to no cost. The judge and the runner draw alike."""

import math
from dataclasses import dataclass

import torch

from evaluator.runtime.signature import Point
from evaluator.shared import inputs
from evaluator.spec.schema import ITEM_BYTES, Spec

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

    def draw(self, number: int, copy: bool = False) -> torch.Tensor:
        if not self.sliding:
            return self.values[number % BUILDS].clone()
        start = number % DRAWS * STEP_BYTES // self.values.itemsize
        window = self.values[start : start + math.prod(self.shape)].view(self.shape)
        return window.clone() if copy else window


def make_pools(spec: Spec, maker: inputs.Maker, point: Point, seed: int, device: torch.device) -> dict[str, Pool]:
    inputs.reseed(seed, f"timed {spec.label(point)}", device)
    builds = [maker(point) for _ in range(BUILDS)]

    def pool(name: str) -> Pool:
        shape = list(spec.shape(name, point))
        if name in builds[0]:
            return Pool(torch.stack([build[name] for build in builds]), shape, sliding=False)
        extra = DRAWS * STEP_BYTES // ITEM_BYTES[spec.dtype(name, point)]
        return Pool(inputs.plain(spec, name, point, device, extra), shape, sliding=True)

    return {name: pool(name) for name in spec.tensors}
