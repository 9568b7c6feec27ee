"""Where an op stands: each workload's champion and time, and what is left to gain. Pure functions of a context."""

import statistics
from dataclasses import dataclass

from agent.prompt.context import Context
from agent.prompt.diagnosis import reach_of
from evaluator import BASELINE, Times


@dataclass
class Row:
    """One workload's champion and its time, beside what is within reach."""

    workload: str
    champion: str
    times: Times
    roofline: float
    baselines: dict[str, Times]
    reach: float  # microseconds
    calls: float | None  # None where the spec counts none
    rough: bool = False  # an older record has no reach, and its floor stands in

    @property
    def left(self) -> float:
        """The microseconds to gain on all its calls; where they aren't counted, the share of its time."""
        over = max(0, self.times.median - self.reach)
        return over * self.calls if self.calls else over / self.times.median


def standing(context: Context) -> list[Row]:
    """The latest measurement of each workload's champion, on this architecture. The most to gain comes first."""
    spec, rows, raced = context.op.spec, {}, context.baselines
    holders = dict(zip(map(spec.label, spec.points), context.routes.champions(spec, spec.points), strict=True))
    calls = spec.calls if set(spec.calls.values()) != {1} else {}
    for label, (floor, reach) in raced.bounds.items() if raced else ():
        if raced and holders.get(label) == BASELINE and (times := raced.times[label].get(BASELINE)):
            rows[label] = Row(label, BASELINE, times, floor / times.median, raced.times[label], reach, calls.get(label))
    # Another card of the architecture speaks only where this one has not been timed.
    on_this_card = [each for each in context.iterations if each.gpu == context.machine.gpu and each.speedup]
    for each in on_this_card or context.iterations:
        if each.evaluation and (each.arch, each.spec_hash) == (context.machine.arch, context.op.hash):
            for timing in each.evaluation.timings:
                label, holder = timing.workload, holders.get(timing.workload, BASELINE)
                if holder in (each.name, timing.champion):
                    times = timing.candidate_times if holder == each.name else timing.champion_times
                    share, baselines = timing.floor / times.median, each.baselines.get(label, {})
                    known = timing.reach or (raced.bounds[label][1] if raced and label in raced.bounds else None)
                    reach = known or reach_of(timing)
                    rows[label] = Row(label, holder, times, share, baselines, reach, calls.get(label), not known)
    return sorted(rows.values(), key=lambda row: -row.left)


def common_baselines(rows: list[Row]) -> list[str]:
    return [name for name in rows[0].baselines if all(name in row.baselines for row in rows)]


def closeness(rows: list[Row]) -> float:
    """The share of the reachable speed that the champions have: on all calls if counted, else as a geometric mean."""
    if not rows:
        return 0
    shares = [min(1, row.reach / row.times.median) for row in rows]
    if rows[0].calls:
        return statistics.fmean(shares, [(row.calls or 0) * row.times.median for row in rows])
    return statistics.geometric_mean(shares)
