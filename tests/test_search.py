"""The search's choices and limits, with scripted replies and scripted times."""

import cProfile
import importlib.metadata
import pstats
import re
import threading

import pytest
from scripted_executor import ScriptedExecutor, costing
from workspaces import KERNEL, ROOT, campaign, make_workspace, reply

from agent.commands.campaign import prompt as print_prompt
from agent.loop.campaign import Campaign
from agent.loop.limits import Limits
from agent.loop.search import Search
from agent.prompt.rendering import render, template_folders, tokens_in
from agent.proposers.base import from_reply, from_sources
from agent.proposers.completion import Completion
from agent.proposers.model import Model
from agent.workspace import Prices, Workspace
from evaluator import Counters, InputError, Machine, MachineError, candidate_from

PLAIN = KERNEL.replace('KNOBS = {"BLOCK": [256, 512, 1024]}\n', "")


@pytest.fixture
def workspace(tmp_path):
    made = make_workspace(tmp_path / "acme")
    (made.root / "ops/twice/start/plain.py").unlink()
    return Workspace(made.root, made.settings.model_copy(update={"prices": Prices(input=1000, output=2000)}))


class Replies:
    """Answers with kernels that take these times; `None` is one that is wrong. The last is repeated."""

    def __init__(self, *costs, code=PLAIN, before=lambda number: None):
        self.costs, self.code, self.before, self.prompts = costs, code, before, []

    def complete(self, prompts):
        self.prompts.append(prompt := next(iter(prompts)))
        self.before(number := len(self.prompts))
        cost = self.costs[min(number, len(self.costs)) - 1]
        code = f"# reply {number}\n" + (self.code + "# wrong\n" if cost is None else costing(self.code, cost))
        return Completion(prompt, reply(code, f"Idea number {number}."), None, 100, 50)


def scripted(job):
    if job.counters:
        return {"status": "passed", "counters": Counters(workload="n=64", kernels={"twice": {"L2 hits": 12}})}
    return "# wrong" in job.candidate.files["kernel.py"] and {"status": "wrong", "reason": "output[0] is 3"}


def search(workspace, replies, ops=("twice",), executor=None, parallel=1, hint="", **limits):
    executor = executor or ScriptedExecutor(on_job=scripted)
    campaigns = [Campaign(workspace, workspace.op(op), executor, say=lambda text: None) for op in ops]
    return Search(campaigns, Model("m", replies, template_folders(workspace)), Limits(**limits), parallel, hint=hint)


def test_the_prompt_command_prints_what_the_loop_sends_on_a_gpu(workspace, monkeypatch, capsys):
    executor, raced = ScriptedExecutor(), ScriptedExecutor.race
    executor.card.versions = {"triton": importlib.metadata.version("triton")}
    written = {"generated": "    triton_doubling.run(x)"}
    monkeypatch.setattr(executor, "race", lambda race: raced(executor, race).model_copy(update=written))
    monkeypatch.setattr("agent.commands.campaign.detect_machine", lambda _: Machine(gpu="Scripted", arch="sm_90"))
    monkeypatch.chdir(workspace.root)
    replies = Replies(5, 4, before=lambda number: print_prompt("twice"))
    assert len(list(search(workspace, replies, executor=executor, iters=2))) == 2
    assert capsys.readouterr().out == "".join(replies.prompts) and "triton_doubling" in replies.prompts[0]


def test_a_repair_is_bounded_and_each_idea_is_on_record_with_its_prediction(workspace):
    replies = Replies(5, None, None, None, 5.01, 4)
    done = list(search(workspace, replies, iters=6, hint="Mind the tail."))
    assert [(each.purpose, each.parent, each.finding) for each in done] == [
        ("write", None, "confirmed"),
        ("speed_up", 1, "untested"),
        ("repair", 2, "untested"),
        ("repair", 3, "untested"),
        ("speed_up", 1, "refuted"),
        ("speed_up", 1, "confirmed"),
    ]
    assert "iter-2 FAILED, triton, untested, as its code was broken" in replies.prompts[-1]
    assert "iter-5 FLAT, triton, refuted, predicted 1.50x, measured " in replies.prompts[-1]
    assert all("The user says: Mind the tail." in prompt for prompt in replies.prompts)
    stable = replies.prompts[0].partition("## Where things stand")[0]
    assert len(stable) > 2000 and all(prompt.startswith(stable) for prompt in replies.prompts)


