"""Racecheck's reports: those that it can back reject, and the others do not."""

import pytest
import torch
from judging import SAMPLES, replaced

from evaluator import Job, candidate_from, read_candidate, read_op
from evaluator.runner import races
from evaluator.runner.without_products import WithoutProducts

READ, WRITE = "twice(float4 *)+0x350 in ring.cu:37", "twice(float4 *)+0xad0 in ring.cu:28"
ARRIVE = 'asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];"'
ELECTED = {ARRIVE: '__syncwarp(); if (lane == 0) asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], 32;"'}
AT_ONE_SIZE = {ARRIVE: "__syncwarp(); if (tiles != 64 || lane == 0) " + ARRIVE.replace('[%0];"', '[%0], %1;"')}
AT_ONE_SIZE['"r"(empty + 8 * stage) :'] = '"r"(empty + 8 * stage), "r"(tiles == 64 ? 32 : 1) :'
WAIT = "if (turn >= 2) wait(empty + 8 * stage, 1 - parity);"
UNORDERED = {WAIT: "if (turn >= 2) { wait(full + 8 * stage, 1 - parity); __nanosleep(5000); }"}
BESIDE = "__shared__ volatile int seen[64]; seen[threadIdx.x] = lane;\nif (seen[63 - threadIdx.x] < 0) return;\n"


def test_racecheck_gets_zeros_for_a_librarys_products_in_the_backward_too():
    x, out = torch.ones(1, 2, 3, 8, requires_grad=True), torch.ones(3, 3)
    with WithoutProducts():
        products = x @ x.mT, torch.nn.functional.scaled_dot_product_attention(x, x, x)
        assert torch.mm(out + 1, out + 1, out=out) is out
        (total := sum((each + 1).sum() for each in products)).backward()
    assert total == 18 + 48 and not out.any() and not x.grad.any()


def hazards(threads, write=WRITE):
    for thread in threads:
        yield "========= Error: Potential WAR hazard detected at __shared__ 0x400 in block (0,0,0) :"
        yield f"=========     Read Thread ({thread},0,0) at {READ}"
        yield f"=========     Write Thread ({thread % 32},0,0) at {write}"


@pytest.mark.parametrize(("threads", "real"), [(range(33, 64), False), (range(32, 64), True), ([32], True)])
def test_a_race_is_real_unless_only_the_lanes_that_do_not_arrive_have_it(threads, real):
    log = f"========= Error: Race reported between Read access at {READ}\n"
    log += f"=========     and Write access at {WRITE} [496 hazards]\n"
    (pair,) = races.reported(log)
    assert races.backed(hazards(threads)) == {pair: real}


@pytest.mark.parametrize("threads", [[63], range(35, 64, 4)])
def test_lanes_that_read_one_address_settle_nothing(threads):
    assert races.backed(hazards(threads)) == {}


@pytest.mark.parametrize(("first", "real"), [(33, False), (32, True)])
def test_the_instructions_of_an_unrolled_copy_count_as_one(first, real):
    log = [*hazards(range(first, 48)), *hazards(range(48, 64), WRITE.replace("0xad0", "0xaf0"))]
    assert races.backed(log) == {races.pair(READ, WRITE): real}


def sanitized(executor, edits):
    ring = read_candidate(SAMPLES / "pipeline/ring.py")
    candidate = candidate_from(ring.files | {"ring.cu": replaced(ring.files["ring.cu"], edits)})
    found = executor.evaluate(
        Job(op=read_op(SAMPLES / "pipeline"), candidate=candidate, seed=1, check=False, sanitize=True)
    )
    if found.sanitizers.get("racecheck") == "not installed":
        pytest.skip("needs compute-sanitizer")
    return found


@pytest.mark.gpu
def test_a_report_on_an_address_that_lanes_share_says_how_to_settle_it(executor):
    found = sanitized(executor, ELECTED | {"v = ring[stage][lane]": "v = ring[stage][lane / 4]"})
    assert found.status == "rule_broken" and "have every lane arrive" in found.reason, found.reason


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("edits", "status"),
    [
        (ELECTED, "passed"),
        (AT_ONE_SIZE, "passed"),
        (ELECTED | {"BULK 0": "BULK 1"}, "passed"),
        (ELECTED | UNORDERED, "rule_broken"),
        (ELECTED | {"    for (int turn": BESIDE + "for (int turn"}, "rule_broken"),
    ],
    ids=["one lane arrives", "at one size only", "bulk copies", "no wait for the readers", "a race beside the ring"],
)
def test_a_ring_of_asynchronous_copies(executor, edits, status):
    found = sanitized(executor, edits)
    assert found.status == status, found.reason
    assert "racecheck" in found.reason if found.rejected else "set aside" in found.sanitizers["racecheck"]
