"""Workspaces for tests, and the real `agent` command to run in them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
from scripted_executor import ScriptedExecutor, costing

from agent.authoring.scaffold import init
from agent.loop.campaign import Campaign
from agent.proposers.base import Proposal
from agent.workspace import find_workspace
from evaluator import candidate_from

ROOT = Path(__file__).parent.parent
AGENT = [
    sys.executable,
    "-c",
    f"import sys; sys.path.append({str(ROOT)!r}); from agent.commands.cli import main; main()",
]

SPEC = """
description = "Twice the input."

[axes]
n = { min = 0 }

[args]
x = { shape = ["n"], dtype = "float32" }

[[workloads]]
n = [64, 4096, 1048576]
"""
REFERENCE = "def run(x):\n    return x * 2\n"
KERNEL = """import torch
import triton
import triton.language as tl

KNOBS = {"BLOCK": [256, 512, 1024]}
BLOCK = 256


@triton.jit
def twice(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, mask=at < n) * 2, mask=at < n)


def run(x):
    out = torch.empty_like(x)
    twice[(triton.cdiv(len(x), BLOCK),)](x, out, len(x), BLOCK)
    return out
"""
WRONG = KERNEL.replace("* 2,", "* 3,")


def reply(code, idea="Double it in one pass."):
    return f"Idea: {idea}\nPredicted gain: 1.5x\n\n### kernel.py\n```python\n{code}```\n"


def make_workspace(folder):
    """With the stock ops, and `twice`, which is quick to judge."""
    init(folder)
    (folder / "ops/twice/start").mkdir(parents=True)
    for name, text in {"spec.toml": SPEC, "reference.py": REFERENCE, "start/plain.py": KERNEL}.items():
        (folder / "ops/twice" / name).write_text(text)
    git(folder, "add", "ops")
    git(folder, "commit", "-m", "Add twice")
    return find_workspace(folder)


def campaign(workspace, op="twice", **script):
    return Campaign(workspace, workspace.op(op), ScriptedExecutor(**script), say=lambda text: None)


def submit(workspace, cost, files=None, op="twice", **script):
    """An iteration of a kernel that is said to take this many microseconds. PyTorch takes 10."""
    candidate = candidate_from({"kernel.py": costing(KERNEL, cost)} | (files or {}))
    return campaign(workspace, op, **script).run(Proposal(author="test", candidate=candidate))


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def commit_all(folder, message="Mine"):
    git(folder, "add", "--all")
    git(folder, "commit", "-m", message)


def git(folder, *args):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    return subprocess.run(["git", *identity, *args], cwd=folder, check=True, capture_output=True, text=True).stdout


def environment(**more):
    return {name: text for name, text in os.environ.items() if not name.startswith("OPENAI")} | more


def agent(folder, *args, expect=0, **env):
    command = [*AGENT, *map(str, args)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, env=environment(**env), timeout=600)
    return checked(done, expect)


def checked(done, expect):
    assert done.returncode == expect, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done


def lines(done):
    return [json.loads(line) for line in done.stdout.splitlines()]


def logged(folder, *args):
    return lines(agent(folder, "log", "--json", *args))


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
