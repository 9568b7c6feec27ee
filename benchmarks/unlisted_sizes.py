"""Promoted ops against PyTorch at sizes that are far from any workload. Run it from the repository's root."""

import functools
import importlib
from pathlib import Path

import torch
from triton.testing import do_bench

from agent.report.tables import table
from evaluator import read_op
from evaluator.shared.inputs import arguments
from evaluator.shared.reference import Reference
from evaluator.spec.cases import Case

SIZES = [
    ("softmax", {"rows": 1_000_000, "columns": 8}),
    ("softmax", {"rows": 65_536, "columns": 197}),
    ("softmax", {"rows": 4096, "columns": 50_257}),
    ("cross_entropy", {"rows": 1_000_000, "classes": 10}),
    ("rope", {"S": 100_000, "N": 2, "D": 6, "seq_len": 100_000}),
    ("renorm", {"sizes": (4097, 4097), "dim": 1}),
]


def main() -> None:
    torch.cuda.init()
    rows = []
    for name, sizes in SIZES:
        op, module = read_op(Path("ops", name)), importlib.import_module(f"kernelyard.{name}")
        case = Case(op.spec.completed(op.spec.points[0] | sizes))
        args = arguments(op.spec, case, Reference(op, torch.device("cuda", 0)).inputs(case, seed=0))
        functions = getattr(module, name), getattr(module.reference, op.spec.baseline)
        ours, theirs = (1000 * do_bench(functools.partial(each, *args), return_mode="median") for each in functions)
        rows.append([name, op.spec.label(case.point), f"{ours:.1f}", f"{theirs:.1f}", f"{theirs / ours:.2f}x"])
    print(table(["op", "size", "promoted us", "PyTorch us", "speed over PyTorch"], rows, left=2))


if __name__ == "__main__":
    main()
