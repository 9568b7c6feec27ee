"""add, profile and export."""

import json
from collections import Counter
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from agent.commands.shared import AsJson, Replace, SomeOps, evaluator_for, write_out
from agent.commands.terminal import ascii_json, show, tell
from agent.history.logbook import counted
from agent.history.store import History
from agent.library.routes import all_routes
from agent.workspace import Workspace, find_workspace
from evaluator import InputError, JudgeClient, identifier

if TYPE_CHECKING:
    from agent.formats.drafts import Added
    from agent.formats.sets import Source

TARGET = "FILE.py::FUNCTION, PROFILE.json::ROW, a definition, a problem's file or folder, or a whole data set."


class Format(StrEnum):
    """The choices of `--format`."""

    flashinfer = "flashinfer"
    kernelbench = "kernelbench"
    kernels = "kernels"


def add(
    target: Annotated[str, typer.Argument(help=TARGET)],
    example: Annotated[list[str] | None, typer.Option(help="One call's arguments, in Python; may be repeated.")] = None,
    name: Annotated[str | None, typer.Option(help="The op's name; for a data set, what each name begins with.")] = None,
    replace: Annotated[bool, typer.Option("--replace", help="Overwrite the op's spec and reference.")] = False,
    fit: Annotated[bool, typer.Option("--fit", help="Cut a KernelBench problem's sizes down to the card.")] = False,
    as_json: AsJson = False,
) -> None:
    """Make ops: of a function, of a profile's row, or of FlashInfer Trace, SOL-ExecBench or KernelBench files."""
    workspace, found, outcomes = find_workspace(), sources_in(target, example or [], fit), Counter[str]()
    alone = len(found) == 1 and not as_json
    with evaluator_for(workspace, "add") as (executor, progress):
        for source in found:
            progress.subject = chosen = (name or source.name) if len(found) == 1 else f"{name or ''}{source.name}"
            try:
                added = add_one(workspace, source, chosen, replace, executor)
                (outcome, why), notes = outcome_of(added), added.notes
            except InputError as error:
                if alone:
                    raise
                outcome, why, notes = "exists" if isinstance(error, Exists) else "refused", str(error), []
            outcomes[outcome] += 1
            line = {"op": chosen, "path": str(source.path), "outcome": outcome, "reason": why}
            if not alone:
                said = " ".join(" ".join([why, *notes]).split())
                progress.show(json.dumps(line | {"notes": notes}) if as_json else f"{outcome:<9} {chosen}: {said}")
    if alone:
        return explain(added, outcome, why)
    tell(
        ", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common())
        + ". The files are yours to commit."
    )
    raise typer.Exit(2 if outcomes.keys() - {"added", "untested", "unjudged"} else 0)


def sources_in(target: str, examples: list[str], fit: bool) -> list["Source"]:
    from agent.authoring import functions, profiles
    from agent.formats.sets import Source, sources, stray_workloads

    path, _, part = target.rpartition("::")
    if path.lower().endswith(".json"):
        row = profiles.read_row(Path(path), part)
        return [Source(Path(path), profiles.row_name(row), lambda name, executor: profiles.op_of(name, row, executor))]
    if path or examples:
        given = functions.read_examples(target, examples)
        return [Source(Path(path), given.function, lambda name, executor: functions.make_op(name, given, executor))]
    found = sources(Path(target), fit)
    for message in stray_workloads(Path(target)):
        tell(message)
    return found


class Exists(InputError):
    """An op of that name is already in the workspace."""


def add_one(workspace: Workspace, source: "Source", name: str, replace: bool, executor: JudgeClient) -> "Added":
    from agent.formats.drafts import write

    try:
        folder = workspace.root / "ops" / identifier(name)
    except ValueError as error:
        raise InputError(f"{error}. Choose one with --name") from None
    if folder.exists() and not replace:
        raise Exists(f"the op {name} exists. Choose another --name, or pass --replace, which keeps its history")
    added = source.add(name, executor)
    write(added.op, folder)
    return added


def outcome_of(added: "Added") -> tuple[str, str]:
    test = added.test
    if added.unjudged:
        return "unjudged", f"It can't be judged yet: {added.unjudged}."
    if test is None:
        return "failed", f"the spec failed its test. {added.problem}"
    if test.weak_spec:
        return "weak", f"the spec is too weak to promote under: {test.weak_spec}. Edit it or the reference"
    if not test.cases:
        return "untested", "Its smallest case is too large for this machine, so the reference has not run."
    count = f"{test.cases} cases" if test.cases == test.planned else f"{test.cases} of {test.planned} cases"
    return "added", f"The reference ran on {count}{', in float64 too' if test.in_float64 else '; not in float64'}."


