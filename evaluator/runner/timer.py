"""Times calls on the GPU: the span from a call's first activity to its last, with L2 cold."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.autograd.profiler import profile

from evaluator.runtime.launch import driver

MARKER = "spin_kernel"  # what torch.cuda._sleep launches
CYCLES_A_MICROSECOND = 2000


class Activity(NamedTuple):
    """One kernel or copy in the GPU's trace."""

    order: int  # of launch
    name: str
    stream: int
    start: int  # nanoseconds
    end: int


@dataclass
class Span:
    """The GPU's work for one call."""

    microseconds: float
    names: list[str] = field(default_factory=list)
    escaped: bool = False  # some work was not ordered with the caller's stream
    lengths: list[float] = field(default_factory=list)  # of each activity


@dataclass
class Call:
    """A call to time, with what comes before and after it."""

    prepare: Callable[[], list[Any]]
    run: Callable[..., Any]
    finish: Callable[[list[Any], Any], None]
    host: float  # microseconds that the host needs to queue it


def traced(work: Callable[[], Any]) -> list[Activity]:
    with profile(use_cpu=False, use_device="cuda", use_kineto=True) as trace:
        work()
        torch.cuda.synchronize()
        time.sleep(0.001)  # the profiler drops what seems to end after it, by a clock of its own
    events = (event for event in trace.kineto_results.events() if event.device_type() == torch.autograd.DeviceType.CUDA)
    return sorted(
        Activity(e.correlation_id(), e.name(), e.device_resource_id(), e.start_ns(), e.start_ns() + e.duration_ns())
        for e in events
    )


class Timer:
    """Times calls by CUPTI's trace, or by CUDA events where there is none."""

    def __init__(self) -> None:
        l2 = torch.cuda.get_device_properties().L2_cache_size
        self.flush = torch.zeros(l2 // 2, dtype=torch.int32, device="cuda")  # twice L2's size
        try:
            seen = traced(lambda: [(self.flush.zero_(), torch.cuda._sleep(1)) for _ in range(8)])
        except RuntimeError:
            seen = []
        self.took: dict[int, float] = {}  # by the id of a call's `run`: its last microseconds on the host
        self.name = "cupti" if any(MARKER in activity.name for activity in seen) else "events"

    def chill(self) -> None:
        """Lines that a kernel touched with `evict_last` outlive any flush, and would be warm for the next call."""
        torch._C._cuda_synchronize()
        driver().cuCtxResetPersistingL2Cache()  # cards before Ampere refuse, and have no such lines
        self.flush.zero_()

    def queue(self, call: Call, before: Callable[[], None], after: Callable[[], None]) -> None:
        """The GPU spins while the host queues the call, so that the span shows none of the host's gaps.

        Under a trace and after a wait the host is slower than in a loop, so the last such call counts too.
        """
        args = call.prepare()
        self.chill()
        host = max(call.host, self.took.get(id(call.run), 0))
        torch.cuda._sleep(int(min(30 + 1.5 * host, 5000) * CYCLES_A_MICROSECOND))
        before()
        start = time.perf_counter()
        result = call.run(*args)
        self.took[id(call.run)] = (time.perf_counter() - start) * 1e6
        after()
        call.finish(args, result)

    def spans(self, calls: list[Call]) -> list[Span]:
        if self.name == "events":
            pairs = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in calls]
            for call, (start, end) in zip(calls, pairs, strict=True):
                self.queue(call, start.record, end.record)
            torch.cuda.synchronize()
            return [Span(start.elapsed_time(end) * 1000) for start, end in pairs]

        def between_markers() -> None:
            for call in calls:
                self.queue(call, lambda: None, lambda: torch.cuda._sleep(1))

        for _ in range(3):
            activities = traced(between_markers)
            markers = [at for at, activity in enumerate(activities) if MARKER in activity.name]
            if len(markers) == 2 * len(calls):
                return [
                    span(activities[start : end + 1]) for start, end in zip(markers[::2], markers[1::2], strict=True)
                ]
        if len(markers) > 2 * len(calls):
            return [Span(1, [f"at::native::{MARKER}"]) for _ in calls]
        raise RuntimeError(f"the GPU's trace holds {len(markers)} of {2 * len(calls)} markers; is another profiler on?")


def span(window: Iterable[Activity]) -> Span:
    opening, *work, closing = window
    if not work:
        return Span(0)
    aside = [activity for activity in work if activity.stream != opening.stream]
    return Span(
        (max(activity.end for activity in work) - min(activity.start for activity in work)) / 1000,
        [activity.name for activity in work],
        any(activity.start < opening.end or activity.end > closing.start for activity in aside),
        [(activity.end - activity.start) / 1000 for activity in work],
    )
