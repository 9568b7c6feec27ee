"""The short fields of an op's records, cached outside the workspace so that thousands are read at once."""

import contextlib
import hashlib
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from pydantic import ValidationError

from agent.history.record import Entry
from agent.identity import RECORD
from evaluator import cache_folder

SETTLED_NS = 50_000_000
VERSION = hashlib.sha256(",".join(Entry.model_fields).encode()).hexdigest()


def number_of(name: str) -> int:
    return int(name.partition("-")[0])


def order(name: str) -> tuple[int, str]:
    return number_of(name), name


class Index:
    """A cache of one op's entries.

    A line holds a record's name, size and time, and its entry. Whatever is missing is read from the record.
    """

    def __init__(self, folder: Path, read: Callable[[Path], Entry]) -> None:
        self.folder, self.read = folder, read
        self.key = hashlib.sha256(f"{VERSION} {folder}".encode(errors="replace")).hexdigest()[:16]
        self.listed: set[str] = set()
        self.sorted: list[str] = []
        self.known: list[Entry] = []
        self.groups: dict[tuple[str, ...], tuple[int, dict[tuple, list[Entry]]]] = {}  # and how many entries they hold
        self.changed: int | None = None
        self.lock = threading.RLock()

    def names(self) -> list[str]:
        """Oldest first."""
        with self.lock:
            changed = self.folder.stat().st_mtime_ns if self.folder.is_dir() else 0
            if changed != self.changed:
                # A write in the same tick of the clock would not show, so a fresh or a coarse time is not relied on.
                self.changed = changed if changed % 10**9 and time.time_ns() - changed > SETTLED_NS else None
                self.list_again(set(os.listdir(self.folder)) if changed else set())
            return self.sorted

    def list_again(self, now: set[str]) -> None:
        new = sorted(filter(RECORD.fullmatch, now - self.listed), key=order)
        if self.listed <= now and (not new or not self.sorted or order(self.sorted[-1]) < order(new[0])):
            self.sorted = self.sorted + new
        else:
            self.sorted, self.known, self.groups = sorted(filter(RECORD.fullmatch, now), key=order), [], {}
        self.listed = now

    def entries(self) -> list[Entry]:
        with self.lock:
            if missing := self.names()[len(self.known) :]:
                self.known = self.known + self.learn(missing)
            return self.known

    def where(self, **wanted: object) -> list[Entry]:
        """Oldest first. Asking again by the same fields looks only at the entries that have come since."""
        with self.lock:
            entries, fields = self.entries(), tuple(wanted)
            count, groups = self.groups.get(fields) or (0, defaultdict(list))
            for each in entries[count:]:
                groups[tuple(getattr(each, field) for field in fields)].append(each)
            self.groups[fields] = len(entries), groups
            return list(groups.get(tuple(wanted.values()), ()))

    def learn(self, names: list[str]) -> list[Entry]:
        path, cached, found, fresh = cache_folder() / f"index-{self.key}.tsv", {}, [], []
        with contextlib.suppress(OSError):
            lines = [] if self.known else path.read_bytes().split(b"\n")
            cached = {stamp: text for stamp, _, text in (line.partition(b"\t") for line in lines)}
        for name in names:
            status = os.stat(f"{self.folder}/{name}")
            stamp = f"{name} {status.st_size} {status.st_mtime_ns}".encode(errors="replace")
            try:
                found.append(Entry.model_validate_json(cached[stamp]))
            except (KeyError, ValidationError):
                found.append(self.read(self.folder / name))
                fresh.append(b"\n" + stamp + b"\t" + found[-1].model_dump_json(exclude_none=True).encode())
        with contextlib.suppress(OSError), path.open("ab", buffering=0) as file:
            file.write(b"".join(fresh))
        return found
