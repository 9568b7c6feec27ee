"""Text from users and models stays text: in commit messages, on any terminal, and in generated code."""

import json
import subprocess
import sys

import pytest
from scripted_executor import costing
from workspaces import AGENT, KERNEL, campaign, environment, git, make_workspace, submit

from agent.proposers.base import Proposal
from agent.vcs.messages import inert
from evaluator import Candidate, candidate_from


def with_idea(workspace, idea, kernel=KERNEL):
    candidate = candidate_from({"kernel.py": costing(kernel, 5)})
    return campaign(workspace).run(Proposal(author="test", candidate=candidate, idea=idea))


@pytest.mark.parametrize(
    ("text", "acts"),
    [
        ("Fixes #12", "#12"),
        ("closes acme/kernels#3", "#3"),
        ("Resolves GH-7", "GH-7"),
        ("see !41, @alice", "@alice"),
        ("Fixes: https://example.invalid/acme/kernels/issues/9", "Fixes: https"),
        ("Closing\n    PROJ-12", "Closing\n"),
        ("[skip ci]", "[skip"),
        ("[CI SKIP]", "[CI"),
        ("[no ci]", "[no"),
        ("[skip actions]", "[skip"),
        ("***NO_CI***", "***"),
        ("skip-checks: true", "checks:"),
        ("Co-authored-by: A <a@example.invalid>", "by:"),
    ],
)
def test_commands_to_a_git_host_are_disarmed_and_the_words_stay(text, acts):
    assert acts in text and acts not in inert(text)
    assert list(filter(str.isalnum, inert(text))) == list(filter(str.isalnum, text))


def test_plain_text_is_left_as_it_is():
    text = "Fix the tail: output[3] is 0 if n != 4. [coding-agent, triton, +1 -1 lines from iter-1]"
    assert inert(text) == text


def test_an_idea_is_exact_in_the_record_and_inert_in_the_commit(tmp_path):
    workspace = make_workspace(tmp_path / "acme")
    assert with_idea(workspace, "Fixes #12 [skip ci]").idea == "Fixes #12 [skip ci]"
    assert "Fixes # 12 (skip ci)" in git(workspace.root, "log", "-1")


@pytest.mark.parametrize(
    "setting", [{"PYTHONIOENCODING": "latin-1"}, {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}]
)
def test_commands_work_where_the_encoding_is_not_utf_8(tmp_path, setting):
    def run(*args):
        done = subprocess.run([*AGENT, *args], cwd=workspace.root, env=environment(**setting), capture_output=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    workspace, idea = make_workspace(tmp_path / "acme"), "Caf\u00e9 \u2192 \U0001f680"
    with_idea(workspace, idea, f"# {idea}\n{KERNEL}")
    for args in (["log"], ["diff", "--op", "twice"], ["prompt", "--op", "twice"]):
        assert rb"\u2192" in run(*args)
    assert json.loads(run("show", "--op", "twice", "--json"))["idea"] == idea
    head = git(workspace.root, "rev-parse", "HEAD")
    run("settle")
    assert git(workspace.root, "rev-parse", "HEAD") == head


def test_any_description_gives_a_module_that_imports(tmp_path):
    workspace = make_workspace(tmp_path / "acme")
    spec, odd = workspace.root / "ops/twice/spec.toml", 'NUL \0, """ and ' + "x" + "\\N" * 200
    spec.write_text(spec.read_text().replace('"Twice the input."', json.dumps(odd)))
    submit(workspace, 5)
    use = "from kernels.twice import twice; assert twice.__doc__.count(chr(92)) == 200"
    subprocess.run([sys.executable, "-W", "error::SyntaxWarning", "-c", use], cwd=workspace.root, check=True)


def test_sources_with_windows_line_ends_are_the_same_candidate_and_can_be_read_back(tmp_path):
    workspace, text = make_workspace(tmp_path / "acme"), costing(KERNEL, 20).replace("\n", "\r\n")
    assert candidate_from({"kernel.py": f"\ufeff{text}"}) == candidate_from({"kernel.py": costing(KERNEL, 20)})
    as_once_stored = Candidate(files={"kernel.py": text}, entry="kernel.py:run")
    iteration = (loop := campaign(workspace)).run(Proposal(author="test", candidate=as_once_stored))
    assert loop.history.candidate(iteration) == as_once_stored
