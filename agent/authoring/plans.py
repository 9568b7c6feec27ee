"""Plans a script's regions, and makes ops of them."""

import contextlib
from collections.abc import Callable

import tomlkit

from agent.formats.drafts import Draft, inline, tested, write
from agent.history.store import History
from agent.judging.baselines import COMPILE, measured
from agent.library.scripts import Script
from agent.vcs.commit import Committer
from agent.vcs.journal import write_whole
from agent.vcs.repo import uncommitted
from agent.workspace import Workspace
from evaluator import TRAINING, Edits, InputError, JudgeClient, Left, Op, Plan, Planned, PlanOrder, Point


def readable_ops(workspace: Workspace) -> list[Op]:
    ops = []
    for name in workspace.op_names():
        with contextlib.suppress(InputError):  # the commands that work on that op say what is wrong with it
            ops.append(workspace.op(name).model_copy(update={"blobs": {}}))
    return [op for op in ops if op.is_sought]


def plan_of(workspace: Workspace, script: Script, edits: Edits) -> Plan:
    folders = (path.name for top in ("ops", "history", "kernels") for path in workspace.root.glob(f"{top}/*/"))
    order = PlanOrder(ops=readable_ops(workspace), taken=sorted(set(folders)), edits=edits)
    plan = script.run("evaluator.models.planning", order, Plan)
    if not plan.graphs:
        raise InputError(f"{script.path} called no module and nothing compiled, so there is no step to work on")
    if plan.problems:
        raise InputError(f"{plan.problems[0]}. `agent optimize {script.path} --plan` lists the ops")
    return plan


def write_ops(workspace: Workspace, plan: Plan, executor: JudgeClient, say: Callable[[str], None]) -> None:
    """A new op that fails its spec's test is not written, and leaves the plan."""
    for planned in [each for each in plan.ops if each.spec and each.reference]:
        say(f"testing {planned.op}")
        folder = planned.op.removesuffix(TRAINING) if "gradients" in (planned.spec or {}) else planned.op
        try:
            added = tested(Draft(folder, dict(planned.spec or {}), planned.reference or ""), executor)
            problem = added.problem or (added.test and added.test.weak_spec)
        except InputError as error:
            problem = str(error)
        if problem:
            plan.ops.remove(planned)
            why = f"as an op it fails its spec's test: {problem.splitlines()[0]}"
            plan.left.append(Left(operations=planned.operations, places=planned.places, reason=why))
        else:
            write(added.op, workspace.root / "ops" / folder)


def points_of(op: Op, planned: Planned) -> list[Point]:
    spec = op.spec.model_validate(
        op.spec.model_dump(exclude_unset=True) | {"workloads": [*op.spec.workloads, *planned.workloads]}
    )
    return [point for point, _ in spec.expanded[-len(planned.workloads) :]]


def measure(workspace: Workspace, plan: Plan, executor: JudgeClient, say: Callable[[str], None]) -> None:
    """On a GPU, torch.compile's own times take the estimates' place, wherever the op's workloads are the script's."""
    machine = executor.machine()
    for planned in plan.ops if machine.gpu else ():
        op = workspace.op(planned.op)
        labels = list(map(op.spec.label, points_of(op, planned)))
        if set(labels) <= op.spec.calls.keys():
            say(f"timing {op.name} under torch.compile")
            times = measured(op, executor, machine).times
            known = [times[label][COMPILE].mean for label in labels if COMPILE in times.get(label, {})]
            if len(known) == len(labels):
                spent = sum(time * each["calls"] for time, each in zip(known, planned.workloads, strict=True))
                planned.microseconds, planned.measured = spent / planned.covered, True
    plan.ops.sort(key=lambda each: -each.gain)


def adopt_sizes(workspace: Workspace, planned: Planned) -> None:
    """An op that has no history yet, as a new workspace's stock ops have not, gets the script's sizes as workloads.

    A spec that the user has edited gets them too, and stays theirs to commit.
    """
    op = workspace.op(planned.op)
    pairs = zip(planned.workloads, points_of(op, planned), strict=True)
    new = [workload for workload, point in pairs if op.spec.label(point) not in op.spec.calls]
    if not new or History(workspace, op.name).entries():
        return
    document = tomlkit.parse(op.spec_text)
    table = document.setdefault("training", tomlkit.table(is_super_table=True)) if op.training else document
    for workload in new if "workloads" in table else [*op.spec.workloads, *new]:
        table.setdefault("workloads", tomlkit.aot()).append({name: inline(item) for name, item in workload.items()})
    committer, name = Committer(workspace.root), f"ops/{op.folder}/spec.toml"
    with committer.locked():
        if uncommitted(committer.repo, workspace.root, [name]):
            write_whole(workspace.root / name, document.as_string(), committer.state)
        else:
            committer.commit({name: document.as_string()}, f"{op.name}: add a model's sizes")
