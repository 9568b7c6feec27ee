"""Two candidates' differences, with their syntax highlighted."""

import difflib

from markupsafe import Markup
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import CudaLexer, PythonLexer

from agent.history.logbook import printable
from evaluator import Candidate

MOST_LINES = 600  # of a file
Line = tuple[str, Markup]  # "add", "cut", "same" or "skip"


def coloured(name: str, lines: list[str]) -> list[Markup]:
    """Pygments escapes the text, and closes its tags on each line."""
    lexer = (PythonLexer if name.endswith(".py") else CudaLexer)(stripnl=False)
    return list(map(Markup, highlight("\n".join(lines) + "\n", lexer, HtmlFormatter(nowrap=True)).split("\n")))


def file_diff(name: str, old: str, new: str) -> list[Line]:
    before, after = (printable(text).splitlines() for text in (old, new))
    groups = list(difflib.SequenceMatcher(None, before, after).get_grouped_opcodes())
    cut, added = (coloured(name, lines) if groups else [] for lines in (before, after))
    lines: list[Line] = []
    for group in groups:
        if lines:
            lines.append(("skip", Markup("…")))
        for tag, first, end, new_first, new_end in group:
            lines += [("same" if tag == "equal" else "cut", line) for line in cut[first:end]]
            lines += [("add", line) for line in added[new_first:new_end] if tag != "equal"]
    return lines[:MOST_LINES] + ([("skip", Markup("… `agent diff` has the rest"))] if len(lines) > MOST_LINES else [])


def diffs(old: Candidate | None, new: Candidate | None) -> dict[str, list[Line]]:
    before, after = (candidate.files if candidate else {} for candidate in (old, new))
    found = {name: file_diff(name, before.get(name, ""), after.get(name, "")) for name in sorted({*before, *after})}
    return {name: lines for name, lines in found.items() if lines} if new else {}
