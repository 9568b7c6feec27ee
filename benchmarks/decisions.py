"""How often noise wins, and how often a real gain of 3% does. Run it from the repository's root.

Each workload is decided by itself, as if it were the op's only one: that gives noise the most chances.
"""

import argparse
import re
from collections import Counter
from pathlib import Path

from agent.judging.decide import confirmed, contended
from agent.judging.jobs import fresh_seed
from agent.judging.knobs import frozen
from agent.report.tables import machine_line, table
from evaluator import Candidate, Contest, Evaluation, Job, LocalExecutor, Op, Race, read_candidate, read_op

GAIN = 1.03
SIZES = [32, 2048, 65016, 520128]


def alone(evaluation: Evaluation, workload: str) -> Evaluation:
    return evaluation.model_copy(update={"timings": [each for each in evaluation.timings if each.workload == workload]})


def compare(executor: LocalExecutor, op: Op, candidate: Candidate, champion: Candidate, tally: Counter) -> None:
    """The loop's two measurements, each in a process of its own."""

    def measure(workloads: list[str], check: bool) -> Evaluation:
        contests = [
            Contest(point=each, champion="champion") for each in op.spec.points if op.spec.label(each) in workloads
        ]
        job = Job(
            op=op,
            candidate=candidate,
            champions={"champion": champion},
            contests=contests,
            check=check,
            seed=fresh_seed(),
        )
        if (evaluation := executor.evaluate(job)).status != "passed":
            raise SystemExit(evaluation.reason)
        return evaluation

    first = measure([op.spec.label(point) for point in op.spec.points], check=True)
    hopeful = [workload for workload in first.speedups if contended(alone(first, workload))]
    second = measure(hopeful, check=False) if hopeful else first
    for timing in first.timings:
        tally[timing.workload, "runs"] += 1
        tally[timing.workload, "pairs"] += timing.pairs
        tally[timing.workload, "first"] += timing.workload in hopeful
        tally[timing.workload, "wins"] += bool(confirmed(alone(first, timing.workload), second))


def report(title: str, tally: Counter, truth: dict[str, float]) -> None:
    workloads = list(dict.fromkeys(workload for workload, _ in tally))
    rows = [
        [
            name,
            f"{truth.get(name, 1):.3f}",
            *(tally[name, what] for what in ("runs", "first", "wins")),
            tally[name, "pairs"] // tally[name, "runs"],
        ]
        for name in workloads
    ]
    rows.append(["all", "", *(sum(tally[name, what] for name in workloads) for what in ("runs", "first", "wins")), ""])
    print(
        f"\n{title}\n{table(['workload', 'true gain', 'comparisons', 'ahead once', 'WIN', 'mean pairs'], rows)}",
        flush=True,
    )


def copies(executor: LocalExecutor, op: Op, kernels: list[Candidate], runs: int) -> None:
    tally: Counter = Counter()
    for run in range(runs):
        kernel = kernels[run % len(kernels)]
        copy = Candidate(
            files=kernel.files | {kernel.main: kernel.files[kernel.main] + "# a copy\n"}, entry=kernel.entry
        )
        compare(executor, op, copy, kernel, tally)
    report("A kernel against a copy of itself", tally, {})


def real_gain(executor: LocalExecutor, op: Op, kernel: Candidate, runs: int) -> None:
    """The champion is the same kernel, slowed by the handicap that a long race shows to be nearest to GAIN."""
    op = op.model_copy(update={"spec_text": re.sub(r"batch_size = \[.*\]", f"batch_size = {SIZES}", op.spec_text)})

    def gains(handicaps: list[dict[int, int]], calls: int) -> dict[str, list[float]]:
        slowed = {str(at): frozen(kernel, {"HANDICAPS": each}) for at, each in enumerate(handicaps)}
        times = executor.race(Race(op=op, entrants=slowed | {"plain": kernel}, seed=fresh_seed(), calls=calls)).times
        return {label: [row[name].mean / row["plain"].mean for name in slowed] for label, row in times.items()}

    steps = [1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 16, 24]
    found = gains([dict.fromkeys(SIZES, step) for step in steps], calls=200)
    nearest = [
        min(zip(ratios, steps, strict=True), key=lambda pair: abs(pair[0] - GAIN))[1] for ratios in found.values()
    ]
    handicaps = dict(zip(SIZES, nearest, strict=True))
    truth = {label: ratios[0] for label, ratios in gains([handicaps], calls=1000).items()}
    tally: Counter = Counter()
    for _ in range(runs):
        compare(executor, op, kernel, frozen(kernel, {"HANDICAPS": handicaps}), tally)
    report("A kernel against a slightly slower one", tally, truth)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--copies", type=int, default=16, help="runs against a copy, each on 14 workloads")
    parser.add_argument("--gains", type=int, default=20, help="runs against a slower kernel, each on 4 workloads")
    args = parser.parse_args()
    op = read_op(Path("ops/rmsnorm_h128"))
    triton, cuda = map(read_candidate, [Path("tests/trials/rmsnorm_h128/plain.py"), Path("benchmarks/handicapped")])
    with LocalExecutor() as executor:
        print(machine_line(executor.machine()))
        if not executor.machine().gpu:
            raise SystemExit("this benchmark needs a GPU")
        if args.copies:
            copies(executor, op, [triton, cuda], args.copies)
        if args.gains:
            real_gain(executor, op, cuda, args.gains)


if __name__ == "__main__":
    main()
