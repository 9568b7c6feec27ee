"""init, add and ops."""

import json
import shlex
from pathlib import Path
from typing import Annotated

import typer

from agent.commands.shared import AsJson, evaluator_for
from agent.history import History
from agent.routes import all_routes
from agent.terminal import show, table, tell
from agent.workspace import find_workspace
from evaluator import InputError, identifier


def init(folder: Annotated[Path, typer.Argument(help="Where to make it.")]) -> None:
    """Make a workspace: a git repository with the stock ops."""
    from agent.scaffold import init

    package = init(folder)
    show(f"Made a workspace in {folder}. Its kernels install as `{package}`.")
    show(f"Next: cd {shlex.quote(str(folder))} && agent iterate --op rope")


def add(
    target: Annotated[str, typer.Argument(help="FILE.py::FUNCTION")],
    example: Annotated[list[str] | None, typer.Option(help="One call's arguments, in Python; may be repeated.")] = None,
    name: Annotated[str | None, typer.Option(help="The op's name. Default: the function's.")] = None,
    replace: Annotated[bool, typer.Option("--replace", help="Overwrite the op's spec and reference.")] = False,
) -> None:
    """Make an op of a PyTorch function and its example inputs."""
    from agent.add import make_op, read_examples

    workspace, examples = find_workspace(), read_examples(target, example or [])
    try:
        name = identifier(name or examples.function)
    except ValueError as error:
        raise InputError(f"{error}. Choose one with --name") from None
    folder = workspace.root / "ops" / name
    if folder.exists() and not replace:
        raise InputError(f"the op {name} exists. Choose another --name, or pass --replace, which keeps its history")
    with evaluator_for(workspace, name) as (executor, _):
        added = make_op(name, examples, executor)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "reference.py").write_text(added.op.reference, encoding="utf-8")
    (folder / "spec.toml").write_text(added.op.spec_text, encoding="utf-8")
    show(
        "\n".join(
            [
                added.op.spec_text,
                f"Wrote ops/{name}/spec.toml and reference.py: yours to edit and commit.",
                *added.notes,
            ]
        )
    )
    if added.test is None:
        raise InputError(f"the spec failed its test. {added.problem}")
    if added.test.weak_spec:
        raise InputError(f"the spec is too weak to promote under: {added.test.weak_spec}. Edit it or the reference")
    show(
        f"The reference ran on {added.test.cases} cases"
        + (", in float64 too." if added.test.in_float64 else "; not in float64.")
    )
    show(f"Next: agent iterate --op {name} --model NAME, or agent prompt --op {name}")


def ops(as_json: AsJson = False) -> None:
    """List the ops and their champions."""
    workspace, rows, broken = find_workspace(), [], False
    for name in workspace.op_names():
        try:
            spec = workspace.op(name).spec
            champions = {arch: list(routes.kernels) for arch, routes in all_routes(workspace, name).items()}
        except InputError as error:
            broken = True
            tell(f"error: {error}")
            continue
        count = len(History(workspace, name).paths())
        if as_json:
            facts = {"args": list(spec.args), "workloads": len(spec.points), "iterations": count}
            show(json.dumps({"op": name, "description": spec.description, **facts, "champions": champions}))
        held = "; ".join(f"{arch}: {', '.join(names) or 'PyTorch'}" for arch, names in champions.items())
        rows.append([f"{name}({', '.join(spec.args)})", held or "PyTorch", len(spec.points), count])
    if not as_json:
        show(table(["op", "champions", "workloads", "iterations"], rows, left=2))
    raise typer.Exit(2 * broken)