def explain(added: "Added", outcome: str, why: str) -> None:
    name, lines = added.op.name, added.op.spec_text.splitlines()
    show("\n".join(lines[:60] + (["..."] if len(lines) > 60 else [])))
    show("\n".join([f"\nWrote ops/{name}/spec.toml and reference.py: yours to edit and commit.", *added.notes]))
    if outcome in ("failed", "weak"):
        raise InputError(why)
    show(why)
    if not added.unjudged:
        show(f"Next: agent iterate --op {name} --model NAME, or agent prompt --op {name}")


def profile(
    script: Annotated[Path, typer.Argument(help="A Python script that runs your model.")],
    arguments: Annotated[list[str] | None, typer.Argument(help="The script's own.", show_default=False)] = None,
    out: Annotated[Path, typer.Option(help="Where the profile is kept, for `agent add`.")] = Path("profile.json"),
    top: Annotated[int, typer.Option(min=1, help="How many rows to print.")] = 15,
    as_json: AsJson = False,
) -> None:
    """Run a script, and rank its modules and chains of operations by the time that a kernel could save."""
    from agent.authoring import profiles
    from agent.report import tables

    found = profiles.run_script(script, arguments or [], out)
    if as_json:
        return show("\n".join(ascii_json(row.model_dump_json(exclude={"code", "usages"})) for row in found.rows))
    show(tables.profile_page(found, top))
    return show(f"Next: agent add {out}::ROW --name NAME")


def export(
    out: Annotated[Path, typer.Option(help="The folder to write to.")],
    op: SomeOps = None,
    form: Annotated[Format, typer.Option("--format", case_sensitive=False)] = Format.flashinfer,
    iteration: Annotated[
        list[str] | None, typer.Option("--iter", help="This iteration, not the champions; may be repeated.")
    ] = None,
    replace: Replace = False,
) -> None:
    """Write ops with their kernels and measurements: as FlashInfer Trace, ModelNew files or a `kernels` repository."""
    from agent.formats.export import Inexpressible, data_set
    from agent.formats.kernelbench import to_model_new

    workspace = find_workspace()
    files: dict[str, bytes] = {}
    names = op or [
        name for name in workspace.op_names() if workspace.is_promoted(name) and workspace.folder_of(name) == name
    ]
    if trained := [name for name in names if workspace.folder_of(workspace.known(name)) != name]:
        base = workspace.folder_of(trained[0])
        raise InputError(f"only `--format kernels` holds a backward, and there {trained[0]} goes with `--op {base}`")
    if form is Format.kernels:
        if iteration:
            raise InputError("a `kernels` repository holds the promoted kernels with their routes; leave out --iter")
        return export_repository(workspace, names, out, replace)
    if not names or (iteration and len(names) > 1):
        raise InputError("name the op with --op" + (", for --iter" if iteration else ": nothing is promoted yet"))
    with evaluator_for(workspace, "export") as (executor, _):
        for the_op in map(workspace.op, names):
            history = History(workspace, the_op.name)
            promoted = [
                each for routes in all_routes(workspace, the_op.name).values() for each in routes.kernels.values()
            ]
            named = [history.named(name) for name in iteration or []]
            chosen = named or [history.get(each.iter, each.source_hash) for each in promoted]
            kernels = [(each, source) for each in chosen if (source := history.candidate(each))]
            if form is Format.flashinfer:
                try:
                    files |= data_set(the_op, kernels, executor)
                except Inexpressible as why:
                    if op or len(names) == 1:
                        raise
                    show(f"Left out: {why}")
            elif not kernels:
                raise InputError(f"{the_op.name} has no promoted kernel; choose an iteration with --iter")
            else:
                for each, source in kernels:
                    twin = f"_{each.source_hash}" if len(history.numbered(each.iter)) > 1 else ""
                    files[f"{the_op.name}_iter_{each.iter}{twin}.py"] = to_model_new(source, the_op).encode()
    write_out(out, files, replace)
    show(f"Wrote {counted(len(files), 'file')} to {out}.")


def export_repository(workspace: Workspace, names: list[str], out: Path, replace: bool) -> None:
    from agent.formats.hub import left_over, repository

    if not names:
        raise InputError("nothing is promoted yet; run `agent iterate --op OP` on a GPU")
    ops = sorted(set(map(workspace.known, names)))
    files = repository(workspace, ops)
    stale = left_over(out, files)
    write_out(out, files, replace)
    for path in stale:
        path.unlink()
    show(f"Wrote {counted(len(ops), 'op')} to {out}, for `kernels.get_local_kernel`. Its README.md has their times.")
