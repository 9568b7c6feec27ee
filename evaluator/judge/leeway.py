"""Every valid answer passes: finds the valid answer that is nearest to a candidate's, and compares with that.

Each freedom is a way to run the reference again: with other ties, with values nudged before they are rounded, with
tiny intermediates flushed to zero, or with its input's last bits changed. docs/judging.md has the rules.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from evaluator.judge import ties
from evaluator.judge.canonical import in_canonical_form
from evaluator.judge.compare import TF32_UNIT, Comparison, explain, is_discrete, unit
from evaluator.judge.decisions import FLOAT32_SLACK, Rounding, Selection, Slack
from evaluator.judge.luck import without_bad_luck
from evaluator.judge.nearest import comparable, is_biased, moved, nearest_between, nearest_rows, widened_by
from evaluator.judge.oracle import Expected, Oracle
from evaluator.judge.steering import Steer, following
from evaluator.shared.inputs import Tensors

FLOAT8_SLACK = Slack(unit(torch.bfloat16), unit(torch.bfloat16))  # tensor cores round to 16 bits on the way to 8
LAST_BITS = 2.0**-21  # of an input: what a few float32 roundings are worth
SCATTERED_NUDGES = 4  # besides all up and all down, for results that sum over many roundings


@dataclass
class Verdict:
    """A result's errors; and for a wrong one, the message."""

    comparisons: list[Comparison]
    problem: str | None = None


def judged(oracle: Oracle, results: Tensors, expected: Expected, widen: float = 1) -> Verdict:
    if oracle.spec.canonical:
        results, expected = in_canonical_form(oracle, results, expected)
        return compared(oracle, results, results, expected, widen)
    known = ties.hints(expected, results)
    if any(not torch.equal(hint.indices, chosen(expected, number)) for number, hint in known.items()):
        expected = rechosen(oracle, expected, ties.steering(expected, known))
    verdict = compared(oracle, results, results, expected, widen)
    if verdict.problem and expected.case:
        excused = Leeway(oracle, expected, known).excused(results)
        verdict = compared(oracle, excused, results, expected, widen)
        if verdict.problem and (lucky := without_bad_luck(oracle, excused, expected, widen)):
            verdict = compared(oracle, lucky, results, expected, widen)
    if verdict.problem and (library := by_float8_library(oracle, expected)):
        verdict = compared(oracle, results, results, replace(expected, native=library, rounded=None), widen)
    return verdict


def by_float8_library(oracle: Oracle, expected: Expected) -> Tensors | None:
    """Tensor cores sum 8-bit products in fewer bits than float32 has, so there PyTorch's own error is its library's.

    That is also what the promoted op runs where no kernel has won.
    """
    is_float8 = any("float8" in str(each.dtype) for each in expected.tensors.values())
    if is_float8 and oracle.spec.baseline != "run" and expected.case and expected.exact and not expected.decisions:
        with contextlib.suppress(Exception):  # a library may lack these sizes, or this device
            results = oracle.call(expected.case, expected.tensors, oracle.spec.baseline)
            return results if fits(results, expected) else None
    return None


def chosen(expected: Expected, number: int) -> torch.Tensor:
    made = expected.decisions[number]
    assert isinstance(made, Selection)
    return made.chosen


def compared(oracle: Oracle, results: Tensors, shown: Tensors, expected: Expected, widen: float) -> Verdict:
    verdict = Verdict([])
    for name, native in (expected.rounded or expected.native).items():
        verdict.comparisons.append(found := oracle.compare(results[name], name, expected, widen))
        if not found.passed:
            exact = expected.exact[name] if expected.exact else None
            verdict.problem = explain(name, results[name], exact, native, found, shown[name])
            verdict.problem += why_invalid(oracle, expected, shown[name]) if is_discrete(native, exact) else ""
            break
    return verdict


def why_invalid(oracle: Oracle, expected: Expected, got: torch.Tensor) -> str:
    if oracle.spec.exact_ties:
        return ". This spec wants PyTorch's own choice among equal values"
    for made in expected.decisions:
        if isinstance(made, Selection) and got.shape == made.indices.shape and not got.is_floating_point():
            repeats = made.in_rows(got).sort().values.diff().eq(0).any()
            return (
                ". A row repeats an index" if repeats else ". Any of several equal values may be chosen, but no other"
            )
    if any(isinstance(made, Rounding) and made.result.dtype != torch.bool for made in expected.decisions):
        return ". Only a value within rounding of the boundary may go either way; look for truncation or a bias"
    return ""


