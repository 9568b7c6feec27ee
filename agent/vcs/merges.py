"""A git merge that has stopped: its sides, its conflicts, and the commit that concludes it."""

import contextlib
import os
from collections.abc import Collection, Mapping
from pathlib import Path

from agent.vcs.commit import Committer
from agent.vcs.journal import complaint, git, with_identity, write_files
from agent.vcs.repo import git_in, merged_commits, top_of
from agent.workspace import text_of
from evaluator import MachineError


class Merge:
    """A merge or a squash that is under way. Files are named by their paths from the workspace."""

    def __init__(self, committer: Committer) -> None:
        self.committer, self.repo, self.root = committer, with_identity(committer.repo), committer.root
        self.sides = ["HEAD", *merged_commits(self.repo)]
        unmerged = self.repo.git.diff("--name-only", "--diff-filter=U", "-z").split("\0")[:-1]
        self.conflicts = [os.path.relpath(top_of(self.repo) / name, self.root) for name in unmerged]

    def read(self, side: str, name: str) -> str | None:
        with contextlib.suppress(ValueError):  # that side has no such file
            *_, data = self.repo.git.get_object_data(f"{side}:{(self.root / name).relative_to(top_of(self.repo))}")
            return data.decode(errors="replace")
        return None

    def versions(self, name: str) -> list[str]:
        """The file as each side has it, ours first."""
        return [text for side in self.sides if (text := self.read(side, name)) is not None]

    def changed_by_hand(self, names: Collection[str]) -> list[str]:
        """Those that are neither as the merge left them, nor as one side has them."""
        if not names:
            return []
        # Git's default strategy keeps what it left. With another, only an unstaged change to a merged file shows.
        left = ["AUTO_MERGE"] if Path(self.repo.git_dir, "AUTO_MERGE").exists() else []
        options = ["--name-only", "--relative", "--no-renames", "--diff-filter=AM", "-z"]
        changed = git_in(self.root).diff(*options, *left, "--", *names).split("\0")[:-1]
        return [
            name
            for name in changed
            if (left or name not in self.conflicts) and text_of(self.root / name) not in self.versions(name)
        ]

    def write(self, files: Mapping[str, str | None]) -> None:
        write_files(self.root, files, self.committer.state)

    def stage(self, names: Collection[str]) -> None:
        self.run("update-index", "--add", "--remove", "--", *(str(self.root / name) for name in names))

    def commit(self) -> None:
        self.run("commit", "--quiet", "--no-verify", "--no-edit", "--cleanup=strip")

    def run(self, command: str, *args: str) -> None:
        try:
            getattr(self.repo.git, command)(*args)
        except git.GitCommandError as error:
            raise MachineError(
                f"the merge could not be committed: {complaint(error)}\nRun this again once that is mended."
            ) from None
