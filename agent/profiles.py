"""Profiles a script, and makes an op of a row."""

import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

from agent.add import specified
from agent.drafts import Added, op_name
from agent.formats.files import checked, read_json
from agent.infer import infer
from agent.terminal import table
from evaluator import Asking, InputError, Profile, Row, python_calling


def read_profile(path: Path) -> Profile:
    return checked(Profile, read_json(path), f"{path} is no profile")


def run_script(script: Path, arguments: list[str], out: Path) -> Profile:
    """The script is the user's own, and runs as it would without us. What it prints goes to standard error."""
    if not script.is_file():
        raise InputError(f"{script} does not exist; give the Python script that runs your model")
    if out.exists():
        read_profile(out)  # only a profile is overwritten
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        draft = Path(scratch, "profile.json")
        command = [*python_calling("evaluator.profiling.script", "main"), str(draft), str(script), *arguments]
        if code := subprocess.run(command, stdout=sys.stderr.fileno()).returncode or not draft.exists():
            raise InputError(f"{script} ended with status {int(code)}, so there is no profile. Its output is above")
        profile = read_profile(draft)
        if not profile.rows:
            device = "GPU" if profile.machine.gpu else "CPU"
            raise InputError(f"{script} computed nothing on the {device}; run the model there, without torch.compile")
        out.write_bytes(draft.read_bytes())
    return profile


def page(profile: Profile, top: int) -> str:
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
    lines += ["The script was too long, so only its beginning was recorded."] * profile.cut_short
    header = ["row", "where", "operations", "first input", "calls", "ms", "share", "ms to gain"]
    return "\n".join([*lines, table(header, rows, left=4)])


def read_row(path: Path, number: str) -> Row:
    rows = read_profile(path).rows
    if not (number.isascii() and number.isdecimal() and 1 <= int(number[:9]) <= len(rows)):
        raise InputError(f"{path} has no row {number!r}; its rows are 1 to {len(rows)}")
    return rows[int(number) - 1]


def row_name(row: Row) -> str:
    return op_name("_".join([row.owner, *row.operations[: 3 * (row.kind == "chain")]]))


def op_of(name: str, row: Row, executor: Asking) -> Added:
    if row.problem:
        raise InputError(f"row {row.row} can't be an op: {row.problem}. Write it as a function, and add that")
    found = infer([usage.observed for usage in row.usages])
    about = f"{'A chain in ' * (row.kind == 'chain')}{row.owner}: {', '.join(row.operations)}."
    return specified(name, found, [{"calls": usage.calls} for usage in row.usages], about, row.code, executor)
