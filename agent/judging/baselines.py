"""The rivals that every op has, and their times, which are measured once for each spec and machine."""

import contextlib
import hashlib
import os
import re
import statistics

from pydantic import ValidationError

from agent.judging.jobs import fresh_seed
from evaluator import (
    BASELINE,
    Candidate,
    Executor,
    Machine,
    Op,
    Race,
    RaceTimes,
    Times,
    Timing,
    cache_folder,
)
from evaluator import COPY as COPY

COMPILE = "torch.compile"

COMPILED = """import torch
import reference
from torch._inductor.graph import GraphLowering

torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 10_000
run = torch.compile(reference.run, dynamic=False)
run.generated = []
GraphLowering.save_output_code = run.generated.append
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


def cached(op: Op, machine: Machine, timer: str | None = None) -> RaceTimes | None:
    """A machine that is known only by its card's name matches whatever releases it had."""
    for path in sorted(cache_folder().glob(f"standings-{op.hash}-*.json"), key=os.path.getmtime, reverse=True):
        with contextlib.suppress(OSError, ValidationError):
            found = RaceTimes.model_validate_json(path.read_bytes())
            same = found.machine == machine if machine.versions else found.machine.gpu == machine.gpu
            if same and timer in (None, found.timer):
                return found
    return None


def measured(op: Op, executor: Executor, machine: Machine, timer: str | None = None) -> RaceTimes:
    if found := cached(op, machine, timer):
        return found
    found = executor.race(Race(op=op, entrants=baselines(op), seed=fresh_seed(), calls=30))
    found.generated = triton_in(found.generated)
    key = hashlib.sha256(f"{found.machine.model_dump_json()} {found.timer}".encode()).hexdigest()[:12]
    with contextlib.suppress(OSError):
        (cache_folder() / f"standings-{op.hash}-{key}.json").write_text(found.model_dump_json(), "utf-8")
    return found


def triton_in(module: str) -> str:
    """The kernels of a module that Inductor wrote, and the lines that launch them or a library."""
    kernels = re.findall(r"(?s)@triton\.jit\ndef triton_.*?(?=\n''')", module)
    calls = re.findall(r"(?m)^ +(?:\w+ = )?(triton_\w+\.run|extern_kernels\.\w+|torch\.ops\.[\w.]+)\(", module)
    return "\n\n".join([*kernels, f"# It calls: {', '.join(calls)}"]) if calls else ""


def over_best(timings: list[Timing], times: dict[str, dict[str, Times]]) -> tuple[str, float] | None:
    """The speed-up over whichever baseline is fastest at each workload."""
    known = [timing for timing in timings if timing.workload in times]
    best = [min(times[timing.workload].items(), key=lambda item: item[1].mean) for timing in known]
    if not best:
        return None
    names = {name for name, _ in best}
    ratios = [theirs.mean / timing.candidate_times.mean for timing, (_, theirs) in zip(known, best, strict=True)]
    return names.pop() if len(names) == 1 else "the best baseline", round(statistics.geometric_mean(ratios), 4)
