"""The decision on synthetic timings."""

import math
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agent.history.record import Swept
from agent.judging.decide import confirmed, contended, decide, loses_in_eager
from agent.proposers.tuner import best
from evaluator import Evaluation, Machine, Speedup, Times, Timing
from evaluator.spec.stats import MARGIN, ROUNDS, is_clear, speedup

NOISES = {
    "steady": lambda rng, at: rng.gauss(1, 0.01),
    "jittery": lambda rng, at: rng.gauss(1, 0.04),
    "drift": lambda rng, at: rng.gauss(1, 0.01) * (1 + at * 0.002),
    "a step": lambda rng, at: rng.gauss(1, 0.01) * (1.3 if at > 13 else 1),
    "outliers": lambda rng, at: rng.gauss(1, 0.02) * (rng.uniform(2, 50) if rng.random() < 0.05 else 1),
}


def sampled(rng, gain, noise):
    """As the evaluator samples: pairs in a random order, timestamps in steps of 32 ns, rounds until it is clear."""
    times, at = {"champion": [], "candidate": []}, 0
    for turns in ROUNDS:
        for _ in range(turns):
            for name in rng.sample(list(times), 2):
                true, at = 1.5 * (gain if name == "champion" else 1) * noise(rng, at), at + 1
                times[name].append(math.floor(true / 0.032 + rng.random()) * 0.032)
        if is_clear(found := speedup(times["champion"], times["candidate"])):
            break
    return found


def evaluation(speedups, host=5, **more):
    ours, theirs = (Times(median=2, mean=2, p90=2, host=each, first_call=1) for each in (host, 5))
    timings = [
        Timing(
            workload=f"n={n}",
            champion="iter-1",
            candidate_times=ours,
            champion_times=theirs,
            speedup=each,
            pairs=16,
            floor=1,
        )
        for n, each in speedups.items()
    ]
    return Evaluation(status="passed", seed=0, machine=Machine(gpu="Any", arch="sm_90"), timings=timings, **more)


def verdict(rng, gain, noise, workloads=1):
    def measure():
        return evaluation({n: sampled(rng, gain, noise) for n in range(workloads)})

    first = measure()
    return decide(first, measure(), first).verdict if contended(first) else decide(first).verdict


@pytest.mark.parametrize("noise", NOISES)
def test_equals_never_win(noise):
    rng = random.Random(noise)
    verdicts = [verdict(rng, 1, NOISES[noise]) for _ in range(200)] + [
        verdict(rng, 1, NOISES[noise], 14) for _ in range(20)
    ]
    assert "WIN" not in verdicts and verdicts.count("FLAT") > 210


@pytest.mark.parametrize("noise", NOISES)
def test_three_percent_wins_nineteen_times_in_twenty(noise):
    rng = random.Random(noise)
    assert [verdict(rng, 1.03, NOISES[noise]) for _ in range(200)].count("WIN") >= 190


def test_a_tuners_best_of_a_hundred_equals_does_not_win():
    rng, noise = random.Random(0), NOISES["jittery"]
    for _ in range(10):
        rows = [Swept(config={"N": n}, status="passed", speedups={"n=0": sampled(rng, 1, noise)}) for n in range(100)]
        lucky = evaluation({0: best(rows).speedups["n=0"]})
        assert lucky.speedups["n=0"].ratio > 1
        assert not confirmed(lucky, evaluation({0: sampled(rng, 1, noise)}))


def test_a_clear_difference_needs_one_round():
    rng = random.Random(0)
    for gain in (0.8, 1.2):
        noisy = [[time * NOISES["jittery"](rng, 0) for _ in range(ROUNDS[0])] for time in (gain, 1)]
        assert is_clear(speedup(*noisy))


def test_a_weak_spec_or_another_timer_promotes_nothing():
    fast = {0: Speedup(ratio=2, low=1.9, high=2.1)}
    plain = evaluation(fast, timer="cupti")
    assert decide(plain, plain, plain).verdict == "WIN"
    assert decide(plain, evaluation(fast, timer="events"), plain).verdict == "FLAT"
    weak = decide(evaluation(fast, timer="cupti", weak_spec="zeros would pass"), plain, plain)
    assert weak.verdict == "FLAT" and "zeros would pass" in weak.reason


def test_a_win_that_loses_in_eager_calls_is_flagged():
    fast = {0: Speedup(ratio=2, low=1.9, high=2.1)}
    assert loses_in_eager(evaluation(fast, host=20).timings) and not loses_in_eager(evaluation(fast).timings)


speedups = st.builds(Speedup.around, st.floats(-0.1, 0.1), st.floats(0, 0.05))


@settings(derandomize=True, max_examples=300)
@given(st.lists(st.tuples(speedups, speedups), min_size=1, max_size=6))
def test_a_win_is_faster_twice_on_every_route_that_it_takes(pairs):
    first, second = (evaluation(dict(enumerate(each))) for each in zip(*pairs, strict=True))
    decision = decide(first, second, first)
    assert (decision.verdict == "WIN") == bool(decision.taken)
    assert all(first.speedups[name].low > 1 and second.speedups[name].low > 1 for name in decision.taken)
    assert not decision.taken or decision.speedup.low > MARGIN
    assert "WIN" not in (decide(first).verdict, decide(first, second).verdict)
