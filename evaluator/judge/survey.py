"""Times a candidate briefly against PyTorch at many points, and checks one output at each."""

import statistics
import time

import torch

from evaluator.judge.checks import Checks
from evaluator.judge.measure import Measurement, Staged
from evaluator.judge.oracle import PassedOver
from evaluator.runtime.signature import Point
from evaluator.shared.faults import Rejected, TooLarge
from evaluator.shared.messages import CANDIDATE
from evaluator.spec.errors import InputError
from evaluator.spec.records import BASELINE

TURNS = 3
BATCH = 32  # points
MOST_SECONDS = 60


def survey(checks: Checks, points: list[Point], notes: list[str]) -> dict[str, float]:
    """Its speed over PyTorch, by label. Points that the card or PyTorch can't serve are left out."""
    measurement, speeds, start = Measurement(checks, CANDIDATE), dict[str, float](), time.monotonic()
    for batch in measurement.batches(points, BATCH):
        if time.monotonic() > start + MOST_SECONDS:
            notes.append(f"the survey stopped after {MOST_SECONDS} s, at {batch[0]} of {len(points)} points")
            break
        checks.session.child.waited = 0
        checks.session.ask("unstage")
        stages = [staged for at in batch if (staged := ready(measurement, points[at]))]
        speeds |= timed(measurement, stages) if stages else {}
    checks.session.ask("unstage")
    return speeds


def ready(measurement: Measurement, point: Point) -> Staged | None:
    try:
        staged = measurement.stage(point, [CANDIDATE, BASELINE], surveying=True)
    except (TooLarge, torch.OutOfMemoryError, PassedOver, InputError):
        return None
    for name in (BASELINE, CANDIDATE):
        try:
            with measurement.checks.at(staged.case):
                measurement.warm(name, [staged])
        except Rejected as failed:
            if measurement.session.child.ended or (name == CANDIDATE and failed.status != "unchecked"):
                raise
            return None
    return staged


def timed(measurement: Measurement, stages: list[Staged]) -> dict[str, float]:
    """No speeds if the card has no room for the whole batch, in the judge or in a call."""
    try:
        measurement.time_host(stages, turns=1)
        measurement.time_gpu(stages, TURNS, sample=1)
    except (TooLarge, torch.OutOfMemoryError):
        return {}
    except Rejected as failed:
        if measurement.session.child.ended or failed.status != "unchecked":
            raise
        return {}
    medians = {each.key: [statistics.median(each.gpu[name]) for name in each.names] for each in stages}
    return {key: float(f"{theirs / ours:.3g}") for key, (ours, theirs) in medians.items()}
