"""iterate, prompt, submit and mcp."""

import contextlib
import dataclasses
import importlib.metadata
import shlex
import shutil
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from agent.commands.clients import FILES, Client, client_settings
from agent.commands.shared import (
    Aim,
    Card,
    Lang,
    NoMoreMemory,
    OpName,
    Paths,
    Ray,
    evaluator_for,
    read_proposals,
    workspace_for,
)
from agent.commands.terminal import Progress, show, tell
from agent.history import logbook
from agent.history.record import Iteration
from agent.history.store import History
from agent.library.routes import current_routes
from agent.workspace import Settings, Workspace, find_workspace
from evaluator import Executor, InputError, Machine, MachineError, Op, Unjudged, detect_machine

if TYPE_CHECKING:
    from agent.loop.campaign import Campaign
    from agent.loop.limits import Limits
    from agent.loop.search import Search
    from agent.proposers.base import Proposer
    from agent.proposers.completion import Completer

ITERATIONS, IN_FLIGHT = 5, 3
TUNER = (
    "No model is set, so this is the built-in tuner. To use a model, pass --model NAME (with OPENAI_API_KEY or "
    "--base-url) or --model-command CMD, "
    "or set `model` under [tool.agent] in pyproject.toml."
)


Hint = Annotated[str, typer.Option(help="Your own steer, which goes into the prompt.", show_default=False)]
Iters = Annotated[
    int | None, typer.Option(min=0, help="How many. With no limit at all: 5, or 1 for the tuner without a GPU.")
]
ModelName = Annotated[str | None, typer.Option(help="A model's name. Without one, the built-in tuner runs.")]
BaseUrl = Annotated[str | None, typer.Option(help="An OpenAI-compatible endpoint.")]
ModelCommand = Annotated[str | None, typer.Option(help="A program that reads a prompt and writes a reply.")]
Parallel = Annotated[int | None, typer.Option(min=1, max=256, help="Proposals in flight. Default: 3 a GPU.")]
Minutes = Annotated[float | None, typer.Option(min=0, help="Stop after this long.")]
MostTokens = Annotated[int | None, typer.Option(min=0, help="Stop before this many, in and out.")]
Money = Annotated[float | None, typer.Option(min=0, help="Stop before this cost, at the settings' prices.")]
Patience = Annotated[int | None, typer.Option(min=1, help="Stop an op after so many without a win.")]
Enough = Annotated[float | None, typer.Option(min=0, max=1, help="Stop an op at this share, such as 0.95.")]


def iterate(
    op: Annotated[str | None, typer.Option("--op", help="The op, as `agent ops` lists it.")] = None,
    iters: Iters = None,
    model: ModelName = None,
    base_url: BaseUrl = None,
    lang: Lang = None,
    objective: Aim = None,
    model_command: ModelCommand = None,
    every: Annotated[bool, typer.Option("--all", help="Share the run among the ops, by what is left to gain.")] = False,
    hint: Hint = "",
    parallel: Parallel = None,
    minutes: Minutes = None,
    tokens: MostTokens = None,
    money: Money = None,
    patience: Patience = None,
    roofline: Enough = None,
    ray: Ray = None,
    gpu: Card = None,
    no_more_memory: NoMoreMemory = False,
) -> None:
    """Propose, judge, log and promote. Run again, it goes on from the history."""
    from agent.loop.limits import Limits
    from agent.proposers.tuner import Tuner

    workspace, broken = workspace_for(objective, no_more_memory), dict[str, InputError]()
    ops = chosen_ops(workspace, op, every, broken)
    refuse_money_without_prices(workspace, money)
    with evaluator_for(workspace, op or "all ops", ray, gpu, every=True) as (executor, progress):
        proposer = proposer_for(workspace, model, base_url, model_command, progress)
        campaigns = open_campaigns(workspace, ops, executor, progress, broken if every else None)
        limits, machine = Limits(iters, minutes, tokens, money, patience, roofline), executor.machine()
        language = lang and lang.value
        search, done = run_search(campaigns, proposer, limits, parallel, progress, op, language=language, hint=hint)
    if isinstance(proposer, Tuner) and "nothing is left" in search.why:
        show("The tuner has nothing left to try. For new ideas set a model, or use `agent prompt` and `agent submit`.")
    for each in (campaign.op for campaign in campaigns):
        if (its := [iteration for iteration in done if iteration.op == each.name]) or not every:
            show(closing(workspace, each, machine, its))
    if op and ops[0].spec.gradients and not ops[0].training:
        show(f"That was for inference. `--op {ops[0].for_training.name}` searches for its forward with a backward.")
    if not machine.gpu:
        show(recap(workspace, ops, done, isinstance(proposer, Tuner)))
    if broken := broken | search.broken:
        raise dropped_out(broken)


def refuse_money_without_prices(workspace: Workspace, money: float | None) -> None:
    if money is not None and not workspace.settings.prices:
        raise InputError("--money needs `prices = { input = N, output = N }`, for a million tokens, under [tool.agent]")


