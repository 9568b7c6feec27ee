"""Renders the prompt for the next iteration. A pure function of the context and the templates."""

import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from agent import logbook
from agent.proposers.base import Context
from agent.proposers.tuner import speaks
from agent.record import Iteration
from agent.templating import render_template
from agent.workspace import Workspace, stock
from evaluator import BASELINE, Times

MOST_TRIED = 40


@dataclass
class Row:
    workload: str
    champion: str
    times: Times
    roofline: float
    baselines: dict[str, Times]


def template_folders(workspace: Workspace) -> list[Path]:
    return [workspace.root / "prompts", stock("prompts")]


def attempts(context: Context) -> list[Iteration]:
    return [each for each in context.iterations if each.verdict != "REVERTED"]


def starting_point(context: Context) -> Iteration | None:
    """The iteration that the prompt asks to mend, or to improve on."""
    latest = attempts(context)[-1:]
    if latest and latest[0].verdict == "FAILED":
        return latest[0]
    right = [each for each in reversed(attempts(context)) if each.status == "passed" and each.iter in context.sources]
    return next(iter(context.champions + right), None)


def standing(context: Context) -> list[Row]:
    """The latest measurement of each workload's champion, on this architecture."""
    spec, rows = context.op.spec, {}
    holders = {spec.label(point): context.routes.champion(spec, point) for point in spec.points}
    for each in context.iterations:
        if each.evaluation and (each.arch, each.spec_hash) == (context.machine.arch, context.op.hash):
            for timing in each.evaluation.timings:
                holder = holders.get(timing.workload, BASELINE)
                if holder in (each.name, timing.champion):
                    times = timing.candidate_times if holder == each.name else timing.champion_times
                    baselines = each.baselines.get(timing.workload, {})
                    rows[timing.workload] = Row(timing.workload, holder, times, timing.floor / times.median, baselines)
    return list(rows.values())


def tried_line(iteration: Iteration) -> str:
    why = iteration.reason.partition("\n")[0] if iteration.verdict == "FAILED" else ""
    predicted = f"(predicted {iteration.predicted_gain:.2f}x)" if iteration.predicted_gain else ""
    parts = [
        logbook.headline(iteration) + ":",
        textwrap.shorten(iteration.idea, 300),
        predicted,
        textwrap.shorten(why, 160),
    ]
    return " ".join(" ".join(parts).split())


def render(context: Context, folders: list[Path], most_tried: int = MOST_TRIED, brief: bool = False) -> str:
    base = starting_point(context)
    right = next(iter(context.champions), base if base and base.verdict != "FAILED" else None)
    failures = [each for each in attempts(context) if each.verdict == "FAILED"]
    shown = (
        context.iterations[len(context.iterations) - most_tried :]
        if len(context.iterations) > most_tried
        else context.iterations
    )
    start = next((each for each in context.starts if speaks(each, context.language)), None)
    purpose = "write" if base is None else "repair" if base.verdict == "FAILED" else "speed_up"
    return render_template(
        f"{purpose}.j2",
        folders,
        op=context.op,
        spec=context.op.spec,
        machine=context.machine,
        language=context.language,
        objective=context.objective,
        champion=right,
        champion_source=context.sources.get(right.iter) if right else start,
        is_promoted=bool(context.champions),
        standing=standing(context),
        failure=failures[-1] if failures else None,
        failure_source=context.sources.get(failures[-1].iter) if failures else None,
        tried=[tried_line(each) for each in shown],
        left_out=len(context.iterations) - len(shown),
        brief=brief,
    )


def prompts(context: Context, folders: list[Path]) -> Iterator[str]:
    """Ever shorter, for a model with a small context: the oldest history goes first, then examples and notes."""
    count = min(len(context.iterations), MOST_TRIED)
    while count:
        yield render(context, folders, count)
        count //= 2
    yield render(context, folders, 0)
    yield render(context, folders, 0, brief=True)
