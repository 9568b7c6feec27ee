"""Speed-ups with confidence intervals, and the rule that says when one counts."""

import math
import statistics
from collections.abc import Mapping, Sequence

from pydantic import BaseModel

MARGIN = 1.01  # a speed-up counts when its whole interval lies above this
NOT_WORTH = 1.02  # sampling stops once the interval lies under this
CONFIDENCE = 2.576  # standard errors on either side: 99%
TRIM = 0.2
ROUNDS = (16, 32, 64, 128, 160)  # pairs of calls added by each round


class Speedup(BaseModel):
    """A ratio of times, with its 99% interval."""

    ratio: float
    low: float
    high: float

    @classmethod
    def around(cls, log_ratio: float, reach: float) -> "Speedup":
        ratio, low, high = (round(math.exp(log_ratio + side * reach), 5) for side in (0, -1, 1))
        return cls(ratio=max(ratio, 1e-5), low=max(low, 1e-5), high=max(high, 1e-5))

    def __str__(self) -> str:
        return f"{self.ratio:.2f}x ({self.low:.2f}-{self.high:.2f})"


def trimmed_mean(samples: Sequence[float]) -> float:
    cut = int(TRIM * len(samples))
    return statistics.fmean(sorted(samples)[cut : len(samples) - cut])


def speedup(champion: Sequence[float], candidate: Sequence[float]) -> Speedup:
    """From times taken in pairs, so that drift cancels.

    A trimmed mean, because outliers must not count, and a median would show the timer's 32 ns steps,
    which are 2% of a small kernel. Its standard error is Tukey and McLaughlin's.
    """
    logs = sorted(math.log(theirs / ours) for theirs, ours in zip(champion, candidate, strict=True))
    cut = int(TRIM * len(logs))
    kept = len(logs) - 2 * cut
    winsorised = [min(max(log, logs[cut]), logs[-cut - 1]) for log in logs]
    # Coarse timestamps can make all the kept ratios equal; the spread of all but the extremes then serves.
    spread = statistics.stdev(winsorised) or statistics.stdev(logs[1:-1])
    error = spread * math.sqrt(len(logs)) / kept
    student = CONFIDENCE * (1 + 2.4 / (kept - 1))
    return Speedup.around(trimmed_mean(logs), student * error)


def geometric_mean(speedups: Sequence[Speedup]) -> Speedup:
    reaches = [math.log(each.high / each.low) / 2 for each in speedups]
    return Speedup.around(
        statistics.fmean(math.log(each.ratio) for each in speedups), math.hypot(*reaches) / len(speedups)
    )


def is_clear(one: Speedup) -> bool:
    """Whether more samples of a workload would change nothing."""
    return one.low > MARGIN or (one.high < NOT_WORTH and one.ratio <= MARGIN)


def is_narrow(one: Speedup) -> bool:
    """Whether it is known within 1% either way."""
    return one.high < 1.02 * one.low


def is_faster(one: Speedup) -> bool:
    return one.low > 1 and one.ratio > MARGIN


def won(speedups: Mapping[str, Speedup]) -> list[str]:
    """The workloads that one measurement says the candidate should take."""
    faster = sorted((name for name, one in speedups.items() if is_faster(one)), key=lambda name: -speedups[name].low)
    while faster and geometric_mean([speedups[name] for name in faster]).low <= MARGIN:
        faster.pop()
    return [name for name in speedups if name in faster]
