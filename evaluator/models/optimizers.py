"""Times a script's optimizer, which no op replaces."""

import contextlib
import statistics
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from evaluator.models.records import OptimizerTime


def synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


class OptimizerClock:
    """Notes when each step of any optimizer begins and ends."""

    def __init__(self) -> None:
        self.begins: list[float] = []
        self.ends: list[float] = []

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        def noting(times: list[float]) -> Any:
            @torch.compiler.disable
            def note(*_: Any) -> None:
                synchronize()
                times.append(time.perf_counter() * 1e6)

            return note

        with (
            register_optimizer_step_pre_hook(noting(self.begins)),
            register_optimizer_step_post_hook(noting(self.ends)),
        ):
            yield

    @property
    def found(self) -> OptimizerTime | None:
        """Its first step allocates its state, and counts only if there is no other."""
        spans = [end - begin for begin, end in zip(self.begins, self.ends, strict=False)]
        if not spans:
            return None
        later = self.ends[-1] - self.ends[0]
        share = sum(spans[1:]) / later if later else None
        return OptimizerTime(steps=len(spans), microseconds=statistics.fmean(spans[1:] or spans), eager_share=share)
