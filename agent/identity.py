"""Keeps an op's hash through changes to its reference's comments, docstrings and layout.

Stored hashes are made from the reference's text. So where the text has changed and the code has not, the op is hashed
with the text that the champions, or else the latest record, were judged under.
"""

import contextlib
import json
import os
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

from evaluator import Op

RECORD = re.compile(r"\d{4,}-(?!\d{1,4}\b)[0-9a-f-]+\.json", re.ASCII)  # a record's name, and not a date
MOST_VERSIONS = 20  # of the reference, that are looked for in git


def as_recorded(root: Path, op: Op) -> Op:
    for stored, text in judged_under(root, op):
        if op.hash == stored:
            break
        if (same := op.model_copy(update={"earlier_reference": text})).hash == stored:
            return same
    return op


def judged_under(root: Path, op: Op) -> Iterator[tuple[str, str]]:
    """Stored hashes, each with a text that it may be of. What is damaged is reported by those who need it."""
    promoted, history = root / "kernels" / op.name, root / "history" / op.name
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        stored = json.loads((promoted / "routes.json").read_bytes())["spec_hash"]
        yield stored, (promoted / "reference.py").read_text("utf-8")
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        latest = max(filter(RECORD.fullmatch, os.listdir(history)), key=lambda name: (name.index("-"), name))
        record = json.loads((history / latest).read_bytes())
        yield record["spec_hash"], record.get("reference") or op.reference
        if not record.get("reference"):  # the first release did not keep it
            yield from ((record["spec_hash"], text) for text in committed_versions(root / "ops" / op.name))


def committed_versions(folder: Path) -> Iterator[str]:
    def git(*args: str) -> str:
        return subprocess.run(["git", *args], cwd=folder, capture_output=True, encoding="utf-8-sig").stdout

    for commit in git("log", f"-{MOST_VERSIONS}", "--format=%H", "--", "reference.py").split():
        yield git("show", f"{commit}:./reference.py")
