"""The runner's side of timing: staged workloads, and the calls on them that the judge orders."""

import functools
import gc
import statistics
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from evaluator.runner.timer import Call, Span, Timer
from evaluator.runtime.results import as_list, conformed, conforming
from evaluator.shared.backward import FORWARD, SAVING
from evaluator.shared.faults import Rejected
from evaluator.shared.input_pools import DRAWS, Pool
from evaluator.shared.mailbox import Opened, Slot
from evaluator.shared.messages import TimedCall
from evaluator.spec.records import COPY

FORWARDS = 9


@dataclass
class Stage:
    """One workload, ready to be timed: its inputs, its entrants and the results that were kept."""

    args: dict[str, Any]  # pools, constant weights and scalars
    written: list[str]
    returns: list[str]
    strides: list[list[int]]
    runs: dict[str, Callable[..., Any]] = field(default_factory=dict)
    host: dict[str, float] = field(default_factory=dict)
    kept: dict[int, dict[str, torch.Tensor]] = field(default_factory=dict)

    def draw(self, number: int) -> list[Any]:
        drawn = self.args.items()
        return [arg.draw(number, name in self.written) if isinstance(arg, Pool) else arg for name, arg in drawn]

    def keep(self, number: int, args: list[Any], result: Any) -> None:
        """Copied at once and on the caller's stream, as the next operation of a model would read it."""
        results = dict(zip(self.returns, as_list(result, self.returns), strict=False))
        results |= {name: arg for name, arg in zip(self.args, args, strict=True) if name in self.written}
        self.kept[number] = {name: each.clone() for name, each in results.items() if type(each) is torch.Tensor}


class TimedCalls:
    """Makes the timed calls that the judge orders."""

    def __init__(self, mailbox: Opened) -> None:
        self.mailbox = mailbox
        self.stages: dict[str, Stage] = {}
        self.recent: deque[Any] = deque(maxlen=2)  # holding these moves the next result to another address

    @functools.cached_property
    def timer(self) -> Timer:
        return Timer()

    def stage(self, key: str, args: dict[str, Any], **facts: Any) -> None:
        for name, arg in args.items():
            if isinstance(arg, dict):
                pool = Pool(self.mailbox[arg["slot"]].clone(), arg["shape"], arg["sliding"], arg["strides"])
                args[name] = pool.draw(0) if arg["constant"] else pool
        self.stages[key] = Stage(args, **facts)

    def clear(self) -> None:
        self.stages.clear()
        self.recent.clear()

    def warm(self, key: str, name: str, invoke: Callable[..., Any], run: Callable[..., Any]) -> None:
        """If the entry point would have to copy the result into the reference's layout, that copy is timed too."""
        stage = self.stages[key]
        invoke(*stage.draw(DRAWS - 1))
        result = invoke(*stage.draw(DRAWS - 2))
        stage.runs[name] = run
        if name != COPY and conformed(result, stage.returns, stage.strides) is not result:
            stage.runs[name] = conforming(run, stage.returns, stage.strides)

    def finish(self, stage: Stage, draw: int, keep: bool, args: list[Any], result: Any) -> None:
        self.recent.append(result)
        if keep:
            stage.keep(draw, args, result)

    def on_host(self, calls: list[TimedCall]) -> list[float]:
        times: dict[tuple[str, str], list[float]] = {}
        in_order = []
        for count, (key, name, draw, keep) in enumerate(calls):
            if count % 128 == 0:
                torch.cuda.synchronize()  # a full queue would make the host wait
            stage = self.stages[key]
            run, args = stage.runs[name], stage.draw(draw)
            start = time.perf_counter()
            result = run(*args)
            in_order.append((time.perf_counter() - start) * 1e6)
            times.setdefault((key, name), []).append(in_order[-1])
            self.finish(stage, draw, keep, args, result)
        for (key, name), each in times.items():
            self.stages[key].host[name] = statistics.median(each)
        return in_order

    def on_gpu(self, calls: list[TimedCall]) -> list[Span]:
        def prepared(key: str, name: str, draw: int, keep: bool) -> Call:
            stage = self.stages[key]
            finish = functools.partial(self.finish, stage, draw, keep)
            return Call(functools.partial(stage.draw, draw), stage.runs[name], finish, stage.host[name])

        gc.disable()
        try:
            return self.timer.spans([prepared(*call) for call in calls])
        finally:
            gc.enable()

    def training(self, key: str, name: str, run: Callable[..., Any]) -> dict[str, float]:
        """The forward's time alone, and the memory. A call's last argument is its use."""
        stage = self.stages[key]

        def forward(*args: Any) -> Any:
            return run(*args[:-1], FORWARD)

        draws = (functools.partial(stage.draw, draw) for draw in range(FORWARDS))
        spans = self.timer.spans([Call(draw, forward, lambda *_: None, stage.host[name]) for draw in draws])
        args = stage.draw(0)
        gc.collect()
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        run(*args)
        peak, before = torch.cuda.max_memory_allocated() - before, torch.cuda.memory_allocated()
        graph = run(*args[:-1], SAVING)
        saved = torch.cuda.memory_allocated() - before
        del graph
        microseconds = statistics.median(span.microseconds for span in spans)
        return {"forward": round(microseconds, 3), "peak_bytes": peak, "saved_bytes": saved}

    def fetch(self, key: str, draw: int, slots: dict[str, Slot]) -> None:
        kept = self.stages[key].kept.pop(draw)
        for name, slot in slots.items():
            place = self.mailbox[slot]
            if name not in kept or (kept[name].shape, kept[name].dtype) != (place.shape, place.dtype):
                raise Rejected("wrong", f"a timed call's {name} is not a plain {slot['dtype']} {slot['shape']}")
            place.copy_(kept[name])
