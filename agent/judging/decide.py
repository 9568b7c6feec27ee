"""Keep or not. Pure functions of the evaluations."""

from dataclasses import dataclass, field

from agent.history.record import Verdict
from evaluator import BASELINE, MARGIN, Evaluation, Speedup, Status, Timing, geometric_mean, won

SAME_MEMORY = 1.01  # the allocator rounds sizes up


@dataclass(frozen=True)
class Decision:
    """A verdict, with its reason and the timings that it rests on."""

    verdict: Verdict
    status: Status
    reason: str
    timings: list[Timing] = field(default_factory=list)  # those that the speed-up is quoted on
    taken: list[str] = field(default_factory=list)

    @property
    def speedup(self) -> Speedup | None:
        return geometric_mean([timing.speedup for timing in self.timings]) if self.timings else None

    @property
    def over(self) -> list[str]:
        return list(dict.fromkeys(timing.champion for timing in self.timings))


def takes_more_memory(first: Evaluation) -> list[str]:
    """The workloads at which its peak, or what it saves for the backward, is more than its champion's."""
    pairs = ((each.workload, each.candidate_times.training, each.champion_times.training) for each in first.timings)
    return [
        workload
        for workload, ours, theirs in pairs
        if ours and theirs
        if ours.peak_bytes > SAME_MEMORY * theirs.peak_bytes or ours.saved_bytes > SAME_MEMORY * theirs.saved_bytes
    ]


def contended(first: Evaluation, no_more_memory: bool = False) -> list[str]:
    """The workloads that are worth a second measurement."""
    barred = takes_more_memory(first) if no_more_memory else []
    return [] if first.weak_spec else won({name: each for name, each in first.speedups.items() if name not in barred})


def confirmed(first: Evaluation, second: Evaluation, no_more_memory: bool = False) -> list[str]:
    """The first measurement chose the workloads, so only the second can say how much they gained."""
    again = {name: speedup for name, speedup in second.speedups.items() if name in contended(first, no_more_memory)}
    if first.timer != second.timer or not again or geometric_mean(list(again.values())).low <= MARGIN:
        return []
    return won(again)


def decide(
    first: Evaluation,
    second: Evaluation | None = None,
    clearance: Evaluation | None = None,
    *,
    no_more_memory: bool = False,
) -> Decision:
    for evaluation in filter(None, [first, second, clearance]):
        if evaluation.status != "passed":
            return Decision("FAILED" if evaluation.rejected else "UNTIMED", evaluation.status, evaluation.reason)
    if not first.timed:
        how = f"Compiled for {first.machine.arch} and right in the interpreter on {first.errors.cases} cases"
        reason = f"{how}; there is no GPU to time it on." if not first.machine.gpu else "No workload fits this card."
        return Decision("UNTIMED", "passed", reason)
    if second and clearance and (taken := confirmed(first, second, no_more_memory)):
        timings = [timing for timing in second.timings if timing.workload in taken]
        left = [timing for timing in first.timings if timing.workload not in taken]
        return Decision("WIN", "passed", promoted(taken, left), timings, taken)
    names = list(dict.fromkeys(timing.champion for timing in first.timings))
    stays = f"{', '.join(names)} {'stays' if len(names) == 1 else 'stay'}."
    if first.weak_spec:
        stays = f"Nothing is promoted under this spec: {first.weak_spec}. {stays}"
    elif second:
        count = len(contended(first, no_more_memory))
        stays = f"A second measurement did not confirm its gain on {count} of the workloads. {stays}"
    if no_more_memory and (larger := takes_more_memory(first)):
        stays = (
            f"It takes more memory than the champion at {len(larger)} of the workloads, and so can't win those. {stays}"
        )
    slower = geometric_mean(list(first.speedups.values())).high < 1 / MARGIN
    return Decision("LOST" if slower else "FLAT", "passed", stays, first.timings)


def promoted(taken: list[str], left: list[Timing]) -> str:
    if not left:
        return "Promoted for every workload."
    text = f"Promoted for {listed(taken, [timing.workload for timing in left])}."
    if unbeaten := [timing.workload for timing in left if timing.champion == BASELINE]:
        text += f" Nothing beats PyTorch at {listed(unbeaten, taken)}, so PyTorch runs there."
    return text


def listed(labels: list[str], others: list[str]) -> str:
    """Leave out what all workloads share; where one name is left, say it once."""
    shared = set.intersection(*(set(label.split()) for label in labels + others))
    short = [" ".join(word for word in label.split() if word not in shared) for label in labels]
    if all(" " not in label for label in short):
        return ", ".join([short[0], *(label.partition("=")[2] for label in short[1:])])
    return "; ".join(short)


def loses_in_eager(timings: list[Timing]) -> list[str]:
    """A call takes the longer of its GPU time and its host time when nothing captures it in a graph."""
    slower = [
        timing.workload
        for timing in timings
        if timing.candidate_times.host > 1.1 * max(timing.champion_times.host, timing.champion_times.median)
    ]
    flag = f"Slower in eager calls on {len(slower)} of these workloads: its host time is higher."
    return [flag] if slower else []
