"""What changed between two candidates."""

import difflib

from evaluator import Candidate


def unified_diff(old: Candidate | None, new: Candidate | None, old_name: str, new_name: str) -> list[str]:
    before, after = (candidate.files if candidate else {} for candidate in (old, new))
    return [
        line
        for name in sorted({*before, *after})
        for line in difflib.unified_diff(
            before.get(name, "").splitlines(),
            after.get(name, "").splitlines(),
            f"{old_name}/{name}",
            f"{new_name}/{name}",
            lineterm="",
        )
    ]


def change(old: Candidate | None, new: Candidate | None, old_name: str) -> str:
    if not old or not new:
        return ""
    lines = [line for line in unified_diff(old, new, "a", "b") if not line.startswith(("--- a/", "+++ b/"))]
    added, removed = (sum(line.startswith(sign) for line in lines) for sign in "+-")
    return f"+{added} -{removed} lines from {old_name}" if lines else f"the source of {old_name}"
