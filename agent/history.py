"""Reads the history of a workspace, and adds iterations to it."""

import functools
import json
from collections.abc import Mapping
from pathlib import Path

from pydantic import ValidationError

from agent import logbook
from agent.index import Index, number_of
from agent.record import FORMAT, Entry, Iteration, Summary
from agent.workspace import Workspace, present
from evaluator import Candidate, InputError, described, read_text

MAX_RECORD_BYTES = 10**8
KEPT_RECORDS = 128


def read_record(path: Path) -> Iteration:
    text = read_text(path, MAX_RECORD_BYTES, "a record")
    try:
        data = json.loads(text)
        if isinstance(data, dict) and isinstance(data.get("format"), int) and data["format"] > FORMAT:
            raise InputError(f"{path} has format {data['format']}, which is newer than this Kernelyard; upgrade it")
        return Iteration.model_validate(data)
    except ValueError as error:
        cause = described(error) if isinstance(error, ValidationError) else error
        raise InputError(f"{path} is damaged ({cause}). Records never change: get it back with `git restore`") from None


class History:
    def __init__(self, workspace: Workspace, op: str) -> None:
        self.root, self.op = workspace.root, op
        self.folder = workspace.root / "history" / op
        self.index = Index(self.folder, lambda path: self.record(path.name).listed)
        self.record = functools.lru_cache(KEPT_RECORDS)(lambda name: read_record(self.folder / name))

    def paths(self) -> list[Path]:
        return [self.folder / name for name in self.index.names()]

    def entries(self) -> list[Entry]:
        """Oldest first."""
        return self.index.entries()

    def all(self) -> list[Iteration]:
        """Oldest first. It reads every record whole, where `entries` mostly serves."""
        return list(map(self.record, self.index.names()))

    def whole(self, entry: Summary) -> Iteration:
        return self.record(f"{entry.folder}.json")

    def next_number(self) -> int:
        return max(map(number_of, self.index.names()[-1:]), default=0) + 1

    def get(self, number: int | None) -> Iteration:
        """None is the latest."""
        found = next((name for name in reversed(self.index.names()) if number in (None, number_of(name))), None)
        if not found:
            which = "iterations" if number is None else f"iteration {number}"
            raise InputError(f"{self.op} has no {which}; `agent log --op {self.op}` lists what there is")
        return self.record(found)

    def sources(self, folder: str, entry: str, source_hash: str) -> Candidate:
        place = self.root / "candidates" / self.op / folder
        files = {name: read_text(place / name, MAX_RECORD_BYTES, "a source") for name in present(place)}
        candidate = Candidate(files=files, entry=entry)
        if candidate.hash != source_hash:
            raise InputError(
                f"{place} is not as it was judged. Candidates never change: get it back with `git restore`"
            )
        return candidate

    def candidate(self, iteration: Summary) -> Candidate | None:
        if iteration.source_hash and iteration.entry:
            return self.sources(iteration.folder, iteration.entry, iteration.source_hash)
        return None

    def files(self, iteration: Iteration, candidate: Candidate | None, kernels: Mapping[str, str | None]) -> dict:
        """All that an iteration writes, in the order to write it: a record never names what is not yet there."""
        sources = candidate.files if candidate else {}
        log = self.folder / "LOG.md"
        before = log.read_text(encoding="utf-8") if log.exists() else logbook.log_page(self.op, self.entries())
        return {
            **{f"candidates/{self.op}/{iteration.folder}/{name}": text for name, text in sources.items()},
            f"history/{self.op}/{iteration.folder}.json": iteration.model_dump_json(indent=1) + "\n",
            f"history/{self.op}/LOG.md": before + logbook.log_entry(iteration, *self.entries()[-1:]),
            **kernels,
        }
