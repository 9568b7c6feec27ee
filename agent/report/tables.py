"""Evaluations, iterations, benchmarks and profiles as text."""

import shutil
import textwrap
from collections.abc import Sequence
from typing import Any

from agent.history import logbook
from agent.history.record import Entry, Iteration
from agent.judging.knobs import spelled
from agent.library.bench import OURS, Bench
from agent.prompt.diagnosis import counted, diagnosis
from evaluator import BASELINE, Evaluation, Machine, Profile, Times, geometric_mean


def machine_line(machine: Machine) -> str:
    card = (
        f"{machine.gpu} ({machine.arch}), driver {machine.driver}" if machine.gpu else f"no GPU, target {machine.arch}"
    )
    return ", ".join([card, *(f"{name} {version}" for name, version in machine.versions.items())])


def timings_table(evaluation: Evaluation, baselines: dict[str, dict[str, Times]]) -> str:
    names = list(next(iter(baselines.values()), {}))
    rows = [
        [
            timing.workload,
            timing.champion,
            f"{timing.candidate_times.median:.2f}",
            f"{timing.candidate_times.p90:.2f}",
            f"{timing.champion_times.median:.2f}",
            timing.speedup,
            f"{timing.roofline:.0%}",
            f"{timing.candidate_times.host:.0f}",
            *(
                f"{baselines[timing.workload][name].median:.2f}" if timing.workload in baselines else ""
                for name in names
            ),
        ]
        for timing in evaluation.timings
    ]
    return table(
        ["workload", "champion", "us", "p90", "its us", "speed-up", "roofline", "host us", *names], rows, left=2
    )


def survey_line(speeds: dict[str, float]) -> str:
    slower, worst = sum(each < 1 for each in speeds.values()), min(speeds, key=speeds.__getitem__)
    return (
        f"survey: slower than PyTorch at {slower} of {len(speeds)} sizes; its worst is {speeds[worst]:.2f}x at {worst}"
    )


def evaluation_lines(evaluation: Evaluation, baselines: dict[str, dict[str, Times]]) -> list[str]:
    errors = evaluation.errors
    lines = [each.usage for each in evaluation.compiled]
    if errors.cases and evaluation.status == "passed":
        lines.append(
            f"{errors.cases} cases against the {errors.against} reference; worst error {errors.element:.2f} "
            f"of the allowance, RMS {errors.rms:.2f}"
        )
    notes = list(evaluation.notes)
    if evaluation.limits:
        lines.append(f"limits: {', '.join(evaluation.limits)}. A limit is no failure, and does not stop a promotion.")
    for limit in evaluation.limits:
        seen = [note for note in notes if note.startswith(f"{limit}: ")]
        lines += [logbook.guarded(limit), *(f"  Unguarded, {note.removeprefix(f'{limit}: ')}" for note in seen)]
        notes = [note for note in notes if note not in seen]
    if evaluation.unprobed:
        lines.append(f"not probed here: {', '.join(evaluation.unprobed)}")
    lines += [f"{tool}: {result}" for tool, result in evaluation.sanitizers.items()]
    if evaluation.weak_spec:
        lines.append(f"The spec is too weak: {evaluation.weak_spec}.")
    lines += notes + (timings_table(evaluation, baselines).splitlines() if evaluation.timed else [])
    lines += [
        f"{each.workload}: {each.candidate_times.apart}; {each.champion} {each.champion_times.apart}"
        for each in evaluation.timings
        if each.candidate_times.training
    ]
    if packed := max((timing.prepared_bytes for timing in evaluation.timings), default=0):
        lines.append(f"packed weights take up to {packed / 1e6:.3g} MB at a workload, beside the weights themselves")
    lines += [survey_line(evaluation.surveyed)] if evaluation.surveyed else []
    return lines + (diagnosis(evaluation) if evaluation.launches else [])


def log_table(entries: list[Entry], specs: dict[str, str | None]) -> str:
    """One line each. The idea is cut to the terminal's width, and for a failure gives way to the cause."""
    several, gpus = len({each.op for each in entries}) > 1, {each.gpu for each in entries if each.gpu}
    rows = [
        ([each.op] if several else [])
        + [f"{each.iter}{'' if each.spec_hash == specs.get(each.op) else '*'}", each.verdict]
        + ([each.gpu or ""] if len(gpus) > 1 else [])
        + [
            f"{each.over_baseline[1]:.2f}x" if each.over_baseline else "",
            f"{each.speedup.ratio:.2f}x" if each.speedup else "",
            f"{each.roofline:.0%}" if each.roofline else "",
        ]
        for each in entries
    ]
    names = (["op"] if several else []) + ["iter", "verdict"] + (["GPU"] if len(gpus) > 1 else [])
    lines = table([*names, "baseline", "champion", "roofline"], rows, left=len(names)).split("\n")
    left = len(lines[0])
    room = max(shutil.get_terminal_size((160, 0)).columns - left - 2, 30)
    said = ["idea", *(f"{each.status}: {each.reason}" if each.verdict == "FAILED" else each.idea for each in entries)]
    texts = (" ".join(text[: 2 * room].split()) for text in said)
    lines = [
        f"{line:<{left}}  {text if len(text) <= room else text[: room - 3] + '...'}".rstrip()
        for line, text in zip(lines, texts, strict=True)
    ]
    if any(each.spec_hash != specs.get(each.op) for each in entries):
        lines.append(f"* {logbook.OUTDATED}")
    return "\n".join([*lines, "Speed-ups are over the best baseline, and over the champion of the time."])


