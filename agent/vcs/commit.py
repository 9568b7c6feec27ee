"""Writes an iteration's files and commits them: all or nothing, however the command ends.

The change is first saved whole in a journal. A process of its own, which signals to the command do not reach,
then applies it. If that is killed too, the next command applies the journal again.
"""

import contextlib
import json
import logging
import shutil
import subprocess
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from filelock import BaseFileLock, FileLock
from pydantic import BaseModel

from agent.vcs import journal
from agent.vcs.messages import inert
from agent.vcs.repo import (
    Blocked,
    branch_of,
    committed,
    merged_commits,
    open_repo,
    refuse_unless_at_rest,
    top_of,
    uncommitted,
)
from agent.vcs.state import JOURNAL, follow_move, place_aside, set_aside, share_out_old_state, state_folder
from agent.workspace import find_workspace, text_of
from evaluator import MachineError

log = logging.getLogger(__name__)


class Change(BaseModel):
    """What a journal holds: one commit, and the place where it belongs."""

    files: dict[str, str | None]  # by path in the workspace; None deletes a file
    message: str
    settles: list[str]  # saved replies to delete with it, by path in the state's folder
    also: list[str] = []  # files to commit as they are
    branch: str = ""
    before: dict[str, str] | None = None  # the ids that HEAD had for `files`

    @property
    def subject(self) -> str:
        return self.message.partition("\n")[0]


class Committer:
    """Commits one workspace's changes, and nothing else of its repository."""

    def __init__(self, root: Path) -> None:
        self.root, self.repo = root.resolve(), open_repo(root.resolve())
        self.state = state_folder(self.repo, self.root)
        self.state.mkdir(parents=True, exist_ok=True)
        self.journal = self.state / JOURNAL
        with self.lock():
            share_out_old_state(self.repo)
            follow_move(self.repo, self.root, find_workspace(root).settings.package)

    def lock(self) -> BaseFileLock:
        """One for the repository, since its workspaces share git's index. The system frees it when its holder dies."""
        return FileLock(state_folder(self.repo, top_of(self.repo)) / "history.lock")

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Ready for a commit."""
        with self.lock():
            refuse_unless_at_rest(self.repo)
            self.finish()
            yield

    @property
    def is_merging(self) -> bool:
        return bool(merged_commits(self.repo))

    def commit(
        self, files: Mapping[str, str | None], message: str, settles: Sequence[Path] = (), also: Sequence[str] = ()
    ) -> None:
        """Call under the lock. None deletes a file. `settles` are saved replies to delete with it."""
        change = Change(
            files=dict(files),
            message=inert(message),
            settles=[str(path.relative_to(self.state)) for path in settles],
            also=list(also),
            branch=branch_of(self.repo),
            before=committed(self.root, files),
        )
        if not change.branch:
            log.warning("HEAD is detached, so this commit is on no branch. `git switch -c NAME` keeps it.")
        journal.write_whole(self.journal, json.dumps(change.model_dump()), self.state)
        self.apply(change)

    def finish(self) -> None:
        """Commit what an earlier command left in the journal."""
        with FileLock(self.state / journal.APPLYING):  # that command's process may still be at it
            change = self.unfinished() if self.journal.exists() else None
        if change:
            self.apply(change)

    def unfinished(self) -> Change | None:
        try:
            change = Change.model_validate(json.loads(self.journal.read_bytes()))
        except ValueError:
            set_aside(self.state, self.journal, "The journal of an unfinished commit can't be read")
            return None
        if change.branch != branch_of(self.repo) and change.branch in self.repo.heads:
            raise Blocked(
                f"`{change.subject}` is not yet committed, and belongs on the branch {change.branch}. "
                f"Run `git switch {change.branch}` here and then this again; or give it up by deleting {self.journal}"
            )
        if overtaken := self.changed_since(change):
            why = f"`{change.subject}` was never committed, and would undo later changes to {overtaken[0]}"
            set_aside(self.state, self.journal, why)
            return None
        return change

    def changed_since(self, change: Change) -> list[str]:
        """The files that HEAD now has neither as the change found them, nor as it would leave them."""
        now = committed(self.root, change.files)

        def is_done(name: str) -> bool:
            text = self.repo.git.cat_file("blob", now[name], strip_newline_in_stdout=False) if name in now else None
            return text == change.files[name]

        before = now if change.before is None else change.before
        return [name for name in change.files if now.get(name) != before.get(name) and not is_done(name)]

    def apply(self, change: Change) -> None:
        self.keep_copies(uncommitted(self.repo, self.root, self.replaced_by(change.files)))
        command = [sys.executable, "-P", journal.__file__, str(self.journal), str(self.root)]
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, start_new_session=True
        )
        _, said = process.communicate()
        if process.returncode:
            raise MachineError(
                f"`{change.subject}` could not be committed: {said.decode(errors='replace').strip()[-600:]}\n"
                "It is saved, and the next command commits it once that is mended."
            )

    def replaced_by(self, files: Mapping[str, str | None]) -> list[str]:
        return [name for name, text in files.items() if text_of(self.root / name) not in (None, text)]

    def keep_copies(self, names: Collection[str]) -> None:
        """For files that are about to be replaced, and hold something that git does not."""
        for name in names:
            copy = shutil.copy(self.root / name, place_aside(self.state, name))
            log.warning("%s had changes that were never committed. They are kept in %s", name, copy)

    def new_files(self, names: Collection[str]) -> list[str]:
        """Those that exist, and that HEAD lacks. A file behind a link lies outside the repository."""
        known, paths = committed(self.root, names), {name: self.root / name for name in names}
        return [name for name, path in paths.items() if name not in known and path.is_file() and path.resolve() == path]