def run_search(
    campaigns: list["Campaign"],
    proposer: "Proposer",
    limits: "Limits",
    parallel: int | None,
    progress: Progress,
    alone: str | None = None,
    **options: Any,
) -> tuple["Search", list[Iteration]]:
    """Shows each iteration, and the run's account. `alone` is the op that the user named; `options` are `Search`'s."""
    from agent.loop.search import Search
    from agent.proposers.tuner import Tuner

    executor, settings = campaigns[0].executor, campaigns[0].workspace.settings
    machine, tuning = executor.machine(), isinstance(proposer, Tuner)
    where = f"on {machine.gpu}" if machine.gpu else f"with no GPU: compiling for {machine.arch}, not timing"
    progress.show(f"{alone or f'{len(campaigns)} ops'} {where}")
    ends = [limits.iters, limits.minutes, limits.patience, *([] if tuning else [limits.tokens, limits.money])]
    if all(each is None for each in ends):
        limits = dataclasses.replace(limits, iters=len(campaigns) * (1 if tuning and not machine.gpu else ITERATIONS))
    parallel = parallel or settings.parallel or getattr(executor, "cards", 1) * (IN_FLIGHT if machine.gpu else 1)
    search, done = Search(campaigns, proposer, limits, parallel, **options), list[Iteration]()
    try:
        with (
            progress.watching(search.in_flight),
            contextlib.closing(iter(search)) as run,
        ):
            done.extend(report(progress, each, named=not alone) for each in run)
    finally:
        progress.show("\n".join(search.account.lines(search.why or "the run was cut short", bool(machine.gpu))))
    return search, done


def chosen_ops(
    workspace: Workspace, op: str | None, every: bool, broken: dict[str, InputError] | None = None
) -> list[Op]:
    """With `every`, an op that can't be read is noted in `broken`, and the others go on."""
    if (op is None) != every:
        raise InputError("give --op OP, or --all for every op")
    if op is not None:
        return [workspace.op(op)]
    ops, broken = [], {} if broken is None else broken
    for name in workspace.op_names():
        try:
            ops.append(workspace.op(name))
        except Unjudged:
            continue
        except InputError as error:
            drop_out(name, error, broken)
    if not (ops := [each for each in ops if each.is_sought]):
        raise (
            dropped_out(broken)
            if broken
            else InputError("this workspace has no op that can be judged; `agent add` makes one")
        )
    return ops


def open_campaigns(
    workspace: Workspace, ops: list[Op], executor: Executor, progress: Progress, broken: dict[str, InputError] | None
) -> list["Campaign"]:
    """Given `broken`, an op whose promoted files were edited is noted there, and the others go on."""
    from agent.loop.campaign import Campaign
    from agent.vcs.repo import Blocked

    campaigns = []
    for op in ops:
        try:
            campaigns.append(Campaign(workspace, op, executor, progress))
        except InputError as error:
            if broken is None or isinstance(error, Blocked):
                raise
            drop_out(op.name, error, broken)
    if not campaigns:
        raise dropped_out(broken or {})
    return campaigns


def drop_out(name: str, error: InputError, broken: dict[str, InputError]) -> None:
    tell(f"{name} drops out: {error}")
    broken[name] = error


def dropped_out(broken: dict[str, InputError]) -> InputError:
    return InputError("\n".join(f"{name} dropped out: {error}" for name, error in broken.items()))


def proposer_for(
    workspace: Workspace, model: str | None, base_url: str | None, command: str | None, progress: Progress
) -> "Proposer":
    from agent.prompt.rendering import template_folders
    from agent.proposers.command import Command
    from agent.proposers.model import Model
    from agent.proposers.tuner import Tuner

    settings = with_flags(workspace.settings, model, base_url, command)
    completer = completer_for(settings, progress)
    if isinstance(completer, Command):
        return Model(completer.name, completer, template_folders(workspace), kind="command")
    if completer and settings.model:
        return Model(settings.model, completer, template_folders(workspace))
    tell(TUNER)
    return Tuner()


def with_flags(settings: Settings, model: str | None, base_url: str | None, command: str | None) -> Settings:
    """A model or a command overrides both settings."""
    chosen = {} if model is None and command is None else {"model": model, "model_command": command}
    return settings.model_copy(update=chosen | {"base_url": base_url or settings.base_url})


def completer_for(
    settings: Settings, notify: Callable[[str], None], sleep: Callable[[float], None] = time.sleep
) -> "Completer | None":
    if settings.model and settings.model_command:
        raise InputError("a model and a model's command are both given; keep one")
    if settings.model_command:
        from agent.proposers.command import Command

        return Command(settings.model_command)
    if settings.model:
        from agent.proposers.chat import Chat

        return Chat(settings.model, settings.base_url, settings.request, notify, sleep, settings.api)
    return None


