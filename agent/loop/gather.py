"""Gathers from a workspace what a proposer may know."""

import contextlib
import functools
from pathlib import Path

from agent.history.record import Entry
from agent.history.store import History
from agent.judging import baselines
from agent.library.routes import current_routes
from agent.prompt import memory
from agent.prompt.context import Context
from agent.prompt.direction import LOOK_BACK, rivals
from agent.workspace import Settings, Workspace
from evaluator import InputError, Machine, Op

RECENT = 20  # iterations that are read whole


def gather(workspace: Workspace, op: Op, history: History, machine: Machine, language: str | None = None) -> Context:
    routes = current_routes(workspace, op, machine.arch)
    entries = [each for each in history.entries() if each.verdict != "SURVEYED"]  # a survey tried no idea
    ours = functools.partial(history.where, spec_hash=op.hash, arch=machine.arch)
    timed = ours(has_baseline=True, gpu=machine.gpu) or ours(has_baseline=True)
    folders = {kernel.folder for kernel in routes.kernels.values()}
    champions = [each for each in ours(rerouted=True) if each.folder in folders]
    wanted = entries[-RECENT:] + timed[:1] + timed[-1:] + rivals(champions + ours()[-LOOK_BACK:], set(routes.kernels))
    families = dict.fromkeys(each.family for each in wanted + champions)
    sweeps = {(family, each.gpu, each.tools): each for family in families for each in ours(swept=True, family=family)}
    by_number = {each.iter: each for each in [*sweeps.values(), *wanted, *champions]}  # a merge repeats numbers
    iterations = [history.whole(each) for _, each in sorted(by_number.items())]
    raced = baselines.cached(op, machine) if machine.gpu else None
    return Context(
        op,
        machine,
        routes,
        iterations,
        {each.iter: source for each in iterations if (source := history.candidate(each))},
        workspace.starts(op.name),
        language,
        workspace.settings.objective,
        entries=entries,
        lessons=memory.lessons(wins_of_its_kind(workspace, op, machine.arch)),
        baselines=raced,
        generated=raced.generated if raced else history.whole(timed[0]).generated if timed else "",
        prompt_tokens=workspace.settings.prompt_tokens,
        no_more_memory=workspace.settings.no_more_memory,
        demoted={folder for each in ours(verdict="DEMOTED") for folder in each.demoted},
    )


def wins_of_its_kind(workspace: Workspace, op: Op, arch: str) -> list[Entry]:
    wins = []
    for folder in workspace.root.glob("kernels/*/reference.py"):
        with contextlib.suppress(InputError, OSError, UnicodeDecodeError):  # another op's trouble is not this one's
            name = folder.parent.name
            if name != op.name and memory.kinds(folder.read_text("utf-8"))[0] == memory.kinds(op.reference)[0]:
                wins += history_at(workspace.root, name).where(verdict="WIN", arch=arch)
    return wins


@functools.lru_cache(maxsize=256)
def history_at(root: Path, op: str) -> History:
    return History(Workspace(root, Settings()), op)