def test_a_plateau_brings_other_parents_counters_and_another_language(workspace):
    replies = Replies("5 if n < 9999 else 1.5", "5.5 if n < 9999 else 1.6", "6 if n < 9999 else 1.6", 9)
    done = list(search(workspace, replies, iters=6))
    assert [(each.purpose, each.parent) for each in done[1:5]] == [("speed_up", 1)] * 2 + [
        ("speed_up", 3),
        ("rethink", 1),
    ]
    assert "The most is left to gain at: n=64; n=4096." in replies.prompts[1]
    assert [each.profiled for each in done] == [None, None, None, "iter-1", None, None]
    assert "Write CUDA." in replies.prompts[4] and "Nsight Compute, twice at n=64: L2 hits 12%" in replies.prompts[4]
    assert "Write Triton or CUDA." in replies.prompts[5] and "Start afresh" in replies.prompts[5]


def test_only_a_promising_reply_has_its_knobs_swept(workspace):
    done = list(search(workspace, Replies("11 if BLOCK == 256 else 2048 / BLOCK", 9, None, code=KERNEL), iters=3))
    assert [(each.verdict, len(each.sweep)) for each in done] == [("WIN", 3), ("LOST", 0), ("FAILED", 0)]
    assert "BLOCK = 1024\n" in (workspace.kernels("twice") / done[0].folder / "kernel.py").read_text()


def test_knobs_that_are_faster_but_wrong_do_not_spoil_the_reply(workspace):
    def wrong_when_checked(job):
        return job.check and "BLOCK = 1024" in job.candidate.files["kernel.py"] and {"status": "wrong", "reason": "no"}

    executor = ScriptedExecutor(on_job=wrong_when_checked)
    (won,) = search(workspace, Replies("2048 / BLOCK", code=KERNEL), executor=executor, iters=1)
    assert won.verdict == "WIN" and "BLOCK=256" in won.idea


def test_a_source_that_has_been_seen_is_not_evaluated_again(workspace):
    executor = ScriptedExecutor(on_job=scripted)
    campaign = Campaign(workspace, workspace.op("twice"), executor, say=lambda text: None)
    proposals = [from_reply(reply(code), "test") for code in (costing(KERNEL, "2048 / BLOCK"), KERNEL + "# wrong\n")]
    for proposal in proposals:
        campaign.run(proposal)
    executor.jobs.clear()
    assert [(each.verdict, each.repeats) for each in map(campaign.run, proposals)] == [("FLAT", 1), ("FAILED", 2)]
    assert not executor.jobs
    assert campaign.run(proposals[1].model_copy(update={"again": True})).repeats is None
    executor.card = executor.card.model_copy(update={"gpu": "Another"})
    assert campaign.run(proposals[1]).repeats is None


def test_replies_are_written_while_others_are_judged(workspace):
    together = threading.Barrier(3, timeout=60)
    replies = Replies(5, 4, 3, before=lambda number: number <= 3 and together.wait())
    done = list(search(workspace, replies, parallel=3, iters=5))
    assert sorted(each.iter for each in done) == [1, 2, 3, 4, 5] and len(replies.prompts) == 5
    assert len(set(replies.prompts[:3])) == 3


def test_when_the_server_fails_the_replies_on_their_way_are_still_judged(workspace):
    failed = threading.Event()

    def fail_second(number):
        if number == 2:
            failed.set()
            raise MachineError("no credit")
        failed.wait(60)

    done = []
    with pytest.raises(MachineError, match="no credit"):
        done.extend(search(workspace, Replies(5, before=fail_second), parallel=2, iters=9))
    assert done and done[0].verdict == "WIN"


@pytest.mark.parametrize(
    ("limits", "count", "why"),
    [
        ({"iters": 2}, 2, "the limit of 2 iterations"),
        ({"tokens": 500}, 3, "the limit of 500 tokens"),
        ({"money": 0.5}, 2, "the limit of 0.5"),
        ({"patience": 2}, 4, "2 iterations in a row won nothing"),
        ({"roofline": 0.9}, 2, "of the speed that the roofline allows"),
        ({"minutes": 0}, 0, "the limit of 0 minutes"),
    ],
)
def test_each_limit_ends_the_run_and_is_named(workspace, limits, count, why):
    run = search(workspace, Replies(5, 2.5), parallel=3 if "tokens" in limits else 1, **limits)
    done = list(run)
    stopped, gained, spent = run.account.lines(run.why)
    assert len(done) == count and why in stopped
    if count:
        assert float(gained.split()[2].rstrip("x,")) == pytest.approx(4, rel=0.02)
        assert f"{100 * count} tokens in and {50 * count} out, {0.2 * count:.4g} at" in spent and done[0].cost == 0.2


def test_time_running_out_does_not_wait_for_a_reply(workspace):
    never = threading.Event()
    run = search(workspace, Replies(5, before=lambda number: never.wait(600)), minutes=0.02)
    assert not list(run) and "minutes" in run.why


