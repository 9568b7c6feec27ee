"""Times a candidate against its champions, and stops when all is clear."""

import statistics
from collections import defaultdict
from dataclasses import replace

import torch

from evaluator.judge.checks import Checks
from evaluator.judge.measure import Measurement, Staged
from evaluator.shared.faults import Rejected, TooLarge
from evaluator.shared.messages import CANDIDATE
from evaluator.spec import stats
from evaluator.spec.errors import MachineError
from evaluator.spec.records import BASELINE, Contest, Job, Times, Timing

HOST_CALLS = 14
LASTING_CALLS = 3000  # before a promotion, on the smallest workload
SUSPICIOUS = 0.9  # of the roofline's floor
MOST_MICROSECONDS = 400_000  # of one side's GPU time on one workload; rounds stop there
FAR_AHEAD = 4  # times as fast as a loop in Python: no more calls of that are needed to know


def time_contests(checks: Checks, job: Job, contests: list[Contest], notes: list[str]) -> list[Timing]:
    measurement = Measurement(checks, CANDIDATE)
    timings = []
    for batch in measurement.batches([contest.point for contest in contests]):
        checks.session.ask("unstage")
        try:
            stages = [measurement.stage(contests[at].point, [CANDIDATE, contests[at].champion]) for at in batch]
        except (TooLarge, torch.OutOfMemoryError):
            notes += [f"{checks.spec.label(contests[at].point)} is too large for this card to time" for at in batch]
            continue
        decided = far_ahead_of_loops(measurement, stages, job)
        every, stages = stages, [staged for staged in stages if staged.key not in decided]
        champions = list(dict.fromkeys(staged.names[1] for staged in stages))
        # Where a kernel's code lies can bias a small time. Checks load the candidate first; a job that
        # only measures loads it last, so the bias of a first measurement turns against its confirmation.
        for name in [*champions, CANDIDATE]:
            warm(measurement, name, stages)
        if stages:
            sample_until_clear(measurement, stages, job)
        for staged in stages:
            if statistics.median(staged.gpu[CANDIDATE]) < SUSPICIOUS * staged.facts.floor:
                measurement.time_gpu([staged], turns=8, sample=8)
                notes.append(f"{staged.key} ran under the roofline's floor; timed again, every output was right")
        timings += [decided.get(staged.key) or timing(measurement, staged, job) for staged in every]
        if job.probe and len(timings) == len(every):
            measurement.time_host([lasting(every)], LASTING_CALLS, sample=4)
    checks.session.ask("unstage")
    return timings


def far_ahead_of_loops(measurement: Measurement, stages: list[Staged], job: Job) -> dict[str, Timing]:
    """A reference that loops in Python for a long time is called twice by the wall clock, and not in pairs."""
    is_reference = measurement.spec.baseline == "run"
    slow = [
        each
        for each in stages
        if is_reference and each.names[1] == BASELINE and measurement.oracle.lengthy.get(each.key)
    ]
    if not slow:
        return {}
    alone = [
        replace(each, names=[CANDIDATE], gpu=defaultdict(list), host=defaultdict(list), kernels=[]) for each in slow
    ]
    measurement.warm(CANDIDATE, alone)
    measurement.time_host(alone, HOST_CALLS)
    measurement.time_gpu(alone, stats.ROUNDS[0], sample=1)
    found = {}
    for staged in alone:
        theirs = measurement.session.ask("time_by_clock", patience=job.timeout, key=staged.key, name=BASELINE)
        ours = (
            list(map(max, staged.gpu[CANDIDATE], staged.host[CANDIDATE] * 2))
            if job.objective == "eager"
            else staged.gpu[CANDIDATE]
        )
        if min(theirs) > FAR_AHEAD * max(ours):
            best = round(min(theirs), 3)
            times = Times(median=best, mean=best, p90=round(max(theirs), 3), host=best, first_call=round(theirs[0]))
            ratios = (best / stats.trimmed_mean(ours), best / max(ours), max(theirs) / min(ours))
            speedup = stats.Speedup(
                **dict(zip(("ratio", "low", "high"), (round(each, 5) for each in ratios), strict=True))
            )
            found[staged.key] = against(measurement, staged, BASELINE, times, speedup, len(theirs))
    return found


def lasting(stages: list[Staged]) -> Staged:
    """The quickest workload, for the candidate alone: is it still right after thousands of calls?"""
    quickest = min(stages, key=lambda staged: staged.facts.moved_bytes)
    quickest.names = [CANDIDATE]
    return quickest


def warm(measurement: Measurement, name: str, stages: list[Staged]) -> None:
    try:
        measurement.warm(name, stages)
    except Rejected as failed:
        if name == CANDIDATE:
            raise
        raise MachineError(f"the champion {name} does not run: {failed.reason}\nSee `agent verify`.") from None


def sample_until_clear(measurement: Measurement, stages: list[Staged], job: Job) -> None:
    for number, turns in enumerate(stats.ROUNDS):
        if job.objective == "eager" or number == 0:
            measurement.time_host(stages, turns if job.objective == "eager" else HOST_CALLS)
        measurement.time_gpu(stages, turns, sample=2 if number == 0 else 1)
        stages = [
            staged
            for staged in stages
            if not stats.is_clear(speedup(staged, job)) and max(map(sum, staged.gpu.values())) < MOST_MICROSECONDS
        ]
        if not stages:
            return


def speedup(staged: Staged, job: Job) -> stats.Speedup:
    """In eager calls the host queues one call while the GPU runs the last, so the slower of the two sets the pace."""
    ours, theirs = (
        list(map(max, staged.gpu[name], staged.host[name])) if job.objective == "eager" else staged.gpu[name]
        for name in staged.names
    )
    return stats.speedup(theirs, ours)


def timing(measurement: Measurement, staged: Staged, job: Job) -> Timing:
    champion = staged.names[1]
    times, pairs = measurement.times(staged, champion), len(staged.gpu[champion])
    return against(measurement, staged, champion, times, speedup(staged, job), pairs)


def against(
    measurement: Measurement, staged: Staged, champion: str, times: Times, speedup: stats.Speedup, pairs: int
) -> Timing:
    return Timing(
        workload=staged.key,
        champion=champion,
        candidate_times=measurement.times(staged, CANDIDATE),
        champion_times=times,
        speedup=speedup,
        pairs=pairs,
        floor=round(staged.facts.floor, 3),
        reach=round(staged.facts.reach, 3),
        by_arithmetic=staged.facts.by_arithmetic,
        kernels=[
            (str(same[0][0])[:60], round(statistics.median(length for _, length in same), 2))
            for same in zip(*staged.kernels, strict=False)
        ],
        prepared_bytes=measurement.session.ask("prepared_bytes", key=staged.key) if measurement.spec.constants else 0,
        **staged.errors,
    )
