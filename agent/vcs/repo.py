"""The git repository around a workspace, and what it is in the middle of."""

import os
import re
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from agent.vcs.journal import git
from evaluator import InputError, MachineError

# By the file in git's folder that shows it: what is under way, and how to end it. The first that exists counts.
UNDER_WAY = {
    "rebase-apply/applying": ("`git am`", "Finish it, or run `git am --abort`"),
    "rebase-apply": ("a git rebase", "Run `git rebase --abort` and merge, or finish it"),
    "rebase-merge": ("a git rebase", "Run `git rebase --abort` and merge, or finish it"),
    "CHERRY_PICK_HEAD": ("a git cherry-pick", "Finish it, or run `git cherry-pick --abort`"),
    "REVERT_HEAD": ("a git revert", "Finish it, or run `git revert --abort`"),
    "sequencer": ("a git cherry-pick or revert", "Finish it, or run `git cherry-pick --quit`"),
    "BISECT_LOG": ("a git bisect", "End it with `git bisect reset`"),
}


class Blocked(InputError):
    """Git is in a state in which no op's iteration can be committed safely."""


class FirstVersion(NamedTuple):
    """The commit that first had a folder, the files in it then, and those of them that differ now."""

    commit: str
    names: list[str]
    changed: list[str]


def require_git() -> None:
    if not shutil.which("git"):
        raise MachineError("git is not installed, and the history is kept in git; install it")


def open_repo(root: Path) -> git.Repo:
    require_git()
    try:
        return git.Repo(root, search_parent_directories=True)
    except git.InvalidGitRepositoryError:
        if (root / ".git").is_file():
            raise InputError(f"{root} has lost its repository; run `git worktree repair {root}` in that") from None
        raise InputError(f"{root} is not in a git repository, which the history needs; run `git init` there") from None


def enclosing_repo(folder: Path) -> git.Repo | None:
    """The repository that would track a folder, which need not exist yet."""
    try:
        repo = git.Repo(
            next(each for each in [folder, *folder.parents] if each.is_dir()), search_parent_directories=True
        )
    except git.InvalidGitRepositoryError:
        return None
    return None if repo.bare or (folder != top_of(repo) and repo.ignored(f"{folder}/")) else repo


def new_repo(root: Path) -> git.Repo:
    return git.Repo.init(root)


def top_of(repo: git.Repo) -> Path:
    return Path(repo.working_dir).resolve()


def git_in(folder: Path) -> git.Git:
    """For questions about paths relative to a folder. It takes no lock, so a kill leaves none."""
    runner = git.Git(folder)
    runner.update_environment(GIT_LITERAL_PATHSPECS="1", GIT_OPTIONAL_LOCKS="0")
    return runner


def branch_of(repo: git.Repo) -> str:
    """Empty where HEAD is detached."""
    return repo.git.symbolic_ref("--quiet", "HEAD", with_exceptions=False).removeprefix("refs/heads/")


def committed(folder: Path, names: Collection[str]) -> dict[str, str]:
    """The ids of those of these files that HEAD has."""
    listing = git_in(folder).ls_tree("-z", "HEAD", "--", *names, with_exceptions=False) if names else ""
    rows = (line.partition("\t") for line in listing.split("\0") if line)
    return {name: about.split()[2] for about, _, name in rows}


def uncommitted(repo: git.Repo, folder: Path, names: Collection[str]) -> list[str]:
    """Those of these files that are not as HEAD has them."""
    options = ["--porcelain", "-z", "--no-renames", "--ignored", "--untracked-files=all"]
    listing = git_in(folder).status(*options, "--", *names) if names else ""
    return [os.path.relpath(top_of(repo) / line[3:], folder) for line in listing.split("\0") if line]


def first_version(folder: Path) -> FirstVersion:
    runner = git_in(folder)
    commits = runner.log("--format=%h", "--diff-filter=A", "--no-renames", "--", ".", with_exceptions=False).split()
    if not commits:
        return FirstVersion("HEAD", [], [])
    names = runner.ls_tree("-r", "-z", "--name-only", commits[-1]).split("\0")[:-1]
    changed = runner.diff("--name-only", "--relative", "-z", commits[-1], "--", *names).split("\0")[:-1]
    return FirstVersion(commits[-1], names, changed)


def merged_commits(repo: git.Repo) -> list[str]:
    """What a merge that is under way brings in. A squash names its commits only in its message, the tip first."""
    head, squash = Path(repo.git_dir, "MERGE_HEAD"), Path(repo.git_dir, "SQUASH_MSG")
    if head.exists():
        return head.read_text("ascii").split()
    tips = re.findall(r"(?m)^commit ([0-9a-f]+)", squash.read_text("utf-8", "replace"))[:1] if squash.exists() else []
    if not tips:
        return []
    # The message outlives a squash that was undone by hand.
    staged, brought = (
        set(repo.git.diff("--name-only", "--no-renames", which, with_exceptions=False).splitlines())
        for which in ("--cached", f"HEAD...{tips[0]}")
    )
    return tips if staged & brought else []


def refuse_unless_at_rest(repo: git.Repo, merge_too: bool = True) -> None:
    """A commit that is made in the middle of one of git's operations is lost when that is aborted."""
    for name, (what, advice) in UNDER_WAY.items():
        if Path(repo.git_dir, name).exists():
            raise Blocked(f"{what} is under way, and could drop what is committed now. {advice}; then run this again")
    if merge_too and merged_commits(repo):
        raise Blocked("a git merge is under way. `agent settle` resolves the conflicts in Kernelyard's files")
