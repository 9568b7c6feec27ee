"""Writes an iteration's files and commits them: all or nothing, however the command ends.

The change is first saved whole in a journal. A process of its own, which signals to the command do not reach,
then applies it. If that is killed too, the next command applies the journal again.
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil
from filelock import FileLock

from evaluator import InputError, MachineError, python_calling

os.environ.setdefault("GIT_PYTHON_REFRESH", "quiet")  # without git, say so below and not at import
import git

IDENTITY = {"name": "Kernelyard", "email": "kernelyard@example.invalid"}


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


def write_whole(path: Path, text: str, scratch: Path) -> None:
    """`scratch` keeps half-written files out of the work tree, where it lies on the same file system."""
    path.parent.mkdir(parents=True, exist_ok=True)
    near = scratch if scratch.stat().st_dev == path.parent.stat().st_dev else path.parent
    draft = near / f".{path.name}.{os.getpid()}.draft"
    try:
        with draft.open("w", encoding="utf-8", newline="") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


class Committer:
    def __init__(self, root: Path) -> None:
        self.root, self.repo = root, open_repo(root)
        self.state = Path(self.repo.git_dir, "kernelyard")
        self.state.mkdir(exist_ok=True)
        self.journal = self.state / "journal.json"

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """The system frees this lock when its holder dies."""
        with FileLock(self.state / "history.lock"):
            self.finish()
            yield

    def commit(self, files: Mapping[str, str | None], message: str, settles: Sequence[Path] = ()) -> None:
        """Call under the lock. None deletes a file. `settles` are files outside the work tree to delete with it."""
        change = {"root": str(self.root), "files": files, "message": message, "settles": list(map(str, settles))}
        write_whole(self.journal, json.dumps(change), self.state)
        self.finish()

    def finish(self) -> None:
        if not self.journal.exists():
            return
        command = [*python_calling("agent.commit", "main"), str(self.journal)]
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, start_new_session=True
        )
        _, said = process.communicate()
        if process.returncode:
            raise MachineError(
                f"the iteration could not be committed: {said.decode(errors='replace').strip()[-600:]}\n"
                "It is saved, and the next command commits it once that is mended."
            )


def main() -> None:
    journal = Path(sys.argv[1])
    with FileLock(journal.with_name("applying.lock")):
        try:
            if journal.exists():
                apply(json.loads(journal.read_text()), journal)
        except git.GitCommandError as error:
            sys.exit(error.stderr.strip().removeprefix("stderr: "))
        except OSError as error:
            sys.exit(str(error))


def apply(change: dict[str, Any], journal: Path) -> None:
    """Safe to do twice."""
    root = Path(change["root"])
    repo = open_repo(root)
    await_git(repo, since=journal.stat().st_mtime)
    for name, text in change["files"].items():
        if text is not None:
            write_whole(root / name, text, journal.parent)
        else:
            (root / name).unlink(missing_ok=True)
            with contextlib.suppress(OSError):
                os.removedirs((root / name).parent)
    commit_paths(repo, [root / name for name in change["files"]], change["message"])
    for path in change["settles"]:
        Path(path).unlink(missing_ok=True)
    journal.unlink()


def commit_paths(repo: git.Repo, paths: Sequence[Path], message: str) -> None:
    """Only these paths: what the user has staged stays staged. Hooks are skipped, as they may rewrite sources."""
    known = {key for key in IDENTITY if repo.git.config(f"user.{key}", with_exceptions=False)}
    env = {
        f"GIT_{who}_{key.upper()}": IDENTITY[key] for who in ("AUTHOR", "COMMITTER") for key in IDENTITY.keys() - known
    }
    repo.git.update_environment(**{name: text for name, text in env.items() if name not in os.environ})
    repo.git.update_environment(GIT_LITERAL_PATHSPECS="1")
    repo.git.update_index("--add", "--remove", "--", *map(str, paths))
    staged = repo.git.diff("--cached", "--name-only", "--no-renames", "-z", "--", *map(str, paths))
    if changed := [name for name in staged.split("\0") if name]:
        repo.git.commit("--quiet", "--no-verify", "--only", "--message", message, "--", *changed)


def await_git(repo: git.Repo, since: float) -> None:
    """Wait for a git that holds a lock. One with no git behind it, younger than the journal, is our own."""
    folders = {Path(repo.git_dir), Path(repo.common_dir)}
    locks = [
        lock for folder in folders for pattern in ("*.lock", "refs/heads/**/*.lock") for lock in folder.glob(pattern)
    ]
    if not locks:
        return
    top = Path(repo.working_dir).resolve()
    gits = [
        process
        for process in psutil.process_iter(["name", "cwd"])
        if process.info["name"] == "git" and Path(process.info["cwd"] or "/").is_relative_to(top)
    ]
    if not psutil.wait_procs(gits, timeout=10)[1]:
        for lock in locks:
            with contextlib.suppress(FileNotFoundError):
                if lock.stat().st_mtime >= since:
                    lock.unlink()