def iteration_page(iteration: Iteration) -> str:
    parts = [logbook.summary(iteration)]
    if iteration.evaluation:
        parts.append(f"{iteration.time}, {machine_line(iteration.evaluation.machine)}")
        parts[-1] += f"\nsources: candidates/{iteration.op}/{iteration.folder}"
    if iteration.tokens:
        parts.append(
            f"tokens: {iteration.tokens.input} in, {iteration.tokens.output} out"
            + (f", {iteration.tokens.cached} of the input cached" if iteration.tokens.cached else "")
            + (f", costing {iteration.cost:.4g}" if iteration.cost else "")
        )
    if iteration.counters:
        parts.append(
            "\n  ".join(
                [
                    f"Nsight Compute on {iteration.profiled}",
                    *(counted(iteration.counters) or [iteration.counters.problem or ""]),
                ]
            )
        )
    if iteration.sweep:
        rows = [
            [spelled(row.config), row.status, geometric_mean(list(row.speedups.values())) if row.speedups else ""]
            for row in iteration.sweep
        ]
        parts.append(table(["configuration", "status", "over the champion"], rows, left=2))
    steps = {
        "Evaluation": iteration.evaluation,
        "Confirmation": iteration.confirmation,
        "Clearance": iteration.clearance,
    }
    for title, evaluation in steps.items():
        if evaluation:
            timer = f", timed by {evaluation.timer}" if evaluation.timed else ""
            heading = f"{title}: {evaluation.status} (seed {evaluation.seed}{timer})"
            parts.append("\n  ".join([heading, *evaluation_lines(evaluation, iteration.baselines)]))
    kernels = iteration.routes.kernels if iteration.routes else {}
    if surveys := [f"{name}'s {survey_line(each.survey)}" for name, each in kernels.items() if each.survey]:
        parts.append("\n".join(surveys))
    return "\n\n".join(parts)


def bench_page(bench: Bench) -> str:
    names = list(bench.rows[0].times)
    rows = [
        [
            row.workload,
            row.route,
            *(f"{row.times[name].mean:.2f}" for name in names),
            f"{row.speedup:.2f}x",
            f"{row.copy_share:.0%}",
        ]
        for row in bench.rows
    ]
    means = [f"{bench.speedups[name]:.2f}x" if name in bench.speedups else "" for name in names]
    rows.append(["geometric mean", "", *means, f"{bench.over_best:.2f}x", ""])
    smallest = min(bench.rows, key=lambda row: row.times[BASELINE if BASELINE in names else OURS].mean)
    rows.append(["host us, smallest size", "", *(f"{smallest.times[name].host:.1f}" for name in names), "", ""])
    lines = [f"{bench.op}: GPU microseconds by {bench.timer}; {machine_line(bench.machine)}"]
    lines.append(table(["workload", "route", *names, "over best rival", "of copy's rate"], rows, left=2))
    lines += [
        f"{row.workload}, {name}: {times.apart}"
        for row in bench.rows
        for name, times in row.times.items()
        if times.training
    ]
    if bench.weighted:
        lines.append(f"Weighted by calls: {bench.weighted:.2f}x the best rival.")
    return "\n".join(lines + [f"{name} is left out: {why}" for name, why in bench.absent.items()])


def table(header: Sequence[str], rows: Sequence[Sequence[Any]], left: int = 1) -> str:
    """The first `left` columns are text, the others figures."""
    cells = [[str(cell) for cell in row] for row in [header, *rows]]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    layout = "  ".join(f"{{:{'<' if at < left else '>'}{width}}}" for at, width in enumerate(widths))
    return "\n".join(layout.format(*row).rstrip() for row in cells)


def profile_page(profile: Profile, top: int) -> str:
    rows = [
        [
            row.row,
            f"{row.owner} ({row.kind})",
            textwrap.shorten(" ".join(row.operations), 44, placeholder=" ..."),
            "x".join(map(str, row.usages[0].observed.args[0].shape or [])) if row.usages[0].observed.args else "",
            row.calls,
            f"{row.microseconds / 1000:.2f}",
            f"{row.microseconds / profile.microseconds:.1%}",
            f"{row.gain / 1000:.2f}",
        ]
        for row in profile.rows[:top]
    ]
    where = profile.machine.gpu or "the CPU, since there is no GPU here"
    lines = [
        f"{profile.microseconds / 1000:.2f} ms on {where}. A module's row includes its children's and its chains'."
    ]
    for name, spent in [("The backward pass", profile.backward), ("The optimizer", profile.optimizer)]:
        lines += (
            [f"{name} takes {spent / 1000:.2f} ms, {spent / profile.microseconds:.1%}, and has no rows."]
            if spent
            else []
        )
    if profile.cut_short:
        lines.append("The script was too long, so only its beginning was recorded.")
    header = ["row", "where", "operations", "first input", "calls", "ms", "share", "ms to gain"]
    return "\n".join([*lines, table(header, rows, left=4)])
