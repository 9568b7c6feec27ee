"""The least time that a machine needs for so many bytes and operations, from its measured rates."""

import itertools
import time
import timeit
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch

from evaluator.spec.records import LAUNCH_MICROSECONDS, Machine


class Roofline:
    """A machine's measured rates of copying and of matrix products."""

    def __init__(self, machine: Machine) -> None:
        self.machine, self.device = machine, "cuda" if machine.gpu else "cpu"

    def best_microseconds(self, work: Callable[[], Any]) -> float:
        if not self.machine.gpu:
            return min(timeit.repeat(work, timer=time.perf_counter, number=1, repeat=3)) * 1e6
        events = [torch.cuda.Event(enable_timing=True) for _ in range(8)]
        for event in events:
            work()
            event.record()
        torch.cuda.synchronize()
        return min(start.elapsed_time(end) for start, end in itertools.pairwise(events)) * 1000

    @cached_property
    def copy_rate(self) -> float:
        """Bytes read and written a microsecond."""
        source = torch.randn(2 * self.machine.l2_bytes + 2**24 if self.machine.gpu else 2**23, device=self.device)
        target = torch.empty_like(source)
        return 2 * source.nbytes / self.best_microseconds(lambda: target.copy_(source))

    @cached_property
    def matrix_rate(self) -> float:
        """Operations a microsecond; on a GPU, in float16."""
        size, dtype = (4096, torch.float16) if self.machine.gpu else (512, torch.float32)
        square = torch.randn(size, size, dtype=dtype, device=self.device)
        return 2 * size**3 / self.best_microseconds(lambda: square @ square)

    def floor(self, read: int, written: int, operations: int) -> float:
        """In microseconds. Writes that L2 can hold need not reach memory before a call ends."""
        moving = (read + max(0, written - self.machine.l2_bytes)) / self.copy_rate
        return max(moving, operations / self.matrix_rate if operations else 0)

    def reach(self, read: int, written: int, operations: int) -> float:
        """What a good kernel takes: the floor leaves out the launch, and writes that are seldom free."""
        return LAUNCH_MICROSECONDS + self.floor(read + written, 0, operations)