def rechosen(oracle: Oracle, expected: Expected, steer: Steer) -> Expected:
    """What is expected once the reference has made these choices."""
    assert expected.case
    results, run = oracle.steered(expected.case, expected.tensors, expected.exact is not None, steer)
    if not fits(results, expected):
        return expected
    if expected.exact is None:
        return replace(expected, rounded=results, decisions=run.decisions)
    rounded, _ = oracle.steered(expected.case, expected.tensors, False, following(run.decisions))
    return (
        replace(expected, exact=results, rounded=rounded, decisions=run.decisions)
        if fits(rounded, expected)
        else expected
    )


def fits(results: Tensors | None, expected: Expected) -> bool:
    return results is not None and all(results[name].shape == each.shape for name, each in expected.native.items())


class Leeway:
    """The valid answers around one expected result."""

    def __init__(self, oracle: Oracle, expected: Expected, known: dict[int, ties.Hint]) -> None:
        assert expected.case
        self.oracle, self.expected, self.known, self.case = oracle, expected, known, expected.case
        self.wide, self.right = expected.exact is not None, expected.right
        self.same_choices = following(expected.decisions, only=Selection)
        self.selections = [number for number, made in enumerate(expected.decisions) if isinstance(made, Selection)]

    def run(self, steer: Steer, tensors: Tensors | None = None, **options: Any) -> list[Tensors]:
        results, _ = self.oracle.steered(self.case, tensors or self.expected.tensors, self.wide, steer, **options)
        return [results] if results and fits(results, self.expected) else []

    def excused(self, results: Tensors) -> Tensors:
        """The results, moved towards the expected ones by as much as a valid answer lies from those."""
        bounds = [*self.nudged(), *(self.run(self.same_choices, flush=True) if self.wide else []), *self.perturbed()]
        others = list(self.other_ties())
        excused = {}
        for name, got in results.items():
            right, native = self.right[name], self.expected.native[name]
            valid = nearest_between(got, right, [each[name] for each in bounds])
            if is_biased(got, right, valid):
                finest = nearest_between(got, right, [each[name] for each in self.nudged(FLOAT32_SLACK)])
                valid = finest if is_biased(got, finest, valid) else valid
            if self.selections:
                valid = nearest_rows(got, valid, [native, *(each[name] for each in others)])
            elif self.expected.decisions:
                valid = torch.where(comparable(got) == comparable(native), comparable(native).to(valid.dtype), valid)
            excused[name] = moved(got, valid, right)
        return excused

    def nudged(self, most: Slack | None = None) -> Iterator[Tensors]:
        """With the values before each rounding off by its slack: downwards, upwards, and each its own way."""
        slacks = {
            kind: Slack(*(self.oracle.widen * part for part in slack)) for kind, slack in self.expected.slacks.items()
        }
        roundings = [
            made for made in self.expected.decisions if isinstance(made, Rounding) and any(slacks.get(made.kind, ()))
        ]
        if any("float8" in str(each.dtype) for each in self.expected.native.values()):
            slacks |= {made.kind: slacks[made.kind].widest(FLOAT8_SLACK) for made in roundings if made.to_float8}
        generator = torch.Generator(self.oracle.device).manual_seed(0)

        def steering(sign: int) -> Steer:
            def steer(number: int, made: Selection | Rounding) -> Any:
                if isinstance(made, Selection) or not any(slack := slacks.get(made.kind, Slack())):
                    return self.same_choices(number, made)
                return made.nudged(most or slack, sign or signs(made.args[0], generator))

            return steer

        for sign in (-1, 1, *[0] * (SCATTERED_NUDGES if self.wide else 0)) if roundings else ():
            yield from self.run(steering(sign))

    def perturbed(self) -> Iterator[Tensors]:
        """Under a large mean, float32 can't do better than the last bits of the input allow. That bounds each row."""
        if self.case.values != "offset" or not self.case.tensor or not self.wide:
            return
        given = self.expected.tensors[self.case.tensor].double()
        last_bits = TF32_UNIT if self.oracle.spec.allows_tf32 else LAST_BITS * self.oracle.widen
        given = given * (1 + last_bits * signs(given, torch.Generator(given.device).manual_seed(0)).double())
        for results in self.run(self.same_choices, self.expected.tensors | {self.case.tensor: given}):
            for side in (-1, 1):
                yield {name: widened_by(comparable(self.right[name]), results[name], side) for name in results}

    def other_ties(self) -> Iterator[Tensors]:
        """For selections whose indices no result shows."""
        for policy in ties.policies(self.expected) if set(self.selections) - set(self.known) else ():
            yield from self.run(ties.steering(self.expected, self.known, policy))


def signs(like: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    drawn = torch.randint(2, like.shape, generator=generator, device=generator.device, dtype=torch.int8)
    return (2 * drawn - 1).to(like.device)
