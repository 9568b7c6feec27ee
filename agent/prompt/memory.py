"""What a prompt recalls: the ideas that were tried and how they ended, and what won for ops of the same kind."""

import ast
import contextlib
import functools
import re
import statistics
import textwrap
from collections import Counter

from agent.history import logbook
from agent.history.record import Entry, Summary

KINDS = {
    "attention": r"scaled_dot_product_attention|(?=.*softmax)(?=.*(matmul|einsum|bmm|MatMult))",
    "matmul": r"\b(matmul|einsum|(b?add)?b?mm|\w+_mm|tensordot|linear|Linear|MatMult|[cC]onv\w+)\b",
    "reduction": r"\b(sum|mean|a?max|a?min|var|std|cumsum|prod|\w*([nN]orm|softmax|logsumexp|entropy|[lL]oss)\w*)\b",
    "float8": r"float8",
}
MOST_LESSONS = 4


@functools.lru_cache(maxsize=1024)
def kinds(reference: str) -> tuple[str, ...]:
    """By the operations that a reference names."""
    words = ""
    with contextlib.suppress(SyntaxError, ValueError, RecursionError):
        nodes = ast.walk(ast.parse(reference))
        words = " ".join(node.attr if isinstance(node, ast.Attribute) else type(node).__name__ for node in nodes)
    return tuple(kind for kind, pattern in KINDS.items() if re.search(pattern, words)) or ("elementwise",)


def lessons(wins: list[Entry]) -> list[Entry]:
    """Of other ops' wins, each op's best: a gain over an earlier kernel teaches more than one over PyTorch."""

    def worth(win: Entry) -> tuple[bool, float]:
        improved = any(name.startswith("iter-") for name in win.over)
        return improved, win.speedup.ratio if improved and win.speedup else (win.over_baseline or ("", 0))[1]

    told = [win for win in wins if win.author not in ("tuner", "start") and win.idea and worth(win)[1] >= 1.05]
    best = {win.op: win for win in sorted(told, key=worth)}
    return sorted(best.values(), key=worth, reverse=True)[:MOST_LESSONS]


def lesson_line(win: Entry) -> str:
    return f"{win.op} ({win.language}), {logbook.figures(win)}: {textwrap.shorten(win.idea, 300)}"


def tried_line(entry: Summary, spec_hash: str) -> str:
    said = {"FAILED": "untested, as its code was broken", "UNTIMED": "untested, as it was not timed"}
    gains = [f"predicted {entry.predicted_gain:.2f}x"] if entry.predicted_gain else []
    if entry.speedup:
        gains.append(f"measured {logbook.figures(entry)}")
    if entry.spec_hash != spec_hash:
        gains.append("under an earlier spec")
    finding = f"the same source as iter-{entry.repeats}" if entry.repeats else said.get(entry.verdict, entry.finding)
    why = entry.reason.partition("\n")[0] if entry.verdict in ("FAILED", "DEMOTED") else ""
    head = ", ".join(filter(None, [entry.verdict, entry.language, finding, *gains]))
    return f"{entry.name} {head}: {textwrap.shorten(entry.idea, 500)} {textwrap.shorten(why, 160)}".strip()


def recalled(entries: list[Entry], most: int) -> tuple[list[Entry], Counter[str]]:
    """The latest, then the wins, then the latest of each other idea that was measured; and a count of the rest."""
    chosen = {each.file: each for each in entries[len(entries) - min(len(entries), -(-most // 2)) :]}
    ideas = {each.idea for each in chosen.values()}
    for wanted in (("WIN", "REVERTED", "DEMOTED"), ("FLAT", "LOST"), ("FAILED", "UNTIMED")):
        room = min(most - len(chosen), -(-most // 4) if "WIN" in wanted else most)
        for each in reversed(entries if "WIN" in wanted else entries[-500:]):
            if room <= 0:
                break
            if each.verdict in wanted and each.idea not in ideas and not each.repeats:
                chosen[each.file], room = each, room - 1
                ideas.add(each.idea)
    rest = Counter(each.verdict for each in entries) - Counter(each.verdict for each in chosen.values())
    return sorted(chosen.values(), key=lambda each: each.iter), Counter[str](rest)


def optimism(entries: list[Entry]) -> float | None:
    """How many times the measured gain the predicted one has lately been."""
    ratios = [
        each.predicted_gain / each.speedup.ratio for each in entries[-100:] if each.predicted_gain and each.speedup
    ]
    return statistics.median(ratios) if len(ratios) >= 3 else None
