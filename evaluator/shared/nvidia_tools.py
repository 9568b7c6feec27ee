"""Finds compute-sanitizer and Nsight Compute, and says what to run under them."""

import os
import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

from evaluator.spec.cases import Case
from evaluator.spec.op import Op

TOOLS = ("memcheck", "racecheck")


def find(tool: str = "compute-sanitizer") -> str | None:
    homes = [os.environ.get("CUDA_HOME"), "/usr/local/cuda"]
    return shutil.which(tool) or shutil.which(tool, path=os.pathsep.join(f"{home}/bin" for home in homes if home))


def order(op: Op, cases: list[Case], seed: int, folder: Path, entry: str, out: Path) -> dict[str, Any]:
    places = {"folder": str(folder), "entry": entry, "out": str(out), "layers": [str(folder.parent.parent / "common")]}
    return {"op": op.model_dump(), "cases": [asdict(case) for case in cases], "seed": seed, **places}
