"""Keeps a model's reply from the moment it arrives until its iteration is committed."""

import fcntl
import os
import time
from pathlib import Path
from typing import IO, TypeVar

from pydantic import BaseModel, ValidationError

from agent.vcs.journal import write_whole
from agent.vcs.state import REPLIES, set_aside

Saved = TypeVar("Saved", bound=BaseModel)


class Inbox:
    """One op's saved replies. A command locks those that it is judging, so others take only a dead command's."""

    def __init__(self, state: Path, op: str) -> None:
        self.state, self.folder = state, state / REPLIES / op
        self.held: dict[Path, IO[bytes]] = {}

    def save(self, proposal: BaseModel) -> Path:
        """Call under the history's lock, as `abandoned` is."""
        self.folder.mkdir(parents=True, exist_ok=True)
        path = self.folder / f"{time.time_ns()}-{os.getpid()}.json"
        write_whole(path, proposal.model_dump_json(), self.folder)
        self.hold(path)
        return path

    def abandoned(self, kind: type[Saved]) -> list[tuple[Path, Saved]]:
        """Oldest first."""
        found = []
        for path in filter(self.hold, sorted(self.folder.glob("*.json"))):
            try:
                found.append((path, kind.model_validate_json(self.held[path].read())))
            except ValidationError:
                self.release(path)
                set_aside(self.state, path, f"A saved reply for {self.folder.name} can't be read")
        return found

    def hold(self, path: Path) -> bool:
        file = path.open("rb")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            return False
        self.held[path] = file
        return True

    def release(self, path: Path) -> None:
        self.held.pop(path).close()
