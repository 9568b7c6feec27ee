"""Promoted ops against eager PyTorch at sizes that no spec lists and no survey has seen. Run it from the root."""

import argparse
import json
import random
import statistics
from pathlib import Path

import tomlkit

from agent.library.bench import entry_point
from agent.library.routes import current_routes
from agent.report.tables import machine_line, table
from agent.workspace import find_workspace
from evaluator import BASELINE, LocalExecutor, Op, Point, Race, Spec
from evaluator.runtime.signature import LAYOUT
from evaluator.spec import cases
from evaluator.spec.survey import bulk

MOST_ELEMENTS = 2**28  # twice what a survey reaches
HARD = [  # once the slowest
    ("softmax", {"rows": 1_000_000, "columns": 8}),
    ("softmax", {"rows": 262_144, "columns": 64}),
    ("softmax", {"rows": 65_536, "columns": 197}),
    ("softmax", {"rows": 4096, "columns": 50_257}),
    ("softmax", {"rows": 16_384, "columns": 1025}),
    ("cross_entropy", {"rows": 1_000_000, "classes": 10}),
    ("rope", {"S": 100_000, "N": 2, "D": 6, "seq_len": 100_000}),
    ("renorm", {"sizes": (1_000_000, 8), "dim": 1}),
    ("renorm", {"sizes": (4097, 4097), "dim": 1}),
]


def drawn(spec: Spec, rng: random.Random, known: set[str]) -> Point:
    """Each size is even on a log scale over its range, and one in two is made a multiple of 8."""
    while True:
        ranks = {name: (1,) * rng.randint(*axis.rank) for name, axis in spec.free.items() if axis.rank}
        point = spec.points[0] | ranks
        for slot in cases.slots(spec, point):
            size = round(min(spec.bounds(slot[0], point)[1], 2**22) ** rng.random())
            point = cases.resized(spec, point, {slot: size + -size % rng.choice((1, 8))})
        point = cases.rechosen(spec, point, rng)
        if max(bulk(spec, point)[:2]) <= MOST_ELEMENTS and not spec.problem(point) and spec.label(point) not in known:
            return point


def with_workloads(op: Op, points: list[Point]) -> Op:
    tables = [{}, *op.spec.layouts]
    workloads = [point | {LAYOUT: tables[point.get(LAYOUT, 0)]} for point in points]
    spec = tomlkit.parse(op.spec_text).unwrap() | {"workloads": json.loads(json.dumps(workloads))}
    return op.model_copy(update={"spec_text": tomlkit.dumps(spec)})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=300)
    parser.add_argument("--op", nargs="+", help="all of them by default")
    parser.add_argument("--calls", type=int, default=30, help="of each side, at each size")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--json", type=Path, help="where to write every size's times")
    options, workspace = parser.parse_args(), find_workspace()
    names, rng = options.op or workspace.op_names(), random.Random(options.seed)
    seeded, hard = [], []
    with LocalExecutor() as executor:
        print(machine_line(machine := executor.machine()))
        for at, name in enumerate(names):
            op = workspace.op(name)
            routes = current_routes(workspace, op, machine.arch)
            known = {op.spec.label(route.point) for route in routes.routes}
            known |= {label for kernel in routes.kernels.values() for label in kernel.survey}
            points = [drawn(op.spec, rng, known) for _ in range(at, options.count, len(names))]
            named = [op.spec.points[0] | sizes for each, sizes in HARD if each == name]
            entrants = {"promoted": entry_point(workspace.kernels(name)), BASELINE: op.baseline}
            raced = with_workloads(op, points + named)
            race = executor.race(Race(op=raced, entrants=entrants, seed=1, calls=options.calls))
            if race.absent:
                raise SystemExit(f"{name}: {race.absent}")
            for point, (timed, _) in zip(points + named, raced.spec.expanded, strict=True):
                ours, theirs = (race.times[op.spec.label(timed)][each] for each in entrants)
                row = {"op": name, "size": op.spec.label(point), "route": routes.champion(op.spec, point)}
                row |= {"speed": theirs.median / ours.median, "us": ours.median}
                row["in a loop"] = max(theirs.median, theirs.host) / max(ours.median, ours.host)
                (hard if point in named else seeded).append(row)
    if options.json:
        options.json.write_text(json.dumps(seeded + hard))
    shown = sorted(seeded, key=lambda row: row["speed"])[:8] + hard
    rows = [[row["op"], row["size"], row["route"], f"{row['speed']:.2f}x"] for row in shown]
    print(table(["op", "size", "route", "speed over PyTorch"], rows, left=3))
    print(f"A kernel serves {sum(row['route'] != BASELINE for row in seeded)} of {len(seeded)} seeded sizes.")
    for measure, key in [("GPU time", "speed"), ("The longer of GPU and host time", "in a loop")]:
        speeds = [row[key] for row in seeded]
        share, mean = sum(speed >= 0.95 for speed in speeds) / len(speeds), statistics.geometric_mean(speeds)
        print(f"{measure}: {share:.1%} at 0.95x or better, {min(speeds):.2f}x at worst, geometric mean {mean:.2f}x")


if __name__ == "__main__":
    main()