def report(progress: Progress, iteration: Iteration, named: bool = False) -> Iteration:
    progress.show((f"{iteration.op}\n" if named else "") + logbook.summary(iteration), iteration.verdict)
    if iteration.verdict == "UNTIMED" and iteration.evaluation:
        for each in iteration.evaluation.compiled:
            progress.show(f"         {each.usage}")
    return iteration


def closing(workspace: Workspace, op: Op, machine: Machine, done: list[Iteration]) -> str:
    text = f"{logbook.counted(len(done), 'iteration')} committed to history/{op.name}/."
    if not machine.gpu and any(each.verdict == "UNTIMED" for each in done):
        return f"{text} The next `agent iterate` on a GPU times what is waiting."
    if champions := current_routes(workspace, op, machine.arch).kernels:
        runs = f"runs {', '.join(champions)}" + (" where a gradient is needed" if op.training else "")
        return f"{text} `from {workspace.settings.package}.{op.folder} import {op.folder}` {runs}."
    return text


def recap(workspace: Workspace, ops: list[Op], done: list[Iteration], tuning: bool) -> str:
    from agent.report.recap import checked_line, recorded_lines

    recorded = recorded_lines(workspace, ops[0]) if len(ops) == 1 else []
    is_off_path = Path(sys.argv[0]).name == "agent" and shutil.which("agent") != sys.argv[0]  # as after `make run`
    agent = shlex.quote(sys.argv[0]) if is_off_path else "agent"
    steps = [f"`{agent} report --out report.html` shows the history"]
    if tuning:
        steps.append(f"`{agent} prompt --op {ops[0].name}` prints what a model is asked, and --model NAME asks one")
    return "\n".join([*([checked_line(done)] if done else []), *recorded, f"Next, with no GPU: {'; '.join(steps)}."])


def prompt(op: OpName, lang: Lang = None, hint: Hint = "") -> None:
    """Print the prompt that the loop would send next."""
    from agent.loop.gather import gather
    from agent.prompt.rendering import render, template_folders

    workspace = find_workspace()
    machine = detect_machine(workspace.settings.target)
    context = gather(workspace, workspace.op(op), History(workspace, op), machine, lang and lang.value)
    machine = machine.model_copy(update={"versions": {"triton": importlib.metadata.version("triton")}})
    context = dataclasses.replace(context, machine=machine, hint=hint)
    show(render(context, template_folders(workspace)).removesuffix("\n"))


def submit(
    op: OpName,
    paths: Paths,
    note: Annotated[str | None, typer.Option(help="The idea behind it. A reply's own is used otherwise.")] = None,
    author: Annotated[str, typer.Option(help="Who wrote it.")] = "user",
    sweep: Annotated[bool, typer.Option("--sweep", help="Try its knobs, and judge the best configuration.")] = False,
    objective: Aim = None,
    again: Annotated[bool, typer.Option("--again", help="Evaluate it even if it has been seen.")] = False,
    no_more_memory: NoMoreMemory = False,
) -> None:
    """Make an iteration of each path: judged, logged and promoted like any other."""
    from agent.loop.campaign import Campaign
    from agent.loop.waiting import for_training
    from agent.proposers.tuner import grid

    workspace = workspace_for(objective, no_more_memory)
    the_op, done = workspace.op(op), []
    with evaluator_for(workspace, op) as (executor, progress):
        proposals = read_proposals(paths, logbook.printable(author), the_op, executor)
        campaign = Campaign(workspace, the_op, executor, progress)
        asked = campaign.context()
        for proposal in proposals:
            proposal.idea, proposal.again = logbook.printable(note or proposal.idea), again
            proposal.sweep = grid(proposal.candidate) if sweep and proposal.candidate else []
            done.append(report(progress, iteration := campaign.answer(proposal, asked)))
            if iteration.evaluation and iteration.evaluation.has_backward and iteration.status == "passed":
                training = Campaign(workspace, workspace.op(the_op.for_training.name), executor, progress)
                done.append(report(progress, training.answer(for_training(iteration, campaign.history)), named=True))
        machine = executor.machine()
    for name in dict.fromkeys(each.op for each in done):
        show(closing(workspace, workspace.op(name), machine, [each for each in done if each.op == name]))
    raise typer.Exit(int(any(each.verdict == "FAILED" for each in done)))


def mcp(
    workspace: Annotated[Path | None, typer.Option(help="Its folder. Default: the one around this one.")] = None,
    config: Annotated[Client | None, typer.Option(help="Only print the settings that this client needs.")] = None,
) -> None:
    """Serve the workspace to a coding agent, over MCP on standard input and output."""
    try:
        from agent.commands.server import serve
    except ImportError as error:
        raise MachineError(f"this needs the MCP SDK, version 2 ({error}): pip install 'kernelyard[mcp]'") from None
    root = find_workspace(workspace).root
    if not config:
        return serve(root)
    tell(f"Add this to {FILES[config]}. It has this shell's paths and cards, so it suits this machine only.")
    return show(client_settings(config, root))
