"""Any program that reads a prompt and writes a reply."""

import atexit
import contextlib
import shlex
import shutil
import subprocess
from collections.abc import Iterable
from pathlib import Path

import psutil

from agent.proposers.completion import Completion
from evaluator import InputError, MachineError

PATIENCE_SECONDS = 1800


class Command:
    """Answers prompts by running a program."""

    def __init__(self, command: str, patience: float = PATIENCE_SECONDS) -> None:
        try:
            self.words = shlex.split(command)
        except ValueError as error:
            raise InputError(f"the model's command can't be read: {error}") from None
        if not self.words or not shutil.which(self.words[0]):
            raise InputError(f"the model's command names no program that is installed: {' '.join(self.words[:1])!r}")
        self.name, self.patience = Path(self.words[0]).name, patience  # its arguments may hold a key
        self.running: set[subprocess.Popen[bytes]] = set()
        atexit.register(self.end_all)

    def end_all(self) -> None:
        for process in list(self.running):
            end(process)

    def complete(self, prompts: Iterable[str]) -> Completion:
        prompt, pipe = next(iter(prompts)), subprocess.PIPE
        process = subprocess.Popen(self.words, stdin=pipe, stdout=pipe, stderr=pipe)
        self.running.add(process)
        try:
            out, said = process.communicate(prompt.encode(errors="replace"), self.patience)
        except subprocess.TimeoutExpired:
            end(process)
            raise MachineError(
                f"{self.name} gave no reply in {self.patience:g} s; does it wait for a terminal?"
            ) from None
        finally:
            self.running.discard(process)
        if process.returncode or not out.strip():
            how = f"exited with status {process.returncode}" if process.returncode else "wrote no reply"
            raise MachineError(f"{self.name} {how}: {(said or out).decode(errors='replace').strip()[-600:]}")
        return Completion(prompt, out.decode("utf-8-sig", errors="replace"), None, None, None)


def end(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(psutil.Error):
        for each in psutil.Process(process.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                each.kill()
    process.kill()
    process.wait()
