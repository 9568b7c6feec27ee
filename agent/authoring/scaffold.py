"""Makes a new workspace."""

import json
import re
from pathlib import Path

from agent.templating import render_template
from agent.vcs.commit import Committer
from agent.vcs.repo import enclosing_repo, new_repo, refuse_unless_at_rest, require_git
from agent.workspace import present, stock, stock_kernels
from evaluator import REQUIRES, TRAINING, InputError

IGNORED = "__pycache__/\n*.egg-info/\n/build/\n/dist/\n.venv/\n"


def package_name(folder: Path) -> str:
    stem = re.sub(r"[^a-z0-9]+", "_", folder.name.lower()).strip("_")
    return f"{stem}_kernels" if stem[:1].isalpha() else f"my_{stem}_kernels".replace("__", "_")


def stock_files() -> dict[str, str]:
    """The stock ops. Their promoted kernels come as starting candidates, to be judged again on this user's GPU."""
    files = {f"ops/{name}": (stock("ops") / name).read_text("utf-8") for name in present(stock("ops"))}
    for table in sorted(stock_kernels().glob("*/routes.json")):
        archs = json.loads(table.read_bytes())["archs"]
        for kernel in (kernel for routes in archs.values() for kernel in routes["kernels"].values()):
            folder = table.parent / kernel["folder"]
            op = table.parent.name
            start = f"{op}/start" if f"ops/{op}/spec.toml" in files else f"{op.removesuffix(TRAINING)}/start{TRAINING}"
            for name in present(folder):
                files[f"ops/{start}/best_{kernel['iter']:02}/{name}"] = (folder / name).read_text("utf-8")
    return files


def init(folder: Path, with_stock: bool = True) -> str:
    """Returns the name that its kernels are imported under. It overwrites nothing, and joins a repository around it."""
    require_git()
    root, package = folder.resolve(), package_name(folder.resolve())
    files = stock_files() if with_stock else {"ops/.gitkeep": ""}
    files |= {"pyproject.toml": render_template("pyproject.toml.j2", package=package, requires=REQUIRES)}
    files |= {f"{name}/.gitkeep": "" for name in ("candidates", "history", "kernels")}
    if root.exists() and not root.is_dir():
        raise InputError(f"{folder} is a file; give `agent init` a folder")
    if taken := [name for name in files if (root / name).exists()]:
        raise InputError(
            f"{folder / min(taken, key=len)} exists, and would be overwritten; give `agent init` a new folder"
        )
    files |= {} if (root / ".gitignore").exists() else {".gitignore": IGNORED}
    files |= {} if (root / "AGENTS.md").exists() else {"AGENTS.md": render_template("AGENTS.md.j2", package=package)}
    if repo := enclosing_repo(root):
        refuse_unless_at_rest(repo)
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text, encoding="utf-8")
    if not repo:
        new_repo(root)
    committer = Committer(root)
    with committer.locked():
        committer.commit({}, "Start a Kernelyard workspace", also=committer.new_files(files))
    return package
