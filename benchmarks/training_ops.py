"""`agent bench` for the ops for training, with one more rival: torch.compile with coordinate descent."""

import argparse
from pathlib import Path

from agent.library.bench import bench
from agent.report.tables import bench_page
from agent.workspace import find_workspace
from evaluator import Candidate, LocalExecutor, read_candidate

DESCENT = """import torch
import reference

run = torch.compile(reference.run, dynamic=False, options={"coordinate_descent_tuning": True})
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", help="default: every promoted op for training")
    parser.add_argument("--against", type=Path, help="a candidate, as one more rival")
    given, workspace = parser.parse_args(), find_workspace()
    ops = map(workspace.op, given.ops or workspace.op_names())
    with LocalExecutor(workspace.settings.target) as executor:
        for op in (each for each in ops if each.training and workspace.is_promoted(each.name)):
            files = {"reference.py": op.reference, "descent.py": DESCENT}
            rivals = {"descent": Candidate(files=files, entry="descent.py:run")}
            rivals |= {given.against.name: read_candidate(given.against)} if given.against else {}
            print(bench_page(bench(workspace, op, rivals, executor)), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
