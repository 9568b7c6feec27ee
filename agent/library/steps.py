"""The whole step decides: an op that does not help a model is left out of it."""

import json
from collections.abc import Callable, Iterator

from agent.history.steps import FOLDER, LeftOut, StepRecord
from agent.library.scripts import Script
from agent.vcs.commit import Committer
from agent.workspace import Workspace
from evaluator import GraphTrial, Trial, TrialOrder

MOST_ERROR = 1.25  # times torch.compile's own, against float32
NEGLIGIBLE = 1e-5  # an error that float32's own order of sums explains
LIBRARY_FOLDER = "kernels/_steps"


def unhelpful(graph: GraphTrial) -> Iterator[tuple[str, str]]:
    """Ops to leave out, with the reason. For the error, one at a time: the one whose absence helps most."""
    ours, theirs = graph.optimized.error, graph.compiled.error
    if graph.without and ours is not None and theirs is not None and ours > max(MOST_ERROR * theirs, NEGLIGIBLE):
        op = min(graph.without, key=lambda op: graph.without[op].error or 0)
        yield op, f"with it the error against float32 is {ours:.3g}, and torch.compile's is {theirs:.3g}"
        return
    gains = {op: each.speedup for op, each in graph.without.items() if each.speedup}
    slower = graph.compiled.speedup and graph.compiled.speedup.high < 1
    useless = [op for op, gain in gains.items() if gain.ratio < 1]
    for op in useless or ([min(gains, key=lambda op: gains[op].ratio)] if slower else []):
        yield op, f"with it the step has {gains[op]} the speed"


def try_steps(workspace: Workspace, script: Script, order: TrialOrder, say: Callable[[str], None]) -> StepRecord:
    """Runs the script until every op that is left helps. Another op may take the place of one that goes."""
    left_out: list[LeftOut] = []
    while True:
        say("timing the whole step, with and without each op")
        trial = script.run("evaluator.models.trial", order, Trial)
        found = [
            LeftOut(graph=graph.key, op=op, seal=graph.seals[op], reason=why)
            for graph in trial.graphs
            for op, why in unhelpful(graph)
        ]
        if not found:
            break
        left_out += found
        for each in found:
            say(f"leaving out {each.op}: {each.reason}")
            order.left_out.setdefault(each.graph, []).append(each.op)
    left_out += [
        LeftOut(graph=graph.key, op=op, seal=seal, reason="you dropped it")
        for graph in trial.graphs
        for op, seal in trial.dropped.items()
    ]
    record = StepRecord(script=script.path.name, left_out=left_out, **trial.model_dump(exclude={"dropped"}))
    if record.graphs:
        commit(workspace, record)
    return record


def commit(workspace: Workspace, record: StepRecord) -> None:
    """A library's note on a graph has a name of its own, so that two people's never conflict. The latest holds.

    One on a training step, even if empty, tells the backend from what size it need not estimate the host's time.
    """
    files = {f"{FOLDER}/step-{record.name}.json": record.model_dump_json(indent=1) + "\n"}
    for key in dict.fromkeys(graph.key for graph in record.graphs):
        stem = f"{LIBRARY_FOLDER}/{key}-{record.machine.arch}"
        seals = {each.op: each.seal for each in record.left_out if each.graph == key}
        timed = [graph.operations for graph in record.graphs if graph.key == key and graph.operations is not None]
        if seals or timed or any(workspace.root.glob(f"{stem}-*.json")):
            note = {"left_out": seals} | ({"operations": min(timed)} if timed else {})
            files[f"{stem}-{record.name}.json"] = json.dumps(note, indent=1) + "\n"
    committer = Committer(workspace.root)
    with committer.locked():
        committer.commit(files, f"{record.script}: {record.compiled / record.optimized:.2f}x torch.compile")
