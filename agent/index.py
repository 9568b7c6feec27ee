"""The short fields of an op's records, cached outside the workspace so that thousands are read at once."""

import contextlib
import hashlib
import os
import re
import threading
from collections.abc import Callable
from pathlib import Path

from pydantic import ValidationError

from agent.record import Entry
from evaluator import cache_folder

RECORD = re.compile(r"\d+-.*\.json", re.ASCII)
VERSION = hashlib.sha256(" ".join(Entry.model_fields).encode()).hexdigest()


def number_of(name: str) -> int:
    return int(name.partition("-")[0])


class Index:
    """A line holds a record's name, size and time, and its entry. Whatever is missing is read from the record."""

    def __init__(self, folder: Path, read: Callable[[Path], Entry]) -> None:
        self.folder, self.read = folder, read
        self.key = hashlib.sha256(f"{VERSION} {folder}".encode(errors="replace")).hexdigest()[:16]
        self.listed: set[str] = set()
        self.sorted: list[str] = []
        self.known: dict[str, Entry] = {}
        self.lock = threading.RLock()

    def names(self) -> list[str]:
        """Oldest first."""
        with self.lock:
            now = set(os.listdir(self.folder)) if self.folder.is_dir() else set()
            if now != self.listed:
                kept = self.sorted if self.listed <= now else [name for name in self.sorted if name in now]
                new = sorted(filter(RECORD.fullmatch, now - self.listed), key=lambda name: (number_of(name), name))
                in_order = not kept or not new or number_of(kept[-1]) < number_of(new[0])
                self.sorted = kept + new if in_order else sorted(kept + new, key=lambda name: (number_of(name), name))
                self.listed = now
            return self.sorted

    def entries(self) -> list[Entry]:
        with self.lock:
            names = self.names()
            if missing := [name for name in names if name not in self.known]:
                self.learn(missing)
            return [self.known[name] for name in names]

    def learn(self, names: list[str]) -> None:
        path, cached, fresh = cache_folder() / f"index-{self.key}.tsv", {}, []
        with contextlib.suppress(OSError):
            lines = [] if self.known else path.read_bytes().split(b"\n")
            cached = {stamp: text for stamp, _, text in (line.partition(b"\t") for line in lines)}
        for name in names:
            status = os.stat(f"{self.folder}/{name}")
            stamp = f"{name} {status.st_size} {status.st_mtime_ns}".encode(errors="replace")
            try:
                self.known[name] = Entry.model_validate_json(cached[stamp])
            except (KeyError, ValidationError):
                self.known[name] = self.read(self.folder / name)
                fresh.append(b"\n" + stamp + b"\t" + self.known[name].model_dump_json(exclude_defaults=True).encode())
        with contextlib.suppress(OSError), path.open("ab", buffering=0) as file:
            file.write(b"".join(fresh))
