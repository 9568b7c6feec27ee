"""Runs a candidate under compute-sanitizer's memcheck and racecheck, which need a Python of their own."""

import contextlib
import itertools
import json
import os
import re
import subprocess
import sys
import threading
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import torch

from evaluator.runner import races
from evaluator.runner.without_products import WithoutProducts
from evaluator.runtime.load import load
from evaluator.shared import build_cache
from evaluator.shared.faults import Rejected
from evaluator.shared.inputs import arguments
from evaluator.shared.nvidia_tools import TOOLS, find
from evaluator.shared.reference import Reference
from evaluator.shared.subprocesses import python_calling
from evaluator.shared.training import as_judged
from evaluator.spec.cases import Case
from evaluator.spec.op import Op

SMALL, SECONDS_FOR_LARGE = 2**20, 2  # racecheck can be 100,000 times slower than the kernel
MOST_SECONDS, MOST_SECONDS_AGAIN = 20, 60  # for all cases, and for a second look; the GPU is held meanwhile
FINDING = re.compile(r"^=+ ((?:Invalid|Misaligned|Out-of-range).*(?:\n=+ +(?:at|and|Address|Access) .*){0,3})", re.M)
READY, FINISHED, CASE = "ready", "passed", "starting case "
MOST_RERUNS = 4
UNSETTLED = (
    "a second look could not tell whether it is real. "
    "If one lane arrives at an mbarrier for its warp, have every lane arrive, which racecheck can follow"
)
OPTIONS = {
    "memcheck": ("--print-limit", "3", "--show-backtrace", "device", "--report-api-errors", "no"),
    "racecheck": ("--print-limit", "0", "--show-backtrace", "no"),
}


def started(tool: str, *options: str, cases: Iterable[int] = ()) -> subprocess.Popen[str]:
    """It waits, with torch imported, until its input is closed. The sanitizer's log and our lines share one stream."""
    options += ("--tool", tool, "--launch-timeout", "0", "--kernel-name-exclude", "kns=_ZN2at")
    command = [*python_calling("evaluator.runner.sanitizer", "sanitized"), tool, *map(str, cases)]
    return subprocess.Popen(
        [str(find()), *options, *command],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},  # so that each tensor's bounds are known
    )


class Sanitizer:
    """The process that drives memcheck and racecheck.

    Both start early, since importing torch takes seconds; they touch the GPU only when told to.
    """

    def start(self, order: dict[str, Any]) -> None:
        Path("order.json").write_text(json.dumps(order))
        self.folder = Path(order["folder"])
        self.processes = {tool: started(tool, *OPTIONS[tool]) for tool in TOOLS}
        self.logs = {}
        for tool, process in self.processes.items():
            assert process.stdout
            self.logs[tool] = "".join(itertools.takewhile(lambda line: line.strip() != READY, process.stdout))

    def run(self) -> dict[str, str]:
        """By tool: "passed", or why it did not run. Raises for a finding."""
        for process in self.processes.values():
            assert process.stdin
            process.stdin.close()
        with ThreadPoolExecutor() as threads:
            logs = dict(zip(TOOLS, threads.map(self.log, TOOLS), strict=True))
        if finding := FINDING.search(logs["memcheck"]):
            raise Rejected("rule_broken", "compute-sanitizer's memcheck: " + re.sub(r"\s*\n=+ +", "; ", finding[1]))
        results = {tool: outcome(log) for tool, log in logs.items()}
        if count := self.unbacked_races(logs["racecheck"]):
            results["racecheck"] += f"; {count} of its reports set aside, where one lane arrives for its warp"
        return results

    def log(self, tool: str) -> str:
        process = self.processes[tool]
        assert process.stdout
        text = self.logs[tool] + process.stdout.read()
        process.wait()
        return text

    def unbacked_races(self, log: str) -> int:
        """Raises for a race that is real. Each is looked at again, hazard by hazard, where it first showed."""
        reports: dict[races.Pair, tuple[int, str]] = {}
        for number, part in enumerate(log.split(CASE)[1:]):
            reports = {pair: (number, text) for pair, text in races.reported(part).items()} | reports
        real: dict[races.Pair, bool] = {}
        if doubtful := reports and races.uses_mbarriers(self.folder):
            cases = sorted({number for number, _ in reports.values()})[:MOST_RERUNS]
            with ThreadPoolExecutor() as threads:
                for found in threads.map(hazards, cases):
                    real |= {pair: is_real or real.get(pair, False) for pair, is_real in found.items()}
        for pair, (_, text) in reports.items():
            if real.get(pair, True):
                why = UNSETTLED if doubtful and pair not in real else "a barrier is missing there"
                raise Rejected("rule_broken", f"compute-sanitizer's racecheck: {text}; {why}")
        return len(reports)


def hazards(case: int) -> dict[races.Pair, bool]:
    """From that case backwards: another process prints the reports, and nothing keeps it in step with our lines."""
    process = started("racecheck", *OPTIONS["racecheck"], "--racecheck-report", "hazard", cases=range(case, -1, -1))
    assert process.stdin and process.stdout
    process.stdin.close()
    try:
        return races.backed(process.stdout)
    finally:
        with contextlib.suppress(psutil.Error):
            for each in [*psutil.Process(process.pid).children(recursive=True), psutil.Process(process.pid)]:
                each.kill()
        process.wait()


def outcome(log: str) -> str:
    lines = [line.strip("= ") for line in log.splitlines()]
    errors = [line for line in lines if "Error" in line and "Race reported" not in line]
    finished = (line for line in lines if line.startswith(FINISHED))
    return next(finished, f"did not finish: {'; '.join(dict.fromkeys(errors[:1] + errors[-1:]))[:200]}")


def sanitized() -> None:
    """What runs under the sanitizer."""
    order = json.loads(Path("order.json").read_text())
    op = as_judged(Op.model_validate(order["op"]), torch.device("cuda", 0))
    build_cache.use(Path.cwd() / sys.argv[1], [Path(path) for path in [order["out"], *order["layers"]]])
    build_cache.cache.triton_key()
    print(READY, flush=True)
    sys.stdin.read()
    reference = Reference(op, torch.device("cuda", 0))
    run = load(Path(order["folder"]), order["entry"], Path(order["out"]), [*op.spec.constants.values()])
    cases = sorted((Case(**each) for each in order["cases"]), key=lambda case: op.spec.elements(case.point))
    chosen = [cases[int(number)] for number in sys.argv[2:]]
    cases = chosen or cases
    spent, done = 0.0, 0

    def finish(more: str = "") -> None:
        part = "" if done == len(cases) else f" the smallest {done} of {len(cases)} cases"
        print(FINISHED + part + more if done else "Error: its smallest case ran out of time", flush=True)
        os._exit(0)

    limit = threading.Timer(MOST_SECONDS_AGAIN if chosen else MOST_SECONDS, finish, ["; the next did not end"])
    limit.daemon = True  # an error must end the process at once
    limit.start()
    while done < len(cases) and (chosen or spent < SECONDS_FOR_LARGE):
        case, start = cases[done], time.monotonic()
        print(f"{CASE}{done}", flush=True)
        args = arguments(op.spec, case, reference.inputs(case, order["seed"]))
        with WithoutProducts() if op.spec.allow and sys.argv[1] == "racecheck" else contextlib.nullcontext():
            run(*args)
        torch.cuda.synchronize()
        spent += time.monotonic() - start if op.spec.elements(case.point) > SMALL else 0
        done += 1
    finish()
