"""Times several implementations side by side, for the baselines and for `agent bench`."""

import math

import torch

from evaluator.judge.checks import Checks
from evaluator.judge.measure import Measurement
from evaluator.judge.node import Node
from evaluator.judge.session import Session
from evaluator.shared.faults import Rejected, TooLarge
from evaluator.spec.errors import MachineError
from evaluator.spec.parts import ITEM_BYTES
from evaluator.spec.records import Race, RaceTimes

HOST_TURNS, HOST_BURST = (
    5,
    20,
)  # calls in a row, as in a loop: taking turns at each call would leave the CPU's caches cold


class DroppedOut(Exception):
    """An entrant failed, and the race must start again without it."""

    def __init__(self, name: str, failed: Rejected) -> None:
        self.name, self.failed = name, failed


def run_race(node: Node, race: Race) -> RaceTimes:
    """An entrant that fails may have spoilt the process, so the others start again without it."""
    if not node.gpu:
        raise MachineError("there is no GPU here, so nothing can be timed")
    absent: dict[str, str] = {}
    with node.locked():
        while True:
            session = Session(node, race.timeout, memory_gb=64, compiling=True, spec=race.op.spec)
            try:
                return attempt(session, race, absent)
            except DroppedOut as dropped:
                absent[dropped.name] = dropped.failed.reason
            except Rejected as failed:
                raise MachineError(f"an entrant failed while being timed: {failed.reason}") from None
            finally:
                session.end()


def attempt(session: Session, race: Race, absent: dict[str, str]) -> RaceTimes:
    spec = race.op.spec
    measurement = Measurement(Checks(session, session.node.oracle(race.op), race.seed), checked=None)
    for name, entrant in race.entrants.items():
        try:
            if name not in absent:
                session.load(name, entrant)
        except Rejected as failed:
            absent[name] = failed.reason
            if session.child.ended:
                raise DroppedOut(name, failed) from None
    names, times, moved, copied, bounds = list(session.entrants), {}, {}, {}, {}
    for batch in measurement.batches(spec.points) if names else ():
        session.ask("unstage")
        try:
            stages = [measurement.stage(spec.points[at], names) for at in batch]
        except (TooLarge, torch.OutOfMemoryError):
            continue
        for name in names:
            session.node.say(f"preparing {name}")
            try:
                measurement.warm(name, stages)
            except Rejected as failed:
                raise DroppedOut(name, failed) from None
        session.node.say("timing")
        measurement.time_host(stages, HOST_TURNS, burst=HOST_BURST)
        for staged in stages:
            measurement.time_gpu([staged], race.calls, sample=0)
            times[staged.key] = {name: measurement.times(staged, name) for name in names}
            moved[staged.key] = staged.facts.moved_bytes
            bounds[staged.key] = round(staged.facts.floor, 3), round(staged.facts.reach, 3)
            main, point = spec.given(staged.case.point)[0], staged.case.point
            copied[staged.key] = 2 * math.prod(spec.shape(main, point)) * ITEM_BYTES[spec.dtype(main, point)]
    machine, generated = session.node.machine, session.ask("generated") if names else []
    # It compiled once for each workload, in their order.
    largest = max(zip(moved.values(), generated, strict=False), default=(0, ""))[1]
    return RaceTimes(
        machine=machine,
        timer=session.ask("timer"),
        times=times,
        moved_bytes=moved,
        copied_bytes=copied,
        absent=absent,
        bounds=bounds,
        generated=largest,
    )
