"""Writes again, from the records, the files that two people's iterations both change."""

import functools
import json
import re
import secrets

from agent.history.pages import log_pages
from agent.history.store import History
from agent.identity import RECORD
from agent.library import manifest
from agent.library.promote import op_files
from agent.library.runtime import runtime_files
from agent.library.verify import recorded_routes, verify_files
from agent.vcs.commit import Committer
from agent.vcs.merges import Merge
from agent.vcs.repo import refuse_unless_at_rest
from agent.workspace import Workspace, present
from evaluator import RUNTIME, InputError, is_source_name

OURS = ("candidates", "history", "kernels")
PAGE = re.compile(r"LOG\.md|log/\d{2,}01-\d{2,}00\.md")
CANDIDATE = re.compile(r"\d{4,}-[0-9a-f]+/.*")


def render_again(workspace: Workspace, restore: bool = False) -> str:
    """Concludes a merge that is under way, unless the user's own files are in conflict. `restore` drops edits."""
    committer = Committer(workspace.root)
    with committer.lock():
        refuse_unless_at_rest(committer.repo, merge_too=False)
        if committer.is_merging:
            conclude(workspace, Merge(committer), restore)
            return "The merge is committed, with every iteration of both sides."
        committer.finish()
        read = manifest.on_disk(workspace)
        edited = [name for op in workspace.recorded_ops() for name in manifest.edited(read, op)]
        refuse_edits([name for name in edited if not restore and "\n<<<<<<< " not in (read(name) or "")])
        committer.commit(rendered(workspace), "Write the logs and the promoted kernels again from the history")
        return "The logs and kernels/ are as the history says."


def conclude(workspace: Workspace, merge: Merge, restore: bool) -> None:
    """Our files are settled and staged even while others are in conflict: those may be another workspace's."""
    theirs = [name for name in merge.conflicts if not is_ours(workspace, name)]
    refuse_conflicts([name for name in theirs if name.startswith("ops/")])  # rendering reads those
    by_hand = changed_by_hand(workspace, merge)
    sides = [functools.partial(merge.read, side) for side in merge.sides]
    on_a_side = [name for read in sides for op in workspace.recorded_ops() for name in manifest.edited(read, op)]
    refuse_edits([name for name in by_hand + on_a_side if not restore and name.startswith("kernels/")])

    def write(files: dict[str, str | None]) -> None:
        merge.committer.keep_copies([name for name in merge.committer.replaced_by(files) if name in by_hand])
        merge.write(files)

    write(resolved := recovered(merge, [name for name in merge.conflicts if name not in theirs]))
    by_hand = [name for name in by_hand if name not in resolved]
    write(files := rendered(workspace))
    merge.stage(resolved | files)
    refuse_conflicts(theirs)
    merge.commit()


def changed_by_hand(workspace: Workspace, merge: Merge) -> list[str]:
    """Our logs and kernels that have changed since the merge stopped, other than by an earlier try at settling."""
    manifests = [manifest.RUNTIME_MANIFEST, *map(manifest.manifest_of, workspace.recorded_ops())]
    whole = {name for each in manifests for name in manifest.as_written(manifest.on_disk(workspace), each)}
    there = [f"{top}/{name}" for top in ("history", "kernels") for name in present(workspace.root / top)]
    ours = [name for name in there if name not in whole and not is_record(name) and is_ours(workspace, name)]
    return merge.changed_by_hand(ours)


def refuse_conflicts(names: list[str]) -> None:
    if names:
        raise InputError(
            f"{names[0]} is in conflict too. Resolve it, `git add` it, and run this again; "
            "if it is another workspace's, run `agent settle` there"
        )


def refuse_edits(names: list[str]) -> None:
    if names:
        raise InputError(
            f"{names[0]} was edited by hand or by git, and settling would overwrite that. "
            "Copy your change out, and run `agent settle --restore`"
        )


def is_ours(workspace: Workspace, path: str) -> bool:
    """Whether the tool writes a file of this path."""
    top, _, rest = path.partition("/")
    op, _, name = rest.partition("/")
    if top not in OURS:
        return False
    if top == "history":
        return bool(RECORD.fullmatch(name) or PAGE.fullmatch(name))
    if top == "candidates":
        return bool(CANDIDATE.fullmatch(name)) and is_source_name(name)
    if f"{top}/{op}" == manifest.RUNTIME_FOLDER:
        return path == manifest.RUNTIME_MANIFEST or (RUNTIME / name).is_file()
    is_copy = is_source_name(name) and (workspace.root / "candidates" / op / name).is_file()
    return (workspace.root / "history" / op).is_dir() and (is_copy or manifest.is_generated(name))


def is_record(path: str) -> bool:
    return path.startswith("history/") and path.endswith(".json")


def recovered(merge: Merge, conflicts: list[str]) -> dict[str, str | None]:
    """Files in conflict as their authors committed them: git takes some candidates for renamed kernels."""
    files: dict[str, str | None] = {}
    for name in conflicts:
        versions = merge.versions(name)
        files[name] = versions[0] if versions else None
        if is_record(name) and len(set(versions)) == 2:  # older records have no token, and so may share a name
            token = secrets.token_hex(3)
            record = json.dumps(json.loads(versions[1]) | {"token": token}, indent=1, ensure_ascii=False)
            files[f"{name.removesuffix('.json')}-{token}.json"] = record + "\n"
    return files


def rendered(workspace: Workspace) -> dict[str, str | None]:
    logs: dict[str, str | None] = {}
    kernels: dict[str, dict[str, str | None]] = {}
    for name in workspace.recorded_ops():
        history = History(workspace, name)
        pages = (f"log/{page}" for page in present(history.folder / "log"))
        logs |= {f"history/{name}/{page}": None for page in filter(PAGE.fullmatch, pages)}
        logs |= log_pages(name, history.entries(), everything=True)
        if (archs := recorded_routes(history)) and name in workspace.op_names():
            op = workspace.op(name)
            if is_in_conflict(workspace, name) or any(routes.spec_hash == op.hash for routes in archs.values()):
                kernels[name] = op_files(workspace, op, archs, {}, everything=True)
                if op.training and not History(workspace, op.folder).latest_routes():
                    kernels[op.folder] = op_files(workspace, workspace.op(op.folder), {}, {}, everything=True)
    runtime = runtime_files(workspace, but=kernels) if kernels else {}
    return logs | runtime | {path: text for files in kernels.values() for path, text in files.items()}


def is_in_conflict(workspace: Workspace, op: str) -> bool:
    """Otherwise kernels of an earlier spec stay as they were judged."""
    return verify_files(workspace, workspace.op(op)).failed
