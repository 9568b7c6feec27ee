"""log, show and diff."""

import contextlib
import json
import re
from typing import Annotated

import typer

from agent import logbook, views
from agent.changes import unified_diff
from agent.commands.shared import AsJson, OpName
from agent.history import History
from agent.terminal import show
from agent.workspace import Workspace, find_workspace
from evaluator import InputError

Number = Annotated[str | None, typer.Argument(help="An iteration: 7 or iter-7.", show_default=False)]
BULKY = {"prompt", "reply", "evaluation", "confirmation", "clearance", "baselines", "sweep", "routes"}


def recorded_ops(workspace: Workspace) -> tuple[str, ...]:
    return tuple(sorted(path.name for path in workspace.root.glob("history/*") if path.is_dir()))


def history_of(op: str) -> History:
    workspace = find_workspace()
    return History(workspace, workspace.known(op, also=recorded_ops(workspace)))


def spec_now(op: str) -> str | None:
    with contextlib.suppress(InputError):  # a history outlives its op
        return find_workspace().op(op).hash
    return None


def number(text: str | None) -> int | None:
    if text is not None and not re.fullmatch(r"(iter-)?\d{1,9}", text):
        raise InputError(f"{text!r} names no iteration; give its number, such as 7 or iter-7")
    return int(text.removeprefix("iter-")) if text else None


def log(op: Annotated[str | None, typer.Option("--op", help="Only this op.")] = None, as_json: AsJson = False) -> None:
    """List the iterations, oldest first."""
    histories = [history_of(name) for name in ([op] if op is not None else recorded_ops(find_workspace()))]
    specs = {history.op: spec_now(history.op) for history in histories}
    if as_json:
        iterations = [each for history in histories for each in history.all()]
        for each in iterations if op else sorted(iterations, key=lambda each: each.time):
            show(
                json.dumps(
                    each.model_dump(mode="json", exclude=BULKY)
                    | {"gpu": each.gpu, "outdated": each.spec_hash != specs[each.op]}
                )
            )
    elif not any(history.paths() for history in histories):
        show(f"No iterations yet. Start with `agent iterate --op {op or 'OP'}`.")
    else:
        for history in histories:
            show(history.op)
            for each in history.all():
                show(
                    logbook.summary(each) + f"\n         {logbook.OUTDATED}" * (each.spec_hash != specs[each.op]),
                    each.verdict,
                )


def show_iteration(
    op: OpName,
    iteration: Number = None,
    as_json: Annotated[bool, typer.Option("--json", help="The whole record, with prompt and reply.")] = False,
) -> None:
    """Show one iteration, workload by workload. The default is the latest."""
    found = history_of(op).get(number(iteration))
    page = views.iteration_page(found) + f"\n\n{logbook.OUTDATED}" * (found.spec_hash != spec_now(op))
    show(found.model_dump_json() if as_json else page, None if as_json else found.verdict)


def diff(op: OpName, first: Number = None, second: Number = None) -> None:
    """Compare the sources of two iterations; or of one, by default the latest, and its parent."""
    history = history_of(op)
    new = history.get(number(second or first))
    old = history.get(number(first)) if second else history.get(new.parent) if new.parent else None
    lines = unified_diff(
        history.candidate(old) if old else None, history.candidate(new), old.name if old else "nothing", new.name
    )
    show("\n".join(lines) or "The sources are the same.")
