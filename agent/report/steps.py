"""What `agent optimize` prints: its plan, and its outcome."""

import textwrap
import tomllib

from agent.history.logbook import counted
from agent.history.steps import StepRecord
from agent.report.tables import table
from agent.workspace import Workspace
from evaluator import TRAINING, GraphTrial, OptimizerTime, Plan, read_text

HOST_BOUND = 0.9  # of a call's time
WITH_CUDA_GRAPHS = ("reduce-overhead", "max-autotune")


def briefly(operations: list[str], width: int = 48) -> str:
    names = (name.replace("scaled_dot_product_", "") for name in dict.fromkeys(operations))
    return textwrap.shorten(" ".join(names), width, placeholder=" ...")


def plan_page(plan: Plan) -> str:
    rows = [
        [
            each.op,
            "new" if each.spec else "",
            briefly(each.operations),
            each.places,
            *(f"{'' if each.measured else '~'}{time / 1000:.3f}" for time in (each.microseconds, each.gain)),
        ]
        for each in plan.ops
    ]
    lines = (
        [table(["op", "", "operations", "places", "ms", "ms to gain"], rows, left=3)]
        if rows
        else ["No region can be an op."]
    )
    if not all(each.measured for each in plan.ops):
        lines.append("Times are for the whole script under torch.compile; ~ is estimated from bytes and arithmetic.")
    lines += [
        f"Left to Inductor: {briefly(each.operations)}, at {counted(each.places, 'place')}: {each.reason}."
        for each in plan.left
    ]
    if plan.optimizer:
        share = plan.optimizer.eager_share
        lines.append(optimizer_line(plan.optimizer, f", {share:.0%} of the eager script's time" if share else ""))
    elif any(each.op.endswith(TRAINING) for each in plan.ops):
        lines.append(
            "These are ops for training. If the script needs no gradient, run its model under torch.no_grad()."
        )
    return "\n".join(lines)


def optimizer_line(optimizer: OptimizerTime, share: str) -> str:
    return f"The optimizer takes {optimizer.microseconds / 1000:.3f} ms a step{share}. No op replaces it."


def error_text(error: float | None) -> str:
    return "unknown" if error is None else f"{error:.3g}"


def host_lines(graph: GraphTrial) -> list[str]:
    if (graph.host_share or 0) < HOST_BOUND or graph.mode in WITH_CUDA_GRAPHS:
        return []
    return [
        f"  The host takes {graph.host_share:.0%} of this step's time to launch it, so a faster kernel can't show. "
        "Run this again with `--mode reduce-overhead`, which replays the launches from a CUDA graph."
    ]


def graph_lines(graph: GraphTrial) -> list[str]:
    ours, theirs = graph.optimized, graph.compiled
    head = f"{graph.step} on {graph.inputs or 'no tensor'}, {counted(graph.calls, 'call')}"
    head += ", forward and backward: " if graph.trains else ": "
    if not theirs.speedup:
        return [f"{head}{theirs.microseconds / 1000:.3f} ms, and no op is put in.", *host_lines(graph)]
    return [
        f"{head}{ours.microseconds / 1000:.3f} ms for {theirs.microseconds / 1000:.3f}, {theirs.speedup}. "
        f"The error against float32 is {error_text(ours.error)}, and torch.compile's {error_text(theirs.error)}.",
        *(f"  {op}, at {counted(count, 'place')}: {graph.without[op].speedup}" for op, count in graph.places.items()),
        *host_lines(graph),
    ]


def line_to_add(workspace: Workspace, record: StepRecord) -> list[str]:
    package, mode = workspace.settings.package, max(record.graphs, key=lambda each: each.calls).mode
    project = tomllib.loads(read_text(workspace.root / "pyproject.toml", 10**6, "a pyproject.toml")).get("project", {})
    is_named = package in project.get("entry-points", {}).get("torch_dynamo_backends", {})
    arguments = (f'backend="{package}"' if is_named else "backend=backend") + (f', mode="{mode}"' if mode else "")
    imports = [] if is_named else [f"    from {package}.backend import backend"]
    return [
        "Install this workspace with `pip install -e .`, and add:",
        *imports,
        f"    model = torch.compile(model, {arguments})",
    ]


def outcome_page(workspace: Workspace, record: StepRecord) -> str:
    if not record.graphs:
        return "No graph of the script could be traced, so no op can be put in."
    lines = [line for graph in record.graphs for line in graph_lines(graph)]
    lines += dict.fromkeys(f"Left out: {each.op}, since {each.reason}." for each in record.left_out)
    if record.optimizer:
        spent = record.optimizer.steps * record.optimizer.microseconds
        share = f", {spent / (spent + record.optimized):.0%} of it and these graphs together"
        lines.append(optimizer_line(record.optimizer, share))
    if not any(graph.compiled.speedup for graph in record.graphs):
        return "\n".join(
            [*lines, *(f"  {each}" for each in record.misses), "Nothing is gained over torch.compile yet."]
        )
    gain = f"The script's steps have {record.compiled / record.optimized:.2f}x the speed of torch.compile"
    return "\n".join([*lines, f"{gain}, on {record.machine.gpu or 'the CPU'}.", *line_to_add(workspace, record)])
