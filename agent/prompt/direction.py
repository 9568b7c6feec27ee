"""What to ask for next: which parent, to what end, in which language, for which workloads. Pure functions."""

import itertools
from collections.abc import Sequence

from agent.history.record import Entry, Iteration
from agent.prompt.context import Context, Direction
from agent.prompt.memory import kinds
from agent.prompt.standing import standing
from evaluator import LANGUAGES, OFFERED, Point

LOOK_BACK = 200  # iterations
MOST_REPAIRS = 2  # of one broken candidate
PLATEAU = 3  # right candidates in a row that did not win
MOST_RIVALS, RIVAL_SPEED = 2, 0.8  # parents besides the champions, and how near to them they must have come
FOR_ANY_OP = tuple(name for name in OFFERED if name != "gluon")


def latest_comparable(context: Context) -> list[Entry]:
    here = context.op.hash, context.machine.arch
    return [each for each in context.entries[-LOOK_BACK:] if (each.spec_hash, each.arch) == here]


def since_win(context: Context) -> list[Entry]:
    return list(itertools.takewhile(lambda each: not each.rerouted, reversed(latest_comparable(context))))


def stalled(context: Context) -> int:
    return sum(each.verdict in ("FLAT", "LOST") and each.author != "tuner" for each in since_win(context))


def rivals(entries: list[Entry], champions: set[str]) -> list[Entry]:
    """Near misses that differ from the champions and from each other: another language first, then the latest."""
    held = [each for each in entries if each.name in champions]
    families, languages = {each.family for each in held}, {each.language for each in held}
    near = [
        each
        for each in entries[-LOOK_BACK:]
        if each.speedup and each.verdict != "WIN" and each.speedup.ratio >= RIVAL_SPEED
    ]
    distinct = {each.family: each for each in near if each.family not in families}
    return sorted(distinct.values(), key=lambda each: (each.language in languages, -each.iter))[:MOST_RIVALS]


def to_repair(context: Context) -> Iteration | None:
    """The latest failure that nobody has taken up, unless it is itself the last of several repairs."""
    recent = {each.iter: each for each in context.iterations if each.spec_hash == context.op.hash}
    taken = {each.parent for each in recent.values()} | {each.parent for each in context.busy}
    for latest in reversed(context.entries[-1 - len(context.busy) :]):
        failures, each = 0, recent.get(latest.iter)
        while each and each.verdict == "FAILED" and failures <= MOST_REPAIRS:
            failures, each = failures + 1, recent.get(each.parent or 0)
        if 0 < failures <= MOST_REPAIRS and latest.iter not in taken:
            return recent[latest.iter]
    return None


def languages(context: Context) -> list[str]:
    """The `--lang` names to offer. Gluon repays its room in a prompt only on tensor cores; its example is Hopper's."""
    if context.language:
        return [context.language]
    multiplies = not {"matmul", "attention"}.isdisjoint(kinds(context.op.reference))
    return list(OFFERED if multiplies and context.machine.arch == "sm_90" else FOR_ANY_OP)


def next_language(name: str | None, offered: Sequence[str] = FOR_ANY_OP, changes: int = 0) -> str:
    """Another language than `name`. They take turns, by the `changes` that this plateau has already asked for."""
    present = LANGUAGES[name].asked_as if name in LANGUAGES else None
    others = [each for each in offered if each != present] or offered
    return others[changes % len(others)]


def direct(context: Context) -> Direction:
    rows, language = standing(context), context.language
    lane = min(set(range(len(context.busy) + 1)) - {each.lane for each in context.busy})
    open_rows = [row for row in rows if row.times.median > 1.05 * row.reach]
    lately = since_win(context)
    turn = len(context.busy) + (len(lately) if len(lately) < LOOK_BACK else len(context.entries))
    lead = open_rows[turn % min(len(open_rows), 2) :] if open_rows else []
    focus = tuple(row.workload for row in lead[:3] if row.left >= lead[0].left / 2)
    if broken := to_repair(context):
        return Direction("repair", broken.iter, language, lane=lane)
    right = [each for each in reversed(context.iterations) if each.status == "passed" and each.iter in context.sources]
    right = [each for each in right if each.folder not in context.demoted]
    holders = [each for each in context.champions if lead and each.name == lead[0].champion]
    parent = next(iter(holders + context.champions + right), None)
    if parent is None:
        return Direction("write", None, language, lane=lane)
    if stalled(context) >= PLATEAU and (step := (turn - PLATEAU) % 3) < 2:
        other = next_language(parent.language, languages(context), (turn - PLATEAU) // 3)
        return Direction("rethink", parent.iter, other if step == 0 else language, focus, lane)
    others = rivals(latest_comparable(context), set(context.routes.kernels))
    others = [each for each in others if each.iter in context.sources]
    chosen = others[turn // 3 % len(others)].iter if others and turn % 3 == 2 else parent.iter
    return Direction("speed_up", chosen, language, focus, lane)


def to_profile(context: Context) -> tuple[Iteration, Point] | None:
    """If one more tie makes a plateau: the champion that has the most to gain, and where. Once for each plateau."""
    rows = [row for row in standing(context) if row.champion in context.routes.kernels]
    if not rows or stalled(context) != PLATEAU - 1 or any(each.profiled for each in context.iterations[-PLATEAU:]):
        return None
    champion = next(each for each in context.champions if each.name == rows[0].champion)
    return champion, next(point for point in context.op.spec.points if context.op.spec.label(point) == rows[0].workload)
