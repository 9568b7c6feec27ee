"""The seam between the loop and whatever runs its jobs, and the executor for this machine."""

import abc
import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol, Self

from pydantic import BaseModel

from evaluator.channel import Channel
from evaluator.errors import InputError, Lost, MachineError
from evaluator.op import Op
from evaluator.records import (
    Evaluation,
    Examples,
    Job,
    Machine,
    Observation,
    Problem,
    Race,
    Sample,
    Samples,
    Sampling,
    Setup,
    SpecTest,
    Standings,
    Studied,
)
from evaluator.runtime.cache import cache_folder

KEPT = re.compile(
    r"PATH|HOME|LANG|LC_.*|TMPDIR|CC|CXX|CPATH|(LD_)?LIBRARY_PATH|PYTHON(PATH|HOME|USERBASE|PYCACHEPREFIX|DONTWRITEBYTECODE)"
    r"|(CUDA|NVIDIA|TRITON|OPENBLAS|FLASHINFER)_.*"
)
DROPPED = re.compile(r".*(KEY|TOKEN|SECRET|PASSW|CREDENTIAL|AUTH).*|TRITON_(INTERPRET|ALWAYS_COMPILE|.*CACHE.*)")


class Executor(Protocol):
    def machine(self) -> Machine: ...

    def prepare(self, job: Job) -> None:
        """A hint that this job comes soon, so that its build may start."""

    def evaluate(self, job: Job) -> Evaluation: ...

    def race(self, race: Race) -> Standings: ...


def environment() -> dict[str, str]:
    """Only what compilers and CUDA need. Keys are left behind here, so no worker's memory ever holds one."""
    kept = {name: text for name, text in os.environ.items() if KEPT.fullmatch(name) and not DROPPED.fullmatch(name)}
    for name in ("PYTHONPATH", "PATH"):
        folders = [os.path.abspath(folder) for folder in kept.get(name, "").split(os.pathsep) if folder]
        kept[name] = os.pathsep.join(folders + [os.path.dirname(sys.executable)] * (name == "PATH"))
    # A process that has started a pool of threads can't fork safely.
    return kept | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}


def python_calling(module: str, function: str) -> list[str]:
    """The command for a new Python that calls a function of ours, whatever its folder and whether we are installed."""
    home = str(Path(__file__).parent.parent)
    code = f"import sys; sys.path.append({home!r}); from {module} import {function}; {function}()"
    return [sys.executable, "-P", "-c", code]


def glance(target: str) -> Machine:
    """The GPU's name and architecture, without the seconds that importing torch takes."""
    query = ["nvidia-smi", "--query-gpu=name,compute_cap", "--format=csv,noheader"]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        listed = subprocess.run([*query, f"--id={visible}"], capture_output=True, text=True, timeout=10).stdout
        if visible and (found := re.match(r"(.+), (\d+)\.(\d)", listed)):
            return Machine(gpu=found[1], arch=f"sm_{found[2]}{found[3]}")
    return Machine(gpu=None, arch=target)


class Asking(abc.ABC):
    """An executor that puts each question to a judge, with the other questions that a judge answers."""

    known: Machine | None = None
    cards = 1  # how many jobs it can run at once

    @abc.abstractmethod
    def send(self, what: str, about: Any) -> Any:
        """Plain data there, and plain data back."""

    @abc.abstractmethod
    def close(self) -> None: ...

    def ask(self, what: str, about: BaseModel | None = None) -> Any:
        return self.send(what, about and about.model_dump())

    def machine(self) -> Machine:
        self.known = self.known or Machine.model_validate(self.ask("machine"))
        return self.known

    def setup(self) -> Setup:
        return Setup.model_validate(self.ask("setup"))

    def prepare(self, job: Job) -> None:
        self.ask("prepare", job)

    def evaluate(self, job: Job) -> Evaluation:
        return Evaluation.model_validate(self.ask("evaluate", job))

    def race(self, race: Race) -> Standings:
        return Standings.model_validate(self.ask("race", race))

    def observe(self, examples: Examples) -> Observation:
        return Observation.model_validate(self.ask("observe", examples))

    def test_spec(self, op: Op) -> SpecTest:
        return SpecTest.model_validate(self.ask("test_spec", op))

    def study(self, problem: Problem) -> Studied:
        return Studied.model_validate(self.ask("study", problem))

    def sample(self, sampling: Sampling) -> list[Sample]:
        return Samples.model_validate(self.ask("sample", sampling)).samples

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class LocalExecutor(Asking):
    """Starts the warm parent at once and talks to its judge. The workers end when this process does."""

    def __init__(
        self,
        target: str = "sm_90",
        hidden: Sequence[Path] = (),
        progress: Callable[[str], None] = lambda text: None,
        visible: str | None = None,
    ) -> None:
        """`visible` names the card as CUDA_VISIBLE_DEVICES does; by default it is the first."""
        self.progress = progress
        self.turn, self.has_answered = threading.Lock(), False
        ours, theirs = socket.socketpair()
        self.channel = Channel(ours)
        settings = {
            "channel": theirs.fileno(),
            "target": target,
            "hidden": [str(path) for path in (*hidden, Path.home())],
            "cache": str(cache_folder()),
        }
        self.log = tempfile.TemporaryFile()  # noqa: SIM115 (closed by close)
        self.process = subprocess.Popen(
            [*python_calling("evaluator.worker.parent", "main"), json.dumps(settings)],
            stdin=subprocess.PIPE,  # the lifeline: the parent cleans up when it closes
            stdout=self.log,
            stderr=self.log,
            pass_fds=[theirs.fileno()],
            env=environment() | ({} if visible is None else {"CUDA_VISIBLE_DEVICES": visible}),
            start_new_session=True,
        )
        theirs.close()

    def send(self, what: str, about: Any) -> Any:
        try:
            with self.turn:
                self.channel.send({"do": what, "about": about})
                while "progress" in (reply := self.channel.receive()):
                    self.progress(reply["progress"])
        except (EOFError, OSError):
            self.log.seek(0)
            last = self.log.read()[-3000:].decode(errors="replace").strip() or "it left no message (out of memory?)"
            raise Lost(f"the evaluator stopped: {last}") from None
        self.has_answered = True
        if "error" in reply:
            raise (InputError if reply["users_fault"] else MachineError)(reply["error"])
        return reply["result"]

    def close(self) -> None:
        assert self.process.stdin
        self.process.stdin.close()
        self.channel.sock.close()
        if not self.has_answered:
            self.process.terminate()  # it may still be importing torch, and then has nothing to clean up
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(30)
        self.log.close()
