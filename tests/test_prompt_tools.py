"""A prompt teaches the tools that its op and its card can use, and no others."""

import pytest
from scripted_executor import costing
from workspaces import KERNEL, ROOT, campaign, make_workspace, reply, submit

from agent.prompt.rendering import render, template_folders
from agent.proposers.base import from_reply
from evaluator.judge.compare import ELEMENT_FACTOR, RMS_FACTOR

EXAMPLES = ROOT / "prompts/examples"
TOPICS = {
    "tensor maps": "launch.tensor_map(tensor, box",
    "wgmma": (EXAMPLES / "tma_matmul.cu").read_text().strip(),
    "gluon": (EXAMPLES / "gluon_matmul.py").read_text().strip(),
    "packing": (EXAMPLES / "prepared.py").read_text().strip(),
    "clusters": "`cluster=2`",
    "dependent launch": "A programmatic dependent launch starts",
}
HOPPER = {"clusters", "dependent launch"}
TENSOR_CORES = HOPPER | {"tensor maps", "wgmma", "gluon"}


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    return make_workspace(tmp_path_factory.mktemp("tools") / "acme")


def prompt(workspace, op, arch="sm_90", language=None):
    return render(campaign(workspace, op, arch=arch).context(language), template_folders(workspace))


@pytest.mark.parametrize(
    ("op", "arch", "language", "topics"),
    [
        ("twice", "sm_90", None, HOPPER),
        ("attention_prefill", "sm_90", None, TENSOR_CORES),
        ("w4a16_gemm", "sm_90", None, TENSOR_CORES | {"packing"}),
        ("w4a16_gemm", "sm_90", "triton", {"dependent launch", "packing"}),
        ("w4a16_gemm", "sm_80", None, {"packing"}),
        ("gemm_swiglu", "sm_100", None, HOPPER | {"tensor maps"}),
    ],
)
def test_what_is_taught(workspace, op, arch, language, topics):
    text = prompt(workspace, op, arch, language)
    assert {name for name, words in TOPICS.items() if words in text} == topics


def test_the_stated_allowance_is_the_evaluators(workspace):
    text = prompt(workspace, "twice")
    assert f"is {ELEMENT_FACTOR:g} times PyTorch's own worst error" in text and "for the RMS it is twice" in text
    assert RMS_FACTOR == 2


def test_a_late_failure_keeps_its_times_and_is_dropped_once_it_is_mended(tmp_path):
    workspace = make_workspace(tmp_path / "acme")
    submit(workspace, 5, on_job=lambda job: job.sanitize and {"status": "rule_broken", "reason": "a race"})
    assert "and was timed: 5.00 us at n=64" in prompt(workspace, "twice")
    assert campaign(workspace).answer(from_reply(reply(costing(KERNEL, 6)), "test")).verdict == "WIN"
    assert "The last failure" not in prompt(workspace, "twice")
