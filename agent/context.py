"""Gathers from a workspace what a proposer may know."""

from agent.history import History
from agent.proposers.base import Context
from agent.routes import current_routes
from agent.workspace import Workspace
from evaluator import Machine, Op

RECENT = 20  # iterations whose sources are read


def gather(workspace: Workspace, op: Op, history: History, machine: Machine, language: str | None = None) -> Context:
    routes, iterations = current_routes(workspace, op, machine.arch), history.all()
    wanted = iterations[-RECENT:] + [each for each in iterations if each.name in routes.kernels]
    sources = {each.iter: source for each in wanted if (source := history.candidate(each))}
    starts = workspace.starts(op.name)
    return Context(op, machine, routes, iterations, sources, starts, language, workspace.settings.objective)
