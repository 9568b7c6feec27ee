"""Tells racecheck's real reports from those that it can't back.

It follows an mbarrier only for the threads that arrive at it. The usual `__syncwarp(); if (lane == 0) arrive();` orders
the whole warp, and is reported for the other 31 lanes. Where a barrier is really missing, lane 0 races too.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from evaluator.spec.candidate import SUFFIXES

USES_MBARRIERS = re.compile(r"mbarrier|cuda::barrier|cuda::pipeline|Barrier|tensor_descriptor|warp_specialize")
REPORT = re.compile(
    r"^=+ Error: Race reported between \w+ access at (.*)((?:\n=+ +and \w+ access at .*)+)", re.MULTILINE
)
OTHER = re.compile(r"access at (.*?)(?: \[\d+ hazards\])?$", re.MULTILINE)
THREAD = re.compile(r"=+ +\w+ Thread (?:\(block rank \d+\) )?\((\d+),\d+,\d+\).*? at (.*)")
MOST_HAZARDS = 200_000  # that are read. There is one for each byte, and these cover a block's work many times

Pair = frozenset[str]  # the two places in the source


def uses_mbarriers(folder: Path) -> bool:
    return any(
        USES_MBARRIERS.search(path.read_text("utf-8", "replace"))
        for path in folder.rglob("*")
        if path.suffix in SUFFIXES
    )


def source_line(place: str) -> str:
    """Not the instruction: a kernel's variants differ in those, and one unrolled copy meets only some of the lanes."""
    return place.strip().rpartition(" in ")[2]


def pair(one: str, other: str) -> Pair:
    return frozenset(map(source_line, (one, other)))


def reported(log: str) -> dict[Pair, str]:
    """The pairs in a log of racecheck's analysis, each with its report."""
    found: dict[Pair, str] = {}
    for report in REPORT.finditer(log):
        for other in OTHER.findall(report[2]):
            found.setdefault(pair(report[1], other), f"Race reported between {report[1]} and {other}")
    return found


def backed(lines: Iterable[str]) -> dict[Pair, bool]:
    """From a log of single hazards, in which the earlier access comes first: for each pair, whether it is real.

    Of lanes that read one address racecheck names only one, so it may show neither lane 0 nor lane 1. Such a pair is
    left out, since a real race looks the same.
    """
    lanes: dict[tuple[str, str], set[int]] = defaultdict(set)
    accesses: list[tuple[int, str]] = []
    count, is_error = 0, False
    for line in lines:
        if "hazard detected" in line:
            accesses, is_error, count = [], "Error" in line, count + 1
            if count > MOST_HAZARDS:
                break
        elif is_error and (found := THREAD.match(line)):
            accesses.append((int(found[1]), source_line(found[2])))
            if len(accesses) == 2:
                lanes[accesses[0][1], accesses[1][1]].add(accesses[0][0] % 32)
    real: dict[Pair, bool] = defaultdict(bool)
    for places, seen in lanes.items():
        real[frozenset(places)] |= 0 in seen
    unclear = {frozenset(places) for places, seen in lanes.items() if seen.isdisjoint({0, 1})}
    return {each: is_real for each, is_real in real.items() if is_real or each not in unclear}
