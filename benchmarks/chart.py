"""Draws the README's chart: agent bench --json | python benchmarks/chart.py docs/speedups.png"""

import sys

from matplotlib.figure import Figure

from agent.library.bench import Bench


def main() -> None:
    benches = sorted((Bench.model_validate_json(line) for line in sys.stdin), key=lambda bench: bench.over_best)
    figure = Figure(figsize=(8, 0.42 * len(benches) + 1.1), layout="constrained")
    axes = figure.subplots()
    for at, bench in enumerate(benches):
        speedups, first = [row.speedup for row in bench.rows], at == 0
        axes.scatter(speedups, [at] * len(speedups), alpha=0.45, color="C0", label="a workload" if first else None)
        axes.scatter(bench.over_best, at, marker="|", s=320, color="black", label="geometric mean" if first else None)
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set_yticks(range(len(benches)), [f"{bench.op}  {bench.over_best:.2f}x" for bench in benches])
    axes.set_ylim(-0.6, len(benches) - 0.4)
    axes.set_xlabel(f"speed-up over the fastest rival at each workload, {benches[0].machine.gpu}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False, markerscale=0.8)
    figure.savefig(sys.argv[1], dpi=130)


if __name__ == "__main__":
    main()
