"""The judge's side of timing: it orders the calls, and checks their outputs."""

import math
import random
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from evaluator.judge.checks import Checks
from evaluator.judge.compare import largest_difference
from evaluator.judge.facts import Facts, workload_facts
from evaluator.runtime.signature import Point
from evaluator.shared.input_pools import DRAWS, Pool, make_pools
from evaluator.shared.inputs import arguments
from evaluator.shared.messages import CANDIDATE, CallTime, TimedCall
from evaluator.spec import stats
from evaluator.spec.cases import Case
from evaluator.spec.records import COPY, Times


@dataclass
class Staged:
    """A workload that the runner holds, and the times taken on it by entrant."""

    key: str
    case: Case
    pools: dict[str, Pool]
    facts: Facts
    names: list[str]
    draws: list[int]
    used: int = 0
    gpu: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    host: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    launches: dict[str, int] = field(default_factory=dict)
    errors: dict[str, Any] = field(default_factory=dict)
    kernels: list[list[Any]] = field(default_factory=list)  # of each call of the candidate

    def next_draw(self) -> int:
        self.used += 1
        return self.draws[self.used % len(self.draws)] + self.used // len(self.draws) * DRAWS * 3


class Measurement:
    """Orders timed calls from a runner, and collects their times."""

    def __init__(self, checks: Checks, checked: str | None) -> None:
        """`checked` names the entrant whose outputs are sampled."""
        self.checks, self.checked = checks, checked
        self.session, self.spec, self.oracle = checks.session, checks.spec, checks.oracle
        self.node = self.session.node
        self.rng = random.Random(checks.seed)
        self.draws = self.rng.sample(range(DRAWS - 2), DRAWS - 2)
        self.first_calls: dict[str, float] = {}

    def batches(self, points: Sequence[Point], most: float = math.inf) -> Iterator[list[int]]:
        """As many workloads at a time as fit well into the card."""
        batch: list[int] = []
        for at, point in enumerate(points):
            held = sum(self.spec.input_bytes(points[each]) for each in batch)
            is_full = held + self.spec.input_bytes(point) > self.node.machine.memory_bytes / 32
            if batch and (is_full or len(batch) >= most):
                yield batch
                batch = []
            batch.append(at)
        yield from [batch] if batch else []

    def stage(self, point: Point, names: list[str], surveying: bool = False) -> Staged:
        key, case = self.spec.label(point), Case(point)
        with self.oracle.users_fault(f"to build inputs for {key}"):
            pools = make_pools(self.spec, self.oracle.maker, point, self.checks.seed, self.node.device)
        facts = (self.bare_facts if surveying else self.facts)(case, pools)
        (slots,) = self.session.slots({name: pool.values for name, pool in pools.items()})
        for name, pool in pools.items():
            self.session.mailbox[slots[name]].copy_(pool.values)
        sent = {
            name: {"slot": slots[name], "shape": pool.shape, "sliding": pool.sliding, "strides": pool.strides}
            | {"constant": pool.constant}
            for name, pool in pools.items()
        }
        args = dict(zip(self.spec.args, arguments(self.spec, case, sent), strict=True))
        form = {"written": self.oracle.written, "returns": self.spec.returns, "strides": facts.strides}
        self.session.ask("stage", key=key, args=args, **form)
        return Staged(key, case, pools, facts, names, self.draws)

    def facts(self, case: Case, pools: dict[str, Pool]) -> Facts:
        return workload_facts(self.node, self.oracle, case, {name: pool.draw(0) for name, pool in pools.items()})

    def bare_facts(self, case: Case, pools: dict[str, Pool]) -> Facts:
        """Without a roofline, which costs more than the reference does."""
        tensors = {name: pool.draw(0) for name, pool in pools.items()}
        results = self.oracle.expected(case, tensors, exact=False).native
        return Facts([list(results[name].stride()) for name in self.spec.returns], 0, 0, 0, False)

    def warm(self, name: str, stages: list[Staged]) -> None:
        keys = [staged.key for staged in stages if name in staged.names]
        self.first_calls[name] = self.session.ask("warm", name=name, keys=keys)

    def plan(self, stages: list[Staged], turns: int, sample: int, burst: int = 1) -> list[TimedCall]:
        """Each turn calls every entrant once, in a random order. `sample` outputs are kept, the last among them."""
        calls = []
        for staged in stages:
            kept = {turns - 1, *self.rng.sample(range(turns - 1), sample - 1)} if sample else set()
            for turn in range(turns):
                for name in self.rng.sample(staged.names, len(staged.names)):
                    keep = name == self.checked and turn in kept
                    calls += [TimedCall(staged.key, name, staged.next_draw(), keep) for _ in range(burst)]
        return calls

    def time_host(self, stages: list[Staged], turns: int, sample: int = 0, burst: int = 1) -> None:
        by_key, calls = {staged.key: staged for staged in stages}, self.plan(stages, turns, sample, burst)
        for call, time in zip(calls, self.session.ask("time_host", calls=calls), strict=True):
            by_key[call.workload].host[call.entrant].append(max(time, 0.001))
        self.tires_when_timed(by_key, calls)

    def time_gpu(self, stages: list[Staged], turns: int, sample: int) -> None:
        by_key, calls = {staged.key: staged for staged in stages}, self.plan(stages, turns, sample)
        all_named = CANDIDATE not in self.session.entrants or self.session.entrants[CANDIDATE].form.names_kernels
        spans = self.session.ask("time_gpu", calls=calls, strict=not self.spec.allow, all_named=all_named)
        for call, span in zip(calls, map(CallTime._make, spans), strict=True):
            staged = by_key[call.workload]
            staged.gpu[call.entrant].append(max(span.microseconds, 0.001))
            staged.launches[call.entrant] = span.launches
            if call.entrant == CANDIDATE:
                staged.kernels.append(span.kernels)
        self.tires_when_timed(by_key, calls)

    def tires_when_timed(self, by_key: dict[str, Staged], calls: list[TimedCall]) -> None:
        for call in (call for call in calls if call.keep):
            staged, draw = by_key[call.workload], call.draw
            expected = self.oracle.expected(staged.case, {name: pool.draw(draw) for name, pool in staged.pools.items()})
            (slots,) = self.session.slots(expected.native)
            with self.checks.at(staged.case, ", in a timed call"):
                self.session.ask("fetch", key=staged.key, draw=draw, slots=slots)
                relative = self.checks.wrong_values(results := self.session.views(slots), expected)
            if not staged.errors and staged.facts.moved_bytes:
                right = expected.exact or expected.native
                absolute = max(largest_difference(results[name], right[name]) for name in right)
                staged.errors = {"absolute_error": float(f"{absolute:.3g}"), "relative_error": float(f"{relative:.3g}")}

    def times(self, staged: Staged, name: str) -> Times:
        gpu, trains = staged.gpu[name], self.oracle.op.training and name != COPY
        return Times(
            median=round(statistics.median(gpu), 3),
            mean=round(stats.trimmed_mean(gpu), 3),
            p90=round(statistics.quantiles(gpu, n=10)[-1], 3),
            host=round(statistics.median(staged.host[name]), 2),
            first_call=round(self.first_calls[name]),
            launches=staged.launches[name] or None,
            training=self.session.ask("training", key=staged.key, name=name) if trains else None,
        )
