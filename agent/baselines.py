"""The rivals that every op has, and their times, which are measured once for each spec and machine."""

import contextlib
import hashlib
import statistics

from pydantic import ValidationError

from agent.jobs import fresh_seed
from evaluator import BASELINE, Candidate, Evaluation, Executor, Op, Race, Standings, Times, Timing, cache_folder

COMPILE, COPY = "torch.compile", "copy"

COMPILED = """import torch
import reference

torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 10_000
run = torch.compile(reference.run, dynamic=False)
"""
COPIED = """import torch

def run(*args):
    main = next(arg for arg in args if isinstance(arg, torch.Tensor))
    return torch.empty_like(main).copy_(main)
"""


def baselines(op: Op) -> dict[str, Candidate]:
    compiled = Candidate(files={"reference.py": op.reference, "compiled.py": COMPILED}, entry="compiled.py:run")
    return {BASELINE: op.baseline, COMPILE: compiled}


def copy() -> Candidate:
    return Candidate(files={"copied.py": COPIED}, entry="copied.py:run")


def baseline_times(op: Op, executor: Executor, evaluation: Evaluation) -> dict[str, dict[str, Times]]:
    key = hashlib.sha256(f"{evaluation.machine.model_dump_json()} {evaluation.timer}".encode()).hexdigest()[:12]
    path = cache_folder() / f"baselines-{op.hash}-{key}.json"
    with contextlib.suppress(OSError, ValidationError):
        return Standings.model_validate_json(path.read_text()).times
    standings = executor.race(Race(op=op, entrants=baselines(op), seed=fresh_seed(), calls=30))
    with contextlib.suppress(OSError):
        path.write_text(standings.model_dump_json())
    return standings.times


def over_best(timings: list[Timing], times: dict[str, dict[str, Times]]) -> tuple[str, float] | None:
    """The speed-up over whichever baseline is fastest at each workload."""
    known = [timing for timing in timings if timing.workload in times]
    best = [min(times[timing.workload].items(), key=lambda item: item[1].mean) for timing in known]
    if not best:
        return None
    names = {name for name, _ in best}
    ratios = [theirs.mean / timing.candidate_times.mean for timing, (_, theirs) in zip(known, best, strict=True)]
    return names.pop() if len(names) == 1 else "the best baseline", round(statistics.geometric_mean(ratios), 4)
