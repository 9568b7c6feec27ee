"""The promoted kernels beside every rival, timed side by side through their public entry points."""

import ast
import statistics
from pathlib import Path

from pydantic import BaseModel

from agent.judging.baselines import COPY, baselines, copy
from agent.judging.jobs import fresh_seed
from agent.library.routes import current_routes
from agent.library.vendor import self_contained
from agent.workspace import Workspace, find_workspace
from evaluator import Candidate, Executor, InputError, Machine, MachineError, Op, Race, Times, read_text

OURS = "promoted"
RIVAL = """import rivals

found = rivals.{}()
prepare, run = found if isinstance(found, tuple) else (None, found)
"""


class Row(BaseModel):
    """One workload's times: the promoted kernel's and each rival's."""

    workload: str
    route: str
    times: dict[str, Times]
    best_rival: str
    speedup: float  # over the best rival
    copy_share: float  # of the bytes a second that a copy of the main input reaches


class Bench(BaseModel):
    """The result of `agent bench` for one op."""

    op: str
    machine: Machine
    timer: str
    rows: list[Row]
    speedups: dict[str, float]  # geometric means, by rival
    over_best: float
    worst: float
    weighted: float | None = None  # over the best rival, on the sum of all calls; where the spec counts them
    absent: dict[str, str]


def library_rivals(workspace: Workspace, op: Op) -> dict[str, Candidate]:
    """Each function of ops/<op>/rivals.py imports a library and returns its kernel, or `prepare` and its kernel."""
    path = workspace.root / "ops" / op.folder / "rivals.py"
    text = read_text(path, 10**6, "a file of rivals") if path.exists() else ""
    try:
        names = [
            node.name for node in ast.parse(text).body if isinstance(node, ast.FunctionDef) and node.name[0] != "_"
        ]
    except SyntaxError as error:
        raise InputError(f"{path}:{error.lineno}: {error.msg}. Correct it") from None
    return {
        name: Candidate(files={"rivals.py": text, "it.py": RIVAL.format(name)}, entry="it.py:run") for name in names
    }


def entry_point(folder: Path) -> Candidate:
    """The promoted op in kernels/<op>/, called as its users call it."""
    return Candidate(files=self_contained(find_workspace(folder), folder.name), entry=f"__init__.py:{folder.name}")


def bench(workspace: Workspace, op: Op, against: dict[str, Candidate], executor: Executor) -> Bench:
    entrants = {OURS: entry_point(workspace.kernels(op.name)), **baselines(op), **library_rivals(workspace, op)}
    entrants |= {name if name not in (*entrants, COPY) else f"{name} (given)": rival for name, rival in against.items()}
    race_times = executor.race(Race(op=op, entrants=entrants | {COPY: copy()}, seed=fresh_seed(), calls=100))
    if OURS in race_times.absent:
        raise MachineError(f"the promoted {op.name} does not run: {race_times.absent[OURS]}\nSee `agent verify`.")
    routes = current_routes(workspace, op, race_times.machine.arch)
    rivals = [name for name in entrants if name != OURS and name not in race_times.absent]
    rows = []
    for point in op.spec.points:
        if (label := op.spec.label(point)) not in race_times.times:
            race_times.absent[label] = "it is too large for this card"
            continue
        times = race_times.times[label]
        best = min(rivals, key=lambda name: times[name].mean)
        rates = race_times.moved_bytes[label] / times[OURS].mean, race_times.copied_bytes[label] / times[COPY].mean
        row = Row(
            workload=label,
            route=routes.champion(op.spec, point),
            times=times,
            best_rival=best,
            speedup=times[best].mean / times[OURS].mean,
            copy_share=rates[0] / rates[1],
        )
        rows.append(row)
    if not rows:
        raise MachineError(f"no workload of {op.name} fits this card")
    mean, calls = statistics.geometric_mean, op.spec.calls
    ours = [calls[row.workload] * row.times[OURS].mean for row in rows]
    return Bench(
        op=op.name,
        machine=race_times.machine,
        timer=race_times.timer,
        rows=rows,
        speedups={name: mean(row.times[name].mean / row.times[OURS].mean for row in rows) for name in rivals},
        over_best=mean(row.speedup for row in rows),
        worst=min(row.speedup for row in rows),
        weighted=statistics.fmean([row.speedup for row in rows], ours) if set(calls.values()) != {1} else None,
        absent=race_times.absent,
    )
