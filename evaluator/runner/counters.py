"""Reads Nsight Compute's main counters for one call of a candidate."""

import csv
import json
import os
import subprocess
from pathlib import Path
from typing import Any

import torch

from evaluator.runtime.load import load
from evaluator.shared import build_cache
from evaluator.shared.inputs import arguments
from evaluator.shared.nvidia_tools import find
from evaluator.shared.reference import Reference
from evaluator.shared.subprocesses import python_calling
from evaluator.shared.training import as_judged
from evaluator.spec.cases import Case
from evaluator.spec.op import Op

STALLS = {
    "long_scoreboard": "global memory",
    "short_scoreboard": "shared memory and special functions",
    "barrier": "barriers",
    "math_pipe_throttle": "arithmetic",
    "lg_throttle": "the load queue",
}
METRICS = {
    "dram__throughput.avg.pct_of_peak_sustained_elapsed": "memory's throughput",
    "sm__throughput.avg.pct_of_peak_sustained_elapsed": "SMs' throughput",
    "lts__throughput.avg.pct_of_peak_sustained_elapsed": "L2's throughput",
    "sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_elapsed": "tensor cores busy",
    "sm__issue_active.avg.pct_of_peak_sustained_elapsed": "issue slots used",
    "sm__warps_active.avg.pct_of_peak_sustained_active": "achieved occupancy",
    "lts__t_sector_hit_rate.pct": "L2 hits",
    "smsp__sass_average_data_bytes_per_sector_mem_global_op_ld.pct": "bytes used of those loaded",
    **{f"smsp__warp_issue_stalled_{name}_per_warp_active.pct": f"waiting for {on}" for name, on in STALLS.items()},
}


class Profiler:
    """The process that drives Nsight Compute."""

    def read(self, order: dict[str, Any]) -> dict[str, Any]:
        Path("order.json").write_text(json.dumps(order))
        options = ["--csv", "--log-file", "counters.csv", "--metrics", ",".join(METRICS), "--launch-count", "4"]
        options += ["--profile-from-start", "off", "--clock-control", "none"]
        command = [str(find("ncu")), *options, *python_calling("evaluator.runner.counters", "profiled")]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        log = Path("counters.csv").read_text(errors="replace") if Path("counters.csv").exists() else ""
        return parsed(log + done.stdout + done.stderr)


def parsed(log: str) -> dict[str, Any]:
    """Percentages by kernel, or why there are none."""
    kernels: dict[str, dict[str, float]] = {}
    for row in csv.DictReader(line for line in log.splitlines() if line.startswith('"')):
        figure = (row.get("Metric Value") or "").replace(",", "")
        if row.get("Metric Name") in METRICS and figure.replace(".", "", 1).isdecimal():
            kernels.setdefault(row["Kernel Name"][:60], {})[METRICS[row["Metric Name"]]] = float(figure)
    errors = [line.removeprefix("==ERROR== ") for line in log.splitlines() if "ERROR" in line or "Error" in line]
    return {"kernels": kernels, "problem": None if kernels else [*errors, "it profiled no kernel"][0][:200]}


def profiled() -> None:
    """What runs under Nsight Compute."""
    order = json.loads(Path("order.json").read_text())
    op, case = as_judged(Op.model_validate(order["op"]), torch.device("cuda", 0)), Case(**order["cases"][0])
    build_cache.use(Path.cwd() / "triton", [Path(path) for path in [order["out"], *order["layers"]]])
    args = arguments(op.spec, case, Reference(op, torch.device("cuda", 0)).inputs(case, order["seed"]))
    run = load(Path(order["folder"]), order["entry"], Path(order["out"]), [*op.spec.constants.values()])
    run(*args)
    torch.cuda.synchronize()
    with torch.cuda.profiler.profile():
        run(*args)
        torch.cuda.synchronize()
    os._exit(0)
