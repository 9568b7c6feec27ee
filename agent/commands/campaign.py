"""iterate, prompt and submit."""

from typing import Annotated

import typer

from agent import logbook
from agent.commands.shared import Aim, Lang, OpName, Paths, evaluator_for, workspace_for
from agent.history import History
from agent.record import Iteration
from agent.routes import current_routes
from agent.terminal import Progress, show, tell
from agent.workspace import Workspace, find_workspace
from evaluator import Machine, Op, glance

ITERATIONS = 5
TUNER = (
    "No model is set, so this is the built-in tuner. To use a model, pass --model NAME (with OPENAI_API_KEY or "
    "--base-url), or set `model` under [tool.agent] in pyproject.toml."
)


def iterate(
    op: OpName,
    iters: Annotated[
        int | None, typer.Option(min=0, help="How many. Default: 5, or 1 for the tuner without a GPU.")
    ] = None,
    model: Annotated[str | None, typer.Option(help="A model's name. Without one, the built-in tuner runs.")] = None,
    base_url: Annotated[str | None, typer.Option(help="An OpenAI-compatible endpoint.")] = None,
    lang: Lang = None,
    objective: Aim = None,
) -> None:
    """Propose, judge, log and promote. Run again, it goes on from the history."""
    from agent.loop import Campaign
    from agent.proposers.base import Proposer
    from agent.proposers.tuner import Tuner

    workspace = workspace_for(objective)
    the_op, settings = workspace.op(op), workspace.settings
    model = settings.model if model is None else model
    if not model:
        tell(TUNER)
    with evaluator_for(workspace, op) as (executor, progress):
        campaign = Campaign(workspace, the_op, executor, progress)
        proposer: Proposer = Tuner()
        if model:
            from agent.prompt import template_folders
            from agent.proposers.chat import Chat
            from agent.proposers.model import Model

            chat = Chat(model, base_url or settings.base_url, settings.request, progress)
            proposer = Model(model, chat, template_folders(workspace))
        machine = executor.machine()
        progress.show(
            f"{op} on {machine.gpu}" if machine.gpu else f"{op} with no GPU: compiling for {machine.arch}, not timing"
        )
        count = iters if iters is not None else ITERATIONS if model or machine.gpu else 1
        done = [report(progress, each) for each in campaign.iterate(proposer, count, lang and lang.value)]
    if not model and len(done) < count:
        show("The tuner has nothing left to try. For new ideas set a model, or use `agent prompt` and `agent submit`.")
    show(closing(workspace, the_op, machine, done))


def report(progress: Progress, iteration: Iteration) -> Iteration:
    progress.show(logbook.summary(iteration), iteration.verdict)
    if iteration.verdict == "UNTIMED" and iteration.evaluation:
        for each in iteration.evaluation.compiled:
            progress.show(f"         {each.usage}")
    return iteration


def closing(workspace: Workspace, op: Op, machine: Machine, done: list[Iteration]) -> str:
    text = f"{len(done)} iteration{'s' * (len(done) != 1)} committed to history/{op.name}/."
    if not machine.gpu and any(each.verdict == "UNTIMED" for each in done):
        return f"{text} The next `agent iterate` on a GPU times what is waiting."
    if champions := current_routes(workspace, op, machine.arch).kernels:
        return f"{text} `from {workspace.settings.package}.{op.name} import {op.name}` runs {', '.join(champions)}."
    return text


def prompt(op: OpName, lang: Lang = None) -> None:
    """Print the prompt that the loop would send next."""
    from agent.context import gather
    from agent.prompt import render, template_folders

    workspace = find_workspace()
    machine = glance(workspace.settings.target)
    context = gather(workspace, workspace.op(op), History(workspace, op), machine, lang and lang.value)
    show(render(context, template_folders(workspace)).removesuffix("\n"))


def submit(
    op: OpName,
    paths: Paths,
    note: Annotated[str | None, typer.Option(help="The idea behind it. A reply's own is used otherwise.")] = None,
    author: Annotated[str, typer.Option(help="Who wrote it.")] = "user",
    sweep: Annotated[bool, typer.Option("--sweep", help="Try its knobs, and judge the best configuration.")] = False,
    objective: Aim = None,
) -> None:
    """Make an iteration of each path: judged, logged and promoted like any other."""
    from agent.context import gather
    from agent.loop import Campaign
    from agent.prompt import starting_point
    from agent.proposers.tuner import grid
    from agent.submissions import read_proposal

    workspace = workspace_for(objective)
    the_op, done = workspace.op(op), []
    with evaluator_for(workspace, op) as (executor, progress):
        proposals = [read_proposal(path, logbook.printable(author), the_op, executor) for path in paths]
        campaign = Campaign(workspace, the_op, executor, progress)
        for proposal in proposals:
            parent = starting_point(gather(workspace, the_op, campaign.history, executor.machine()))
            proposal.parent = parent.iter if parent else None
            proposal.idea = logbook.printable(note or proposal.idea)
            proposal.sweep = grid(proposal.candidate) if sweep and proposal.candidate else []
            done.append(report(progress, campaign.run(proposal)))
        machine = executor.machine()
    show(closing(workspace, the_op, machine, done))
    raise typer.Exit(int(any(each.verdict == "FAILED" for each in done)))
