"""Where a workspace keeps what is not yet committed: its journal, its saved replies, and what was set aside.

That is .git/kernelyard/ for a workspace at the top of its repository, and a folder below that for any other.
Nothing in it names an absolute path, so it moves with the repository.
"""

import contextlib
import json
import logging
import os
import shutil
import time
from pathlib import Path
from urllib.parse import quote, unquote

from agent.vcs.journal import git, write_whole
from agent.vcs.repo import branch_of, top_of

JOURNAL, REPLIES, OWNER = "journal.json", "replies", "owner"

log = logging.getLogger(__name__)


def state_folder(repo: git.Repo, root: Path) -> Path:
    common, place = Path(repo.git_dir, "kernelyard"), root.resolve().relative_to(top_of(repo))
    return common / "workspaces" / quote(bytes(place), safe="") if place.parts else common


def place_aside(state: Path, name: str) -> Path:
    """A new path for something that the tool can't use and must not delete."""
    path = state / "set-aside" / str(time.time_ns()) / name
    path.parent.mkdir(parents=True)
    return path


def set_aside(state: Path, path: Path, why: str) -> None:
    log.warning("%s. It is set aside as %s", why, shutil.move(path, place_aside(state, path.name)))


def has_ops(root: Path) -> bool:
    return any(root.glob("ops/*/spec.toml"))


def move(path: Path, target: Path) -> None:
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        path.rename(target)


def follow_move(repo: git.Repo, root: Path, package: str) -> None:
    """A workspace that has moved inside its repository is known by its package's name, and takes its state along.

    One that was last seen on another branch may only be absent from this one, and keeps its own.
    """
    top, ours, branch = top_of(repo), state_folder(repo, root), branch_of(repo)
    common = state_folder(repo, top)
    for owner in [*common.glob(OWNER), *common.glob(f"workspaces/*/{OWNER}")]:
        state = owner.parent
        was = top if state == common else top / unquote(state.name, errors="surrogateescape")
        its_package, _, its_branch = os.fsdecode(owner.read_bytes()).partition(" ")
        is_elsewhere = its_branch != branch and its_branch in repo.heads
        if state != ours and its_package == package and not is_elsewhere and not has_ops(was):
            for path in [*state.glob(JOURNAL), *state.glob(f"{REPLIES}/*/*.json")]:
                move(path, ours / path.relative_to(state))
    (ours / OWNER).write_bytes(os.fsencode(f"{package} {branch}"))


def share_out_old_state(repo: git.Repo) -> None:
    """The first release kept one journal, with absolute paths, and one inbox for all of a repository's workspaces."""
    top = top_of(repo)
    common = state_folder(repo, top)
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):  # there is none of that kind
        old = json.loads((common / JOURNAL).read_bytes())
        parts = Path(old.pop("root")).parts  # the repository may have moved since
        root = next(filter(has_ops, (top.joinpath(*parts[at:]) for at in range(1, len(parts)))), top)
        old["settles"] = ["/".join(Path(path).parts[-3:]) for path in old["settles"]]
        write_whole(common / JOURNAL, json.dumps(old), common)
        move(common / JOURNAL, state_folder(repo, root) / JOURNAL)
    for reply in [path for path in common.glob(f"{REPLIES}/*/*.json") if path.stem.isdecimal()]:
        pattern = f":(glob)**/ops/{reply.parent.name}/spec.toml"
        specs = repo.git.ls_files("-z", "--cached", "--others", "--exclude-standard", pattern).split("\0")[:-1]
        if len(specs) == 1:
            move(reply, state_folder(repo, (top / specs[0]).parents[2]) / reply.relative_to(common))
        elif specs:
            set_aside(common, reply, f"A saved reply is for {reply.parent.name}, which several workspaces have")
