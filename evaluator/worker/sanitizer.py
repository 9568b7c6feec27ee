"""Runs a candidate under compute-sanitizer's memcheck and racecheck, which need a Python of their own."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from evaluator.cases import Case
from evaluator.executor import python_calling
from evaluator.op import Op
from evaluator.runtime.load import load
from evaluator.worker import build_cache
from evaluator.worker.faults import Rejected
from evaluator.worker.inputs import arguments
from evaluator.worker.oracle import Oracle

TOOLS = ("memcheck", "racecheck")
SMALL, SECONDS_FOR_LARGE = 2**20, 2  # racecheck can be 100,000 times slower than the kernel
FINDING = re.compile(
    r"^=+ ((?:Invalid|Error:|Misaligned|Out-of-range).*(?:\n=+ +(?:at|and|Address|Access) .*){0,3})", re.M
)
READY, FINISHED = "ready", "passed"


def find(tool: str = "compute-sanitizer") -> str | None:
    homes = [os.environ.get("CUDA_HOME"), "/usr/local/cuda"]
    return shutil.which(tool) or shutil.which(tool, path=os.pathsep.join(f"{home}/bin" for home in homes if home))


def order(op: Op, cases: list[Case], seed: int, folder: Path, entry: str, out: Path) -> dict[str, Any]:
    places = {"folder": str(folder), "entry": entry, "out": str(out), "layers": [str(folder.parent.parent / "common")]}
    return {"op": op.model_dump(), "cases": [asdict(case) for case in cases], "seed": seed, **places}


class Sanitizer:
    """Both tools start early, since importing torch takes seconds; they touch the GPU only when told to."""

    def start(self, order: dict[str, Any]) -> None:
        Path("order.json").write_text(json.dumps(order))
        self.processes = {}
        for tool in TOOLS:
            options = ["--tool", tool, "--print-limit", "3", "--show-backtrace", "device", "--launch-timeout", "0"]
            options += ["--kernel-name-exclude", "kns=_ZN2at", "--log-file", f"{tool}.log"]
            options += ["--report-api-errors", "no"] if tool == "memcheck" else []
            self.processes[tool] = subprocess.Popen(
                [str(find()), *options, *python_calling("evaluator.worker.sanitizer", "sanitized"), tool],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
                env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},  # so that each tensor's bounds are known
            )
        for process in self.processes.values():
            assert process.stdout
            any(line.strip() == READY for line in process.stdout)

    def run(self) -> dict[str, str]:
        """By tool: "passed", or why it did not run. Raises for a finding."""
        for process in self.processes.values():
            assert process.stdin
            process.stdin.close()
        results = {}
        for tool, process in self.processes.items():
            assert process.stdout
            lines = [line.strip() for line in process.stdout if line.startswith(FINISHED) or "Error" in line]
            process.wait()
            log = Path(f"{tool}.log").read_text(errors="replace") if Path(f"{tool}.log").exists() else ""
            finding = next(
                (found for found in FINDING.findall(log) if re.match(r"Error: (Race|Pot)|Inv|Mis|Out", found)), None
            )
            if finding:
                text = re.sub(r"\s*\n=+ +", "; ", finding)
                raise Rejected("rule_broken", f"compute-sanitizer's {tool}: {text}")
            cause = [line.strip("= ") for line in log.splitlines()[1:2]] + lines[-1:]
            results[tool] = (
                lines[-1] if lines and lines[-1].startswith(FINISHED) else f"did not finish: {'; '.join(cause)[:200]}"
            )
        return results


def sanitized() -> None:
    """What runs under the sanitizer."""
    order = json.loads(Path("order.json").read_text())
    op = Op.model_validate(order["op"])
    build_cache.use(Path.cwd() / sys.argv[1], [Path(path) for path in [order["out"], *order["layers"]]])
    build_cache.cache.triton_key()
    print(READY, flush=True)
    sys.stdin.read()
    oracle = Oracle(op, torch.device("cuda", 0))
    torch.cuda.init()
    run = load(Path(order["folder"]), order["entry"], Path(order["out"]))
    cases = sorted((Case(**each) for each in order["cases"]), key=lambda case: op.spec.elements(case.point))
    spent, done = 0.0, 0
    while done < len(cases) and spent < SECONDS_FOR_LARGE:
        case, start = cases[done], time.monotonic()
        run(*arguments(op.spec, case, oracle.inputs(case, order["seed"])))
        torch.cuda.synchronize()
        spent += time.monotonic() - start if op.spec.elements(case.point) > SMALL else 0
        done += 1
    print(FINISHED + ("" if done == len(cases) else f" the smallest {done} of {len(cases)} cases"), flush=True)
    os._exit(0)
