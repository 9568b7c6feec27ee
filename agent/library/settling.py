"""Writes again, from the records, the files that two people's iterations both change."""

import json
import secrets
from pathlib import Path

from agent.history.pages import log_pages
from agent.history.store import History
from agent.library import promote
from agent.library.verify import recorded_routes
from agent.vcs.commit import Committer
from agent.vcs.journal import git, with_identity, write_files
from agent.workspace import Workspace, present
from evaluator import InputError

OURS = ("candidates", "history", "kernels")


def render_again(workspace: Workspace) -> str:
    """Concludes a merge that is under way, unless the user's own files are in conflict."""
    committer = Committer(workspace.root)
    with committer.lock():
        repo, root = with_identity(committer.repo), workspace.root
        if any(Path(repo.git_dir, name).exists() for name in ("rebase-merge", "rebase-apply")):
            raise InputError("a rebase would apply each iteration by itself. Run `git rebase --abort`, and merge")
        if not committer.is_merging:
            committer.finish()
            for op in workspace.recorded_ops():
                promote.refuse_to_overwrite_edits(workspace, op)
            committer.commit(rendered(workspace), "Write the logs and the promoted kernels again from the history")
            return "The logs and kernels/ are as the history says."
        conflicts = [Path(repo.working_dir, name).resolve() for name in repo.index.unmerged_blobs()]
        if theirs := [path for path in conflicts if not any(path.is_relative_to(root / name) for name in OURS)]:
            raise InputError(f"{theirs[0]} is in conflict too. Resolve it, `git add` it, and run this again")
        write_files(root, recovered(repo, root, conflicts), committer.state)
        write_files(root, rendered(workspace), committer.state)
        repo.git.add("--all", "--", *(str(root / name) for name in OURS if (root / name).exists()))
        repo.git.commit("--quiet", "--no-verify", "--no-edit", "--cleanup=strip")
        return "The merge is committed, with every iteration of both sides."


def recovered(repo: git.Repo, root: Path, conflicts: list[Path]) -> dict[str, str | None]:
    """Records and candidates as their authors committed them: git takes some for renamed kernels, and marks them up."""
    files: dict[str, str | None] = {}
    for path in conflicts:
        name, in_repo = path.relative_to(root).as_posix(), path.relative_to(Path(repo.working_dir).resolve()).as_posix()
        is_record = name.startswith("history/") and name.endswith(".json")
        sides = [
            repo.git.show(f"{side}:{in_repo}", strip_newline_in_stdout=False)
            for side in ("HEAD", "MERGE_HEAD")
            if (is_record or name.startswith("candidates/")) and repo.git.ls_tree(side, "--", in_repo)
        ]
        files |= {name: sides[0]} if sides else {}
        if is_record and len(sides) == 2:  # older records have no token, and so may share a name
            token = secrets.token_hex(3)
            record = json.dumps(json.loads(sides[1]) | {"token": token}, indent=1, ensure_ascii=False)
            files[f"{name.removesuffix('.json')}-{token}.json"] = record + "\n"
    return files


def rendered(workspace: Workspace) -> dict[str, str | None]:
    files: dict[str, str | None] = {}
    for name in workspace.recorded_ops():
        history = History(workspace, name)
        files |= {f"history/{name}/log/{page}": None for page in present(history.folder / "log")}
        files |= log_pages(name, history.entries(), everything=True)
        if (archs := recorded_routes(history)) and name in workspace.op_names():
            op = workspace.op(name)
            if is_in_conflict(workspace, name) or any(routes.spec_hash == op.hash for routes in archs.values()):
                files |= promote.promotion(workspace, op, archs, {}, everything=True)
    return files


def is_in_conflict(workspace: Workspace, op: str) -> bool:
    """Otherwise kernels of an earlier spec stay as they were judged."""
    try:
        return bool(promote.edits(workspace, op))
    except InputError:
        return True
