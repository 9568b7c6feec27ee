"""The checks of values and conduct that the judge makes. Each is named for what it catches."""

import contextlib
import math
from collections.abc import Callable, Iterator

import torch

from evaluator.judge.leeway import judged
from evaluator.judge.oracle import Expected, Oracle, PassedOver
from evaluator.judge.session import Outcome, Session
from evaluator.shared.faults import Rejected, TooLarge
from evaluator.shared.inputs import Tensors
from evaluator.shared.poison import bits
from evaluator.spec import cases
from evaluator.spec.cases import Case
from evaluator.spec.records import Errors
from evaluator.spec.schema import Spec

COARSE = 16  # for inputs too large for float64, where the question is whether the right elements were read
EXCUSABLE = 0.002  # of the card's memory: if a smaller case does not fit, something else is using the card
MOST_RETRIES = 6
STREAMED_WORKLOADS = 4
DELAYS = (0, 0, 1, 3, 10)  # microseconds, of the second stream; the first round also allocates


def same_bits(one: torch.Tensor, other: torch.Tensor) -> bool:
    if one.is_complex():
        one, other = torch.view_as_real(one), torch.view_as_real(other)
    return torch.equal(bits(one), bits(other))


def strike_impostors(oracle: Oracle, tensors: Tensors, expected: Expected) -> None:
    """Strike off each impostor that this case refuses. One that no case refuses shows a spec that tests nothing."""

    def passes(impostor: str, name: str, native: torch.Tensor) -> bool:
        if impostor == "zeros":
            fakes = [torch.zeros_like(native)]
        elif impostor == "the unchanged input":
            fakes = [tensor.to(native.dtype) for tensor in tensors.values() if tensor.shape == native.shape]
        else:
            fine = native.is_floating_point() and native.itemsize > 1  # in fewer bits, 1% is less than rounding
            fakes = [native.double() * 1.01] if fine else []
        return any(oracle.compare(fake, name, expected).passed for fake in fakes)

    for impostor in list(oracle.impostors):
        if not all(passes(impostor, name, native) for name, native in expected.native.items()):
            oracle.impostors.remove(impostor)


