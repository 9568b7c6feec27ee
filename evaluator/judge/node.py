"""The machine as the judge holds it: the GPU and its lock, the roofline, the mailbox and the builds."""

import contextlib
import fcntl
import os
import platform
import re
import socket
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import triton

from evaluator.judge.builds import Builds
from evaluator.judge.child import Forks
from evaluator.judge.gradients import TrainingOracle
from evaluator.judge.oracle import Oracle
from evaluator.judge.roofline import Roofline
from evaluator.shared.mailbox import Owned
from evaluator.shared.training import TrainingOp, as_judged
from evaluator.spec.op import Op
from evaluator.spec.records import Machine
from evaluator.spec.targets import usual_machine


def describe(target: str) -> Machine:
    versions = {"python": platform.python_version(), "torch": str(torch.__version__), "triton": triton.__version__}
    if not torch.cuda.is_available() or torch.version.hip:
        return usual_machine(target).model_copy(update={"versions": versions})
    card, driver = torch.cuda.get_device_properties(0), None
    with contextlib.suppress(OSError):
        driver = re.search(r"\d+\.\d+(\.\d+)?", Path("/proc/driver/nvidia/version").read_text())
    return Machine(
        gpu=card.name,
        arch=f"sm_{card.major}{card.minor}",
        multiprocessors=card.multi_processor_count,
        memory_bytes=card.total_memory,
        l2_bytes=card.L2_cache_size,
        shared_bytes=card.shared_memory_per_block_optin,  # type: ignore[attr-defined]
        driver=driver[0] if driver else None,
        versions=versions | {"cuda": str(torch.version.cuda)},
    )


@contextlib.contextmanager
def card_locked(say: Callable[[str], None]) -> Iterator[None]:
    """One job uses a card at a time, whoever runs it. The system frees the lock when its holder dies."""
    folder = "/tmp" if os.access("/tmp", os.W_OK) else tempfile.gettempdir()
    path = Path(folder, f"kernelyard-{torch.cuda.get_device_properties(0).uuid}.lock")
    descriptor = os.open(path, os.O_RDONLY | (0 if path.exists() else os.O_CREAT), 0o644)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say("waiting for another command to finish with the GPU")
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


class Node:
    """The machine that a judge runs on, and all that it keeps between jobs."""

    def __init__(
        self, control: socket.socket, root: Path, settings: dict[str, Any], say: Callable[[str], None]
    ) -> None:
        self.say = say
        self.machine = describe(settings["target"])
        self.gpu = self.machine.gpu is not None
        self.device = torch.device("cuda", 0) if self.gpu else torch.device("cpu")
        self.cache = Path(settings["cache"])
        self.forks = Forks(control, root, settings["hidden"])
        self.builds = Builds(self.forks, self.machine)
        self.mailbox = Owned(self.gpu)
        self.proven = False  # whether a runner has started under the protections that are wanted
        self.oracles: dict[str, Oracle] = {}
        self.facts: dict[tuple[str, str], Any] = {}  # by op and workload
        self.roofline = Roofline(self.machine)
        if self.gpu:
            with self.locked():
                _ = self.roofline.copy_rate

    def oracle(self, op: Op) -> Oracle:
        if (key := op.hash) not in self.oracles:
            op = as_judged(op, self.device)
            self.oracles[key] = (TrainingOracle if isinstance(op, TrainingOp) else Oracle)(op, self.device)  # type: ignore[arg-type]
        return self.oracles[key]

    def judged(self, op: Op) -> Op:
        return self.oracle(op).op if op.training else op

    def compile_cache(self) -> Path:
        """Rivals keep their builds between runs. No candidate can write here."""
        (self.cache / "rivals").mkdir(exist_ok=True)
        return self.cache / "rivals"

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        if not self.gpu:
            yield
            return
        with card_locked(self.say):
            try:
                yield
            finally:
                self.free_memory()

    def free_memory(self) -> None:
        """What large cases have left in this process, once their runner has ended."""
        if torch.cuda.memory_reserved() > self.machine.memory_bytes / 10:
            torch.cuda.empty_cache()
        if len(self.mailbox.memory) > self.machine.memory_bytes / 40:
            self.mailbox.trim(everything=True)
