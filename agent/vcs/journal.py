"""Applies a saved change to the work tree and commits it. It runs as a script, and imports nothing of ours."""

import contextlib
import json
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import psutil
from filelock import FileLock

os.environ.setdefault("GIT_PYTHON_REFRESH", "quiet")  # without git, say so when it is needed and not at import
import git

APPLYING = "applying.lock"
IDENTITY = {"name": "Kernelyard", "email": "kernelyard@example.invalid"}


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


def write_files(root: Path, files: Mapping[str, str | None], scratch: Path) -> None:
    """None deletes a file."""
    for name, text in files.items():
        if text is not None:
            write_whole(root / name, text, scratch)
        else:
            remove(root / name)


def remove(path: Path) -> None:
    """With its bytecode, and the folders that this leaves empty."""
    for each in [path, *(path.parent.glob(f"__pycache__/{path.stem}.*.pyc") if path.suffix == ".py" else ())]:
        each.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            os.removedirs(each.parent)


def complaint(error: git.GitCommandError) -> str:
    return error.stderr.strip().removeprefix("stderr: '").removesuffix("'")


def main() -> None:
    journal, root = sys.argv[1:]
    with FileLock(Path(journal).with_name(APPLYING)):
        try:
            if os.path.exists(journal):
                apply(json.loads(Path(journal).read_bytes()) | {"root": root}, Path(journal))
        except git.GitCommandError as error:
            sys.exit(complaint(error))
        except OSError as error:
            sys.exit(str(error))


def apply(change: dict[str, Any], journal: Path) -> None:
    """Safe to do twice."""
    root = Path(change["root"])
    repo = git.Repo(root, search_parent_directories=True)
    await_git(repo, since=journal.stat().st_mtime)
    write_files(root, change["files"], journal.parent)
    commit_paths(repo, [root / name for name in [*change["files"], *change.get("also", [])]], change["message"])
    for name in change["settles"]:
        (journal.parent / name).unlink(missing_ok=True)
    journal.unlink()


def with_identity(repo: git.Repo) -> git.Repo:
    known = {key for key in IDENTITY if repo.git.config(f"user.{key}", with_exceptions=False)}
    env = {
        f"GIT_{who}_{key.upper()}": IDENTITY[key] for who in ("AUTHOR", "COMMITTER") for key in IDENTITY.keys() - known
    }
    repo.git.update_environment(**{name: text for name, text in env.items() if name not in os.environ})
    repo.git.update_environment(GIT_LITERAL_PATHSPECS="1")
    return repo


def commit_paths(repo: git.Repo, paths: Sequence[Path], message: str) -> None:
    """Only these paths: what the user has staged stays staged. Hooks are skipped, as they may rewrite sources."""
    if not paths:  # git would take that for all
        return
    with_identity(repo).git.update_index("--add", "--remove", "--", *map(str, paths))
    top = Path(repo.working_dir).resolve()
    ours = {os.path.relpath(path.parent.resolve() / path.name, top) for path in paths}
    if commit_index(repo, ours, message):
        return
    staged = repo.git.diff("--cached", "--name-only", "--no-renames", "-z", "--", *map(str, paths))
    if changed := [name for name in staged.split("\0") if name]:
        with as_input(message) as text:
            repo.git.commit("--quiet", "--no-verify", "--only", "--file=-", "--", *changed, istream=text)


@contextlib.contextmanager
def as_input(message: str) -> Iterator[IO[bytes]]:
    """As an argument, a message would be bound by the locale's encoding and by the system's limit on length."""
    with tempfile.TemporaryFile() as file:
        file.write(message.encode())
        file.seek(0)
        yield file


def commit_index(repo: git.Repo, ours: set[str], message: str) -> bool:
    """The quick way, where only our paths are staged: `git commit` looks at every file of a growing work tree."""
    signs = repo.git.config("--type=bool", "commit.gpgsign", with_exceptions=False) == "true"
    before = repo.git.rev_parse("--quiet", "--verify", "HEAD", with_exceptions=False)
    if signs or not before or not (tree := repo.git.write_tree(with_exceptions=False)):
        return False
    changed = set(repo.git.diff_tree("-r", "--name-only", "--no-renames", "-z", before, tree).split("\0")) - {""}
    if changed and changed <= ours:
        with as_input(message.rstrip("\n") + "\n") as text:
            after = repo.git.commit_tree(tree, "-p", before, istream=text)
        repo.git.update_ref("-m", f"commit: {message.splitlines()[0]}", "HEAD", after, before)
        repo.git.maintenance("run", "--auto", "--quiet", with_exceptions=False)
    return changed <= ours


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


if __name__ == "__main__":
    main()