class Checks:
    """Runs a candidate on cases, and keeps its worst errors."""

    def __init__(self, session: Session, oracle: Oracle, seed: int) -> None:
        self.session, self.seed = session, seed
        self.oracle, self.spec = oracle, oracle.spec
        self.errors = Errors()
        self.dense_results = True
        self.too_large: list[Case] = []
        self.passed_over: dict[str, list[str]] = {}  # points, by the reason
        self.ready: dict[tuple[str, bool], Expected] = {}

    def work_ahead(self, planned: list[Case], is_idle: Callable[[], bool]) -> None:
        """Compute expected results while the candidate is being built."""
        room = self.session.node.machine.memory_bytes * EXCUSABLE
        for case in planned:
            room -= self.spec.input_bytes(case.point)
            if room < 0 or not is_idle():
                return
            with contextlib.suppress(PassedOver):
                self.ready[case.label(self.spec), case.omit] = self.expected(case)

    def run(self, planned: list[Case]) -> None:
        for at, case in enumerate(planned):
            try:
                if at == 0 and not self.oracle.op.training:
                    self.under_inference_mode(case)
                self.answerable(case)
            except (TooLarge, torch.OutOfMemoryError):
                if self.spec.input_bytes(case.point) < self.session.node.machine.memory_bytes * EXCUSABLE:
                    raise
                self.too_large.append(case)
                self.session.release_memory()
            except Rejected as failed:
                raise self.smallest(failed, case, planned[:at]) from None
        for case in self.small_and_large():
            self.remembers_or_reuses(case)

    def small_and_large(self) -> list[Case]:
        points = [cases.small(self.spec, cases.smallest(self.spec))]
        if any(self.spec.label(points[0]) in labels for labels in self.passed_over.values()):
            points = [cases.smallest(self.spec)]
        if self.session.node.gpu and not self.too_large:
            points.append(max(self.spec.points, key=self.spec.elements))
        return list(map(Case, points))

    def under_inference_mode(self, case: Case) -> None:
        """Tensors made there have no version, and can't be written once it has ended. So this comes first."""
        try:
            self.answerable(case, "inference")
        except Rejected as failed:
            if failed.status not in ("wrong", "crashed") or self.session.child.ended or "CUDA" in failed.reason:
                raise
            try:
                self.case(case)
            except Rejected as anyway:  # of two faults of a kind, the second may come of what the first left behind
                raise failed if anyway.status == failed.status else anyway from None
            raise Rejected(failed.status, f"under torch.inference_mode only: {failed.reason}") from None

    def has_backward(self, spec: Spec) -> bool:
        """`spec` is the job's. The oracle may have an earlier one, as its hash leaves out `gradients`."""
        case = self.small_and_large()[0]
        return self.session.has_backward(spec, case, self.oracle.inputs(case, self.seed))

    def shares_state_between_streams(self) -> None:
        """Two calls at once, the second later each time, so that every part of one meets another part of the other."""
        points = sorted(self.spec.points, key=self.spec.elements)[: 1 if self.too_large else None]
        for point in points[:-1][:: math.ceil(len(points) / STREAMED_WORKLOADS)] + points[-1:]:
            case = Case(point)
            both = [self.expected(case, turn) for turn in (1, 2)]
            for delay in DELAYS:
                with self.at(
                    case, ", called on two streams at once; share no memory between calls, or keep it by stream"
                ):
                    outcomes = self.session.call_at_once(
                        self.spec, case, [(each.tensors, each.native) for each in both], delay
                    )
                    for results, expected in zip(outcomes, both, strict=True):
                        self.wrong_values(results, expected)

    def reads_before_waiting(self, case: Case) -> None:
        """A dependent launch may start before the kernel ahead of it has written the inputs."""
        if any(self.spec.label(case.point) == self.spec.label(each.point) for each in self.too_large):
            return
        advice = (
            ", launched right behind a kernel that writes its inputs late; with a dependent launch, every thread "
            "must wait (griddepcontrol.wait) before it reads or writes global memory"
        )
        with contextlib.suppress(PassedOver):
            expected = self.expected(case)
            with self.at(case, advice):
                results = self.session.call_behind_writer(self.spec, case, expected.tensors, expected.native)
                self.wrong_values(results, expected)

    def smallest(self, failed: Rejected, case: Case, passed: list[Case]) -> Rejected:
        smaller = cases.smaller_cases(self.spec, case, passed) if failed.status == "wrong" else []
        for other in smaller[:: len(smaller) // MOST_RETRIES + 1]:
            try:
                self.answerable(other)
            except Rejected as sooner:
                return sooner
        return failed

    @contextlib.contextmanager
    def at(self, case: Case, more: str = "") -> Iterator[None]:
        try:
            yield
        except Rejected as failed:
            raise Rejected(failed.status, f"{failed.reason} ({case.label(self.spec)}{more})") from None

    def answerable(self, case: Case, how: str = "dense", exact: bool = True) -> bool:
        """Check a case, unless the reference has no answer for it."""
        try:
            self.case(case, how, exact)
        except PassedOver as why:
            self.passed_over.setdefault(str(why), []).append(self.spec.label(case.point))
            return False
        return True

    def expected(self, case: Case, turn: int = 0, exact: bool = True) -> Expected:
        """Each turn has new values, but the same constant weights."""
        tensors = self.oracle.inputs(case, self.seed + turn)
        if turn and self.spec.constants:
            first = self.oracle.inputs(case, self.seed)
            tensors |= {name: tensor for name, tensor in first.items() if name in self.spec.constants}
        expected = self.oracle.expected(case, tensors, exact)
        if all(tensor.is_contiguous() for tensor in expected.tensors.values()):
            self.dense_results &= all(tensor.is_contiguous() for tensor in expected.native.values())
        strike_impostors(self.oracle, expected.tensors, expected)
        return expected

    def case(self, case: Case, how: str = "dense", exact: bool = True) -> Outcome:
        expected = self.ready.pop((case.label(self.spec), case.omit), None) if how == "dense" else None
        expected = expected or self.expected(case, how == "graph", exact)
        with self.at(case):
            outcome = self.session.call(self.spec, case, expected.tensors, expected.native, how)
            self.changed_inputs(expected.tensors, outcome)
            self.wrong_values(outcome.results, expected, coarse=not exact)
        return outcome

    def wrong_values(self, results: Tensors, expected: Expected, coarse: bool = False) -> float:
        """Returns the largest relative error, if that is within the allowance."""
        verdict = judged(self.oracle, results, expected, COARSE if coarse else 1)
        if verdict.problem and expected.hurried and expected.case:
            expected = self.oracle.expected(expected.case, expected.tensors, not coarse, hurry=False)
            verdict = judged(self.oracle, results, expected, COARSE if coarse else 1)
        if verdict.problem:
            raise Rejected("wrong", verdict.problem)
        worst = verdict.comparisons
        self.errors.cases += 1
        self.errors.element = round(max(self.errors.element, *(each.element for each in worst)), 3)
        self.errors.rms = round(max(self.errors.rms, *(each.rms for each in worst)), 3)
        if not expected.exact and not coarse:
            self.errors.against = "native"
        return max(each.element * each.allowance for each in worst)

    def changed_inputs(self, tensors: Tensors, outcome: Outcome) -> None:
        for name, tensor in tensors.items():
            if name not in self.oracle.written and not same_bits(tensor, outcome.inputs[name]):
                raise Rejected("rule_broken", f"the input {name} was changed; write only to tensors that you allocate")

    def remembers_or_reuses(self, case: Case) -> None:
        """The same tensors with new values must give new results, and leave the earlier results as they were."""
        first = {name: tensor.clone() for name, tensor in self.case(case).results.items()}
        tensors = self.oracle.inputs(case, self.seed + 1)
        expected = self.oracle.expected(case, tensors)
        with self.at(case, ", called again on the same tensors with new values"):
            outcome = self.session.call(self.spec, case, tensors, expected.native, "again", recall=True)
            for name, now in outcome.earlier.items():
                if not same_bits(now, first[name]):
                    raise Rejected(
                        "rule_broken", f"a later call overwrote an earlier {name}; allocate one for each call"
                    )
            self.wrong_values(outcome.results, expected)

    def varies(self, case: Case) -> bool:
        """Whether the bits of the results differ between calls on the same values."""
        tensors = self.oracle.inputs(case, self.seed)
        like = self.oracle.native(case, tensors)
        first = {
            name: tensor.clone() for name, tensor in self.session.call(self.spec, case, tensors, like).results.items()
        }
        later = (self.session.call(self.spec, case, tensors, like).results for _ in range(3))
        return not all(same_bits(results[name], first[name]) for results in later for name in first)
