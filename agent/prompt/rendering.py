"""Renders the prompt for the next iteration. A pure function of the context and the templates."""

import itertools
import math
from collections.abc import Iterable, Iterator
from pathlib import Path

from agent.prompt import memory
from agent.prompt.context import Context, speaks
from agent.prompt.diagnosis import counted, diagnosis
from agent.prompt.direction import direct, languages, stalled
from agent.prompt.leeway import leeway
from agent.prompt.standing import standing
from agent.templating import render_template
from agent.workspace import Workspace, stock
from evaluator import OFFERED

MOST_TRIED, MOST_ROWS = 40, 16
MOST_GENERATED, MOST_SPEC = 6000, 4000  # characters


def tokens_for(characters: int) -> int:
    """On the high side: code takes about 3.3 characters a token."""
    return math.ceil(characters / 3)


def tokens_in(text: str) -> int:
    return tokens_for(len(text))


def template_folders(workspace: Workspace) -> list[Path]:
    return [workspace.root / "prompts", stock("prompts")]


def abridged(spec_text: str) -> str:
    head, mark, rest = spec_text[:MOST_SPEC].rpartition("[[workloads]]")
    return f"{head}# and more workloads" if mark and rest and len(spec_text) > MOST_SPEC else spec_text


def taught(kept_to: str | None, asked_for: str | None, brief: bool, offered: Iterable[str] = OFFERED) -> list[str]:
    """The languages whose templates a prompt holds. A brief one has only the first, and the one that it asks for."""
    if kept_to:
        return [kept_to]
    return [name for at, name in enumerate(offered) if not brief or at == 0 or name == asked_for]


def render_version(context: Context, folders: list[Path], most_tried: int, brief: bool) -> str:
    direction, spec_hash = direct(context), context.op.hash
    base = next((each for each in context.iterations if each.iter == direction.parent), None)
    right = base if base and base.verdict != "FAILED" else next(iter(context.champions), None)
    failures = [
        each for each in context.iterations[-3:] if each.verdict in ("FAILED", "DEMOTED") and each.status != "passed"
    ]
    mended = {each.parent for each in context.iterations if each.status == "passed"}
    failures = [each for each in failures if each.iter not in mended]
    failure = base if direction.purpose == "repair" else failures[-1] if failures else None
    measured = [each for each in context.iterations if each.speedup and each.spec_hash == spec_hash]
    latest = measured[-1] if measured and measured[-1] is not right else None
    counters = [each.counters for each in context.iterations if right and each.profiled == right.name]
    shown, rest = memory.recalled(context.entries, most_tried)
    start = next((each for each in context.starts if speaks(each, context.language)), None)
    offered = languages(context)
    return render_template(
        f"{direction.purpose}.j2",
        folders,
        op=context.op,
        spec=context.op.spec,
        spec_text=abridged(context.op.spec_text),
        kinds=memory.kinds(context.op.reference),
        integers=any(
            "int" in context.op.spec.dtype(name, context.op.spec.points[0]) for name in context.op.spec.tensors
        ),
        leeway=leeway(context.op.reference),
        machine=context.machine,
        has_tma=int(context.machine.arch.removeprefix("sm_")) >= 90,
        triton=".".join(context.machine.versions.get("triton", "").split(".")[:2]),
        language=context.language,
        taught=taught(context.language, direction.language, brief, offered),
        allowed=[OFFERED[name].title for name in ([direction.language] if direction.language else offered)],
        objective=context.objective,
        no_more_memory=context.no_more_memory,
        generated=context.generated if len(context.generated) < MOST_GENERATED else "",
        lessons=list(map(memory.lesson_line, context.lessons)),
        direction=direction,
        stalled=stalled(context),
        hint=context.hint,
        champion=right,
        champion_source=context.sources.get(right.iter) if right else start,
        is_promoted=bool(right and right.name in context.routes.kernels),
        diagnosis=diagnosis(right.evaluation, direction.focus) if right and right.evaluation else [],
        counters=counted(counters[-1]) if counters and counters[-1] else [],
        latest=latest,
        latest_diagnosis=diagnosis(latest.evaluation) if latest and latest.evaluation else [],
        standing=standing(context)[:MOST_ROWS],
        holes=context.holes,
        failure=failure,
        failure_source=context.sources.get(failure.iter) if failure else None,
        tried=[memory.tried_line(each, spec_hash) for each in shown],
        left_out=rest.total(),
        rest=rest,
        optimism=memory.optimism(context.entries),
        brief=brief,
    )


def prompts(context: Context, folders: list[Path], most_tried: int = MOST_TRIED, brief: bool = False) -> Iterator[str]:
    """From the longest that keeps to the budget, ever shorter: old history goes first, then examples and notes."""
    most = min(len(context.entries), most_tried)
    counts = [*(most >> halved for halved in range(most.bit_length())), 0]
    versions = (render_version(context, folders, count, brief) for count in counts)
    yield from itertools.dropwhile(lambda text: tokens_in(text) > context.prompt_tokens, versions)
    yield render_version(context, folders, 0, brief=True)


def render(context: Context, folders: list[Path], most_tried: int = MOST_TRIED, brief: bool = False) -> str:
    return next(prompts(context, folders, most_tried, brief))
