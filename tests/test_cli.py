"""The `agent` command, as a user runs it."""

import os
import pty
import re
import shutil
import subprocess
import sys

import pytest
from workspaces import (
    AGENT,
    KERNEL,
    ROOT,
    WRONG,
    agent,
    environment,
    git,
    lines,
    logged,
    make_workspace,
    reply,
    submit,
    write,
)

from agent.workspace import find_workspace


@pytest.fixture
def root(tmp_path):
    return make_workspace(tmp_path / "my workspace").root


@pytest.mark.no_gpu
def test_installed_from_a_wheel_with_no_git_identity(tmp_path):
    source, site, home = tmp_path / "source", tmp_path / "site", tmp_path / "home"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "candidates", "*-*.json"))
    install = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "-q",
        "--no-deps",
        "--no-compile",
        "--no-build-isolation",
        "--target",
        site,
        source,
    ]
    subprocess.run(install, check=True, capture_output=True)
    shutil.rmtree(source)
    env = {name: text for name, text in environment().items() if not name.startswith(("GIT_", "XDG_"))}
    env |= {"PYTHONPATH": str(site), "HOME": str(home), "GIT_CONFIG_NOSYSTEM": "1"}

    def installed(name, *args, cwd):
        done = subprocess.run([site / "bin" / name, *args], cwd=cwd, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done

    installed("kernelyard", "init", "acme", cwd=tmp_path)
    assert list((tmp_path / "acme").glob("ops/renorm/start/best_*/kernel.cu"))
    done = installed("agent", "iterate", "--op", "rope", cwd=tmp_path / "acme")
    assert "built-in tuner" in done.stderr and "--model" in done.stderr
    assert "UNTIMED" in done.stdout and "registers" in done.stdout
    assert not re.search(r"\d ?(us|ms|x)\b", done.stdout) and "\x1b" not in done.stdout + done.stderr
    assert git(tmp_path / "acme", "log", "-1", "--format=%an: %s") == "Kernelyard: rope iter-1: UNTIMED\n"
    assert git(tmp_path / "acme", "status", "--porcelain") == ""
    assert "## Rules" in installed("agent", "prompt", "--op", "rope", cwd=tmp_path / "acme").stdout


@pytest.mark.no_gpu
def test_the_tuner_goes_on_from_the_history_until_nothing_is_left(root, warm_agent):
    warm_agent(root, "iterate", "--op", "twice")
    assert "nothing left to try" in warm_agent(root / "ops", "iterate", "--op", "twice", "--iters", "9").stdout
    assert [(each["iter"], each["verdict"], each["status"]) for each in logged(root, "--op", "twice")] == [
        (number, "UNTIMED", "passed") for number in (1, 2, 3)
    ]
    assert "-BLOCK = 256\n+BLOCK = 512" in agent(root, "diff", "--op", "twice", "2").stdout
    assert "-BLOCK = 512\n+BLOCK = 1024" in agent(root, "diff", "--op", "twice", "iter-2", "3").stdout
    assert "Try BLOCK=1024" in agent(root, "show", "--op", "twice").stdout
    assert not (root / "kernels/twice").exists()


@pytest.mark.no_gpu
def test_a_run_without_a_gpu_ends_with_what_it_checked_what_is_recorded_and_what_to_do(root, warm_agent):
    first = warm_agent(root, "iterate", "--op", "twice").stdout
    assert re.search(r"Checked: 1 candidate for sm_90: 1 right on \d+ cases", first)
    assert "Gained" not in first and "Recorded" not in first and "Next, with no GPU" in first.splitlines()[-1]
    submit(find_workspace(root), 4)
    assert re.search(
        r"Recorded: on .*, 1 win made twice .*2\.50x PyTorch", warm_agent(root, "iterate", "--op", "twice").stdout
    )


def test_a_workspace_without_the_stock_ops(tmp_path):
    assert "optimize" in agent(tmp_path, "init", "acme", "--empty").stdout
    root = tmp_path / "acme"
    assert lines(agent(root, "ops", "--json")) == [] and not git(root, "status", "--porcelain")
    assert "`agent add` makes one" in agent(root, "iterate", "--all", expect=2).stderr


def test_submit_takes_files_folders_and_replies_and_leaves_the_users_work_alone(root, tmp_path, warm_agent):
    write(root / "staged.txt", "mine")
    git(root, "add", "staged.txt")
    write(root / "ops/rope/spec.toml", "unsaved thoughts")
    write(root / ".git/hooks/pre-commit", "#!/bin/sh\nexit 1\n").chmod(0o755)
    before = git(root, "status", "--porcelain")
    write(tmp_path / "folder/helper.py", KERNEL)
    write(tmp_path / "folder/kernel.py", "from helper import run\n")
    saved = tmp_path / "saved reply.txt"
    saved.write_bytes(b"\xef\xbb\xbf" + reply(WRONG, "Clear \x1b[2J the <b>screen</b>.").replace("\n", "\r\n").encode())
    paths = [write(tmp_path / "one.py", KERNEL), tmp_path / "folder", saved, write(tmp_path / "empty.md", "No idea.")]
    command = ["submit", "--op", "twice", *paths, "--author", "coding-agent"]
    done = agent(root, *command, expect=1, XDG_CACHE_HOME="/proc/unwritable")
    records = logged(root)
    assert [each["status"] for each in records] == ["passed", "passed", "wrong", "compile_error"]
    assert (records[2]["author"], records[2]["predicted_gain"]) == ("coding-agent", 1.5)
    assert git(root, "status", "--porcelain") == before
    assert "\x1b" not in done.stdout + (root / "history/twice/LOG.md").read_text() + git(root, "log")
    assert not any(str(tmp_path) in path.read_text() for path in root.glob("history/twice/*"))

    replayed = re.search(r"Replay: agent (.*)", records[2]["reason"])[1].split()
    (again,) = lines(warm_agent(root, *replayed, "--json", expect=1))
    assert again["reason"] == records[2]["reason"]


def test_eval_answers_in_order_and_writes_nothing(root, tmp_path):
    paths = [
        write(tmp_path / f"{name}.py", text)
        for name, text in {"wrong": WRONG, "good": KERNEL, "broken": "def run(:"}.items()
    ]
    found = lines(agent(root, "eval", "--op", "twice", "--json", *paths, expect=1))
    assert [(each["path"], each["status"]) for each in found] == list(
        zip(map(str, paths), ["wrong", "passed", "compile_error"], strict=True)
    )
    assert (found[1]["limits"], found[1]["timed"]) == (["contiguous"], bool(found[1]["machine"]["gpu"]))
    assert git(root, "status", "--porcelain", "--ignored") == ""


@pytest.mark.no_gpu
def test_cuda_without_a_gpu_is_compiled_and_unchecked(root, warm_agent):
    cuda = next(ROOT.glob("kernels/rmsnorm_h128/*/kernel.cu")).parent
    assert "compiled for sm_90" in warm_agent(root, "eval", "--op", "rmsnorm_h128", cuda, expect=3).stdout
    warm_agent(root, "submit", "--op", "rmsnorm_h128", cuda)
    assert [(each["verdict"], each["status"]) for each in logged(root)] == [("UNTIMED", "unchecked")]


@pytest.mark.parametrize(
    ("args", "said"),
    [
        (["iterate", "--op", "ropes"], "Did you mean rope?"),
        (["prompt", "--op", "../ops/rope"], "there is no op"),
        (["log", "--op", "nothing"], "`agent ops` lists them"),
        (["show", "--op", "rope", "4"], "rope has no iteration 4"),
        (["diff", "--op", "rope", "latest"], "names no iteration"),
        (["eval", "--op", "rope", "missing.py"], "missing.py does not exist"),
        (["iterate", "--op", "rope", "--model", "m"], "OPENAI_API_KEY"),
        (["bench"], "nothing is promoted yet"),
        (["revert", "--op", "rope", "--reason", "why not"], "has been promoted"),
        (["init", "."], "would be overwritten"),
    ],
)
def test_bad_usage_names_the_cause(root, args, said):
    assert said in agent(root, *args, expect=2).stderr


@pytest.mark.parametrize(
    ("name", "text", "args", "said"),
    [
        ("ops/twice/spec.toml", "[axes", ["iterate", "--op", "twice"], "spec.toml: not valid TOML"),
        ("ops/twice/spec.toml", "", ["ops"], "args"),
        ("ops/twice/reference.py", "def run(y): ...", ["prompt", "--op", "twice"], "Make them agree"),
        ("ops/twice/reference.py", "def run(x): 1 / 0", ["iterate", "--op", "twice"], "ZeroDivisionError"),
        ("pyproject.toml", "[tool.agent]\nmodle = 'x'", ["ops"], "modle: unknown key"),
        ("pyproject.toml", "[project]", ["ops"], "agent init DIR"),
        ("prompts/write.j2", "{{ nothing }}", ["prompt", "--op", "twice"], "'nothing' is undefined"),
        ("history/twice/0001-a.json", "{", ["log"], "0001-a.json is damaged"),
        ("history/twice/0001-a.json", '{"format": 2}', ["log"], "upgrade"),
    ],
)
def test_a_broken_file_is_named(root, name, text, args, said, warm_agent):
    write(root / name, text)
    assert said in warm_agent(root, *args, expect=2).stderr


def test_a_reply_past_the_limit_is_refused(root, tmp_path):
    assert (
        "1,000,000 bytes"
        in agent(root, "submit", "--op", "twice", write(tmp_path / "a.md", "x" * 10**7), expect=2).stderr
    )


def test_a_workspaces_template_overrides_the_stock_one(root):
    write(root / "prompts/write.j2", '{% extends "base.j2" %}{% block task %}Mind the gap.{% endblock %}')
    prompt = agent(root, "prompt", "--op", "twice", "--lang", "cuda").stdout
    assert prompt.endswith("Mind the gap.\n") and "return x * 2" in prompt and "Write CUDA." in prompt


@pytest.mark.parametrize(
    "args", [["--help"], ["log"], ["show", "--op", "rope", "1"], ["ops"], ["prompt", "--op", "rope"]]
)
def test_quick_commands_load_no_heavy_library(args):
    imported = agent(ROOT, *args, PYTHONPROFILEIMPORTTIME="1").stderr
    assert "typer" in imported and not re.search(r"\| +(torch|triton|openai|git)$", imported, re.MULTILINE)


def test_doctor_reports_protections_and_no_secret(root):
    done = agent(root, "doctor", OPENAI_API_KEY="sk-hidden", OPENAI_BASE_URL="http://me:hidden@localhost:1/v1")
    assert "no network" in done.stdout and "http://localhost:1/v1, OPENAI_API_KEY is set" in done.stdout
    assert "hidden" not in done.stdout


def test_a_terminal_gets_live_progress(root):
    ours, theirs = pty.openpty()
    command = [*AGENT, "iterate", "--op", "twice", "--iters", "1"]
    process = subprocess.Popen(command, cwd=root, stdout=theirs, stderr=theirs, env=environment(TERM="xterm"))
    os.close(theirs)
    seen = b""
    with pytest.raises(OSError):  # how a terminal ends
        while True:
            seen += os.read(ours, 2**16)
    assert process.wait() == 0
    assert b"\x1b[2K" in seen and b"twice: starting the evaluator" in seen and b"iter-1" in seen


def test_the_repositorys_own_history_opens_and_its_kernels_are_unedited():
    from agent.history.store import History
    from agent.library import verify
    from agent.workspace import find_workspace

    workspace, without_champion = find_workspace(ROOT), set()
    for name in workspace.op_names():
        history = History(workspace, name)
        assert all(history.candidate(each) for each in history.all() if each.source_hash)
        assert verify.verify_files(workspace, workspace.op(name)).status == "passed"
        if routes := verify.recorded_routes(history).get("sm_90"):
            assert routes.spec_hash == workspace.op(name).hash
        else:
            without_champion.add(name)
    assert without_champion == {"rms_norm", "gated_mlp", "linear_loss"}


def test_in_a_shared_run_an_op_with_a_broken_file_drops_out(root, warm_agent):
    for path in root.glob("ops/*"):
        if path.name not in ("twice", "rope", "softmax", "swiglu"):
            shutil.rmtree(path)
    write(root / "ops/rope/spec.toml", "[axes")
    write(root / "kernels/softmax/__init__.py", "mine")
    write(root / "history/swiglu/0001-a.json", "{")
    done = warm_agent(root, "iterate", "--all", "--iters", "1", expect=2)
    assert sorted(re.findall(r"(\w+) dropped out", done.stderr)) == ["rope", "softmax", "swiglu"]
    assert logged(root, "--op", "twice")