def test_all_ops_share_a_run_by_what_is_left_and_learn_from_each_other(workspace):
    (workspace.root / "ops/thrice").mkdir()
    for name in ("spec.toml", "reference.py"):
        (workspace.root / "ops/thrice" / name).write_text(
            (workspace.root / "ops/twice" / name).read_text().replace("* 2", "* 3")
        )
    list(search(workspace, Replies(5, 2.3), iters=2))
    replies = Replies(9, 8, 7)
    assert [each.op for each in search(workspace, replies, ops=("twice", "thrice"), iters=3)] == ["thrice"] * 3
    assert "- twice (triton), " in replies.prompts[0] and "Idea number 2." in replies.prompts[0]
    campaign = Campaign(workspace, workspace.op("rmsnorm_h128"), ScriptedExecutor(), say=lambda text: None)
    assert "twice" not in render(campaign.context("triton"), template_folders(workspace)).partition("## The form")[2]


def test_a_prompt_keeps_to_its_budget_after_a_thousand_iterations(workspace):
    win, lost = search(workspace, Replies(5, 9), iters=2)
    for number in range(3, 1001):
        copy = lost.model_copy(update={"iter": number, "idea": f"Attempt {number}. " + "More words. " * 40})
        (workspace.root / "history/twice" / copy.file).write_text(copy.model_dump_json())
        (workspace.root / "candidates/twice" / copy.folder).symlink_to(lost.folder)
    for budget in (16_000, 4000):
        tight = Workspace(workspace.root, workspace.settings.model_copy(update={"prompt_tokens": budget}))
        campaign = Campaign(tight, tight.op("twice"), ScriptedExecutor(), say=lambda text: None)
        prompt = render(campaign.context(), template_folders(tight))
        assert tokens_in(prompt) <= budget
        assert win.idea in prompt and "Attempt 1000." in prompt and "more are left out" in prompt


def test_among_several_ops_one_with_a_broken_reference_drops_out(workspace):
    def broken(job):
        if job.op.name == "swiglu":
            raise InputError("its reference fails")

    (workspace.root / "ops/swiglu/start").rename(workspace.root / "aside")
    run = search(workspace, Replies(5), ops=("swiglu", "twice"), executor=ScriptedExecutor(on_job=broken), iters=2)
    assert [each.op for each in run] == ["twice"] * 2 and "for swiglu, there was an error: its reference" in run.why
    assert len(list(workspace.root.glob(".git/kernelyard/replies/swiglu/*.json"))) == 1


def test_a_reply_from_a_machine_without_a_gpu_is_tuned_once(workspace):
    laptop = ScriptedExecutor(on_job=lambda job: {"status": "passed"})
    laptop.card.gpu = None
    (untimed,) = search(workspace, Replies("2048 / BLOCK", code=KERNEL), executor=laptop, iters=1)
    (timed,) = search(workspace, Replies(), iters=0)
    assert (untimed.verdict, timed.verdict, len(timed.sweep)) == ("UNTIMED", "WIN", 3)
    assert not list(search(workspace, Replies(), iters=0))


def test_only_an_edit_of_an_iteration_or_a_reply_gets_a_parent(workspace):
    def parent(proposal, asked=None):
        return loop.answer(proposal, asked).parent

    def file(code):
        return from_sources(candidate_from({"kernel.py": code}), "user")

    loop, other = campaign(workspace), (ROOT / "tests/evaluator/samples/relu/plain.py").read_text()
    assert parent(file(costing(PLAIN, 5))) is None
    assert parent(file(costing(other, 20))) is None
    assert parent(file(costing(other.replace("import torch", "import torch\nUNUSED = 12345"), 21))) == 2
    assert parent(file(costing(PLAIN.replace("BLOCK = 256", "BLOCK = 128"), 20))) == 1
    asked = loop.context()
    assert [parent(from_reply(text, "user"), asked) for text in ("No code.", "None here either.")] == [1, 1]


def test_the_work_for_a_prompt_and_a_job_grows_in_step_with_the_workloads(workspace):
    def calls(count):
        spec.write_text(re.sub(r"n = \[.*\]", f"n = {list(range(9, 9 * count + 1, 9))}", spec.read_text()))
        loop = campaign(workspace)
        with cProfile.Profile() as profile:
            render(loop.context(), template_folders(workspace))
            loop.jobs().first(loop.op.baseline), loop.jobs().beside(list(loop.op.spec.calls))
        return pstats.Stats(profile).total_calls

    spec = workspace.root / "ops/twice/spec.toml"
    assert calls(1000) < 5 * calls(250)
