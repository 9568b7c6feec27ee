"""Keeps a model's reply from the moment it arrives until its iteration is committed."""

import fcntl
import time
from pathlib import Path
from typing import IO

from agent.vcs.journal import write_whole


class Inbox:
    """A command locks the replies that it is judging, so that another takes only those of a command that died."""

    def __init__(self, state: Path, op: str) -> None:
        self.folder = state / "replies" / op
        self.held: dict[Path, IO[str]] = {}

    def save(self, text: str) -> Path:
        """Call under the history's lock, as `abandoned` is."""
        self.folder.mkdir(parents=True, exist_ok=True)
        path = self.folder / f"{time.time_ns()}.json"
        write_whole(path, text, self.folder)
        self.hold(path)
        return path

    def abandoned(self) -> list[tuple[Path, str]]:
        paths = [path for path in sorted(self.folder.glob("*.json")) if self.hold(path)]
        return [(path, self.held[path].read()) for path in paths]

    def hold(self, path: Path) -> bool:
        file = path.open(encoding="utf-8")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            return False
        self.held[path] = file
        return True

    def release(self, path: Path) -> None:
        self.held.pop(path).close()
