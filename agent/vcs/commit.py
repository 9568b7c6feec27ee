"""Writes an iteration's files and commits them: all or nothing, however the command ends.

The change is first saved whole in a journal. A process of its own, which signals to the command do not reach,
then applies it. If that is killed too, the next command applies the journal again.
"""

import contextlib
import json
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from filelock import BaseFileLock, FileLock

from agent.vcs import journal
from agent.vcs.journal import git, write_whole
from evaluator import InputError, MachineError


def require_git() -> None:
    if not shutil.which("git"):
        raise MachineError("git is not installed, and the history is kept in git; install it")


def open_repo(root: Path) -> git.Repo:
    require_git()
    try:
        return git.Repo(root, search_parent_directories=True)
    except git.InvalidGitRepositoryError:
        raise InputError(f"{root} is not in a git repository, which the history needs; run `git init` there") from None


def new_repo(root: Path) -> git.Repo:
    return git.Repo.init(root)


class Committer:
    def __init__(self, root: Path) -> None:
        self.root, self.repo = root, open_repo(root)
        self.state = Path(self.repo.git_dir, "kernelyard")
        self.state.mkdir(exist_ok=True)
        self.journal = self.state / "journal.json"

    def lock(self) -> BaseFileLock:
        """The system frees it when its holder dies."""
        return FileLock(self.state / "history.lock")

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Ready for a commit."""
        with self.lock():
            if self.is_merging:
                raise InputError(
                    "a git merge is under way. `agent settle` resolves the conflicts in Kernelyard's files"
                )
            self.finish()
            yield

    @property
    def is_merging(self) -> bool:
        return Path(self.repo.git_dir, "MERGE_HEAD").exists()

    def commit(self, files: Mapping[str, str | None], message: str, settles: Sequence[Path] = ()) -> None:
        """Call under the lock. None deletes a file. `settles` are files outside the work tree to delete with it."""
        change = {"root": str(self.root), "files": files, "message": message, "settles": list(map(str, settles))}
        write_whole(self.journal, json.dumps(change), self.state)
        self.finish()

    def finish(self) -> None:
        if not self.journal.exists():
            return
        command = [sys.executable, "-P", journal.__file__, str(self.journal)]
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, start_new_session=True
        )
        _, said = process.communicate()
        if process.returncode:
            raise MachineError(
                f"the iteration could not be committed: {said.decode(errors='replace').strip()[-600:]}\n"
                "It is saved, and the next command commits it once that is mended."
            )
