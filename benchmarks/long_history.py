"""What a long history costs: the log, the report and a new iteration, at 100 and at 10,000 iterations.

Each history is made of copies of rope's real records, in a scratch workspace. Nothing is evaluated: a new iteration
here is the driver's own work, which is its prompt, its record, its log and its commit.
"""

import itertools
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from agent.authoring.scaffold import init
from agent.history.pages import log_pages
from agent.history.store import History
from agent.loop.campaign import Campaign
from agent.prompt.rendering import render, template_folders
from agent.proposers.base import Proposal
from agent.workspace import Workspace, find_workspace
from evaluator import Evaluation, Job, Machine, Race, RaceTimes, candidate_from


class Replaying:
    """An executor that answers at once, with a real evaluation that did not win."""

    def __init__(self, evaluation: Evaluation, race_times: RaceTimes) -> None:
        self.evaluation, self.race_times = evaluation, race_times

    def machine(self) -> Machine:
        return self.evaluation.machine

    def prepare(self, job: Job) -> None:
        pass

    def evaluate(self, job: Job) -> Evaluation:
        return self.evaluation

    def race(self, race: Race) -> RaceTimes:
        return self.race_times


def fill(workspace: Workspace, real: History, count: int) -> Replaying:
    root, records = workspace.root, real.all()
    for folder in ("history", "candidates", "kernels"):
        shutil.copytree(real.root / folder / "rope", root / folder / "rope", ignore=shutil.ignore_patterns("__py*"))
    without_win = [each for each in records if each.verdict in ("FLAT", "LOST")]
    for number, each in zip(range(len(records) + 1, count + 1), itertools.cycle(without_win)):
        copy = each.model_copy(update={"iter": number, "idea": f"Attempt {number}. {each.idea}"})
        (root / "history/rope" / copy.file).write_text(copy.model_dump_json(indent=1))
        shutil.copytree(root / "candidates/rope" / each.folder, root / "candidates/rope" / copy.folder)
    for name, text in log_pages("rope", [each.listed for each in History(workspace, "rope").all()], True).items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text(text)
    git = ["git", "-c", "user.name=Benchmark", "-c", "user.email=none@example.invalid", "-c", "gc.autoDetach=false"]
    for command in (["add", "--all"], ["commit", "--quiet", "--message", "Fill"], ["gc", "--quiet"]):
        subprocess.run([*git, *command], cwd=root, check=True)
    lost = next(each for each in records if each.verdict == "FLAT" and not each.confirmation)
    assert lost.evaluation
    machine = lost.evaluation.machine
    race_times = RaceTimes(machine=machine, timer="cupti", times=lost.baselines, moved_bytes={}, copied_bytes={})
    return Replaying(lost.evaluation, race_times)


def seconds(work: Callable[[], object], times: int) -> float:
    taken = []
    for _ in range(times):
        start = time.perf_counter()
        work()
        taken.append(time.perf_counter() - start)
    return statistics.median(taken)


def measure(folder: Path, real: History, count: int) -> dict[str, float]:
    init(folder)
    workspace = find_workspace(folder)
    campaign = Campaign(workspace, workspace.op("rope"), fill(workspace, real, count), say=lambda text: None)

    def command(*args: str) -> Callable[[], object]:
        return lambda: subprocess.run(
            [sys.executable, "-m", "agent", *args], cwd=folder, check=True, capture_output=True
        )

    def iteration() -> None:
        prompt = render(campaign.context(), template_folders(workspace))
        campaign.run(Proposal(author="none", prompt=prompt, candidate=candidate_from({"k.py": f"run = {time.time()}"})))

    return {
        "first log": seconds(command("log"), 1),
        "log": seconds(command("log"), 5),
        "log --json": seconds(command("log", "--json"), 5),
        "report": seconds(command("report", "--out", str(folder.parent / "report.html")), 3),
        "new iteration": seconds(iteration, 21),
    }


def main() -> None:
    real = History(find_workspace(Path(__file__).parent), "rope")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = scratch
        for count in (100, 10_000):
            found = measure(Path(scratch, f"of_{count}"), real, count)
            print(f"{count} iterations:", ", ".join(f"{name} {taken:.2f} s" for name, taken in found.items()))


if __name__ == "__main__":
    main()
