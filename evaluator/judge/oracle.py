"""The expected results: the reference in its own types, and again with every float as float64."""

import contextlib
import math
import time
from dataclasses import dataclass, field
from typing import Any

import torch

from evaluator.judge.boolean_masks import infinite_masks
from evaluator.judge.compare import Comparison, compare
from evaluator.judge.decisions import Rounding, Selection, Slack, slack_of_type
from evaluator.judge.steering import WIDER as WIDER
from evaluator.judge.steering import InFloat64, Steer, Steering, TooSlow, following, widened
from evaluator.runtime.results import as_list
from evaluator.runtime.signature import Point
from evaluator.shared import inputs
from evaluator.shared.inputs import Tensors
from evaluator.shared.layouts import laid_out
from evaluator.shared.reference import Reference
from evaluator.spec import cases
from evaluator.spec.cases import Case
from evaluator.spec.errors import InputError
from evaluator.spec.op import Op

LOOPING = 200  # operations in one run: more shows a loop in Python
MOST_OPERATIONS, GROWTH = 6000, 8  # away from the workloads; or so many times the shortest run, if that is more
LENGTHY_SECONDS, LENGTHY_OPERATIONS = 0.005, 2000  # past both, a dispatch mode's fivefold cost is avoided


class PassedOver(Exception):
    """The reference gives no result for a case that only probes. The message says why."""


@dataclass
class Expected:
    """The right results by name: what `run` returns, and the arguments that it writes."""

    native: Tensors
    exact: Tensors | None
    case: Case | None = None
    tensors: Tensors = field(default_factory=dict)
    decisions: list[Selection | Rounding] = field(default_factory=list)  # of the most exact run
    native_decisions: list[Selection | Rounding] = field(default_factory=list)  # of `rounded`'s run
    slacks: dict[Any, Slack] = field(default_factory=dict)  # by the kind of decision
    hurried: bool = False  # float64 was left out to save time, and must decide if this refuses a result
    rounded: Tensors | None = None  # native, but deciding as the exact run did: its error is rounding alone
    floors: Tensors = field(default_factory=dict)  # in training, by result, once one has needed them

    @property
    def right(self) -> Tensors:
        return self.exact or self.rounded or self.native


class Oracle(Reference):
    """Gives an op's expected results, and compares others with them."""

    def __init__(self, op: Op, device: torch.device) -> None:
        super().__init__(op, device)
        self.written = [name for name, arg in self.spec.tensors.items() if arg.in_place]
        self.widen = self.spec.tolerance.factor if self.spec.tolerance else 1
        self.impostors = {"zeros", "the unchanged input", "a result that is 1% off"}  # those not yet refused
        self.decides = False  # whether any run so far has had a decision
        self.operations: dict[str, int] = {}  # of a run, by its point's label
        self.too_slow: list[Point] = []
        self.lengthy: dict[str, Tensors] = {}  # by label: the results without their values, or none if the run is short

    @property
    def weakness(self) -> str | None:
        return f"{' and '.join(sorted(self.impostors))} would pass this op's spec" if self.impostors else None

    @property
    def loops(self) -> bool:
        return max(self.operations.values(), default=0) > LOOPING

    def own_cases(self, gpu: bool) -> list[Case]:
        """Those that only this kind of op has."""
        return []

    def compare(self, got: torch.Tensor, name: str, expected: Expected, widen: float = 1) -> Comparison:
        exact = expected.exact[name] if expected.exact else None
        return compare(got, exact, (expected.rounded or expected.native)[name], self.widen * widen, self.spec.tf32)

    def call(self, case: Case, tensors: Tensors, function: str = "run") -> Tensors:
        if case.tensor and case.values in cases.LAYOUTS:  # these strides probe a candidate; PyTorch may refuse them
            tensors = tensors | {case.tensor: tensors[case.tensor].contiguous()}
        tensors = tensors | {name: laid_out(tensors[name], tensors[name].stride()) for name in self.written}
        with infinite_masks(self.op.reference):
            returned = getattr(self.module, function)(*inputs.arguments(self.spec, case, tensors))
        results = as_list(returned, self.spec.returns)
        if len(results) != len(self.spec.returns) or not all(isinstance(each, torch.Tensor) for each in results):
            raise TypeError(
                f"the spec's `returns` names {len(self.spec.returns)} tensors, which is not what it returns"
            )
        return dict(zip(self.spec.returns, results, strict=True)) | {name: tensors[name] for name in self.written}

    def native(self, case: Case, tensors: Tensors) -> Tensors:
        torch.backends.cudnn.allow_tf32 = self.spec.tf32  # the reference's own error sets the allowance
        versions = {name: tensor._version for name, tensor in tensors.items()}
        with self.users_fault(f"on {case.label(self.spec)}"):
            results = self.call(case, tensors)
            if changed := [name for name, tensor in tensors.items() if tensor._version != versions[name]]:
                raise ValueError(f"it writes to {changed[0]}, which the spec does not mark in_place")
        return results

    def steered(
        self, case: Case, tensors: Tensors, wide: bool, steer: Steer | None = None, **options: Any
    ) -> tuple[Tensors | None, Steering]:
        """No results if the reference can't run that way."""
        keeps_inputs = options.pop("keeps_inputs", False)
        mode = (InFloat64 if wide else Steering)(steer, selects=not self.spec.exact_ties, **options)
        mode.keeps_inputs = keeps_inputs
        with contextlib.suppress(Exception):  # if it fails on its own types too, `native` says so
            given = {name: widened(tensor) for name, tensor in tensors.items()} if wide else tensors
            with mode:
                return self.call(case, given), mode
        return None, mode

    def expected(self, case: Case, tensors: Tensors, exact: bool = True, hurry: bool = True) -> Expected:
        """Raises PassedOver for a case past the workloads' sizes that the reference can't answer."""
        if hurry and self.loops and not self.decides and self.is_timed(case.point):
            native = self.clocked(case, tensors)
            if self.lengthy[self.spec.label(case.point)]:
                return Expected(native, None, case, tensors, hurried=True)
        results, run = self.first_run(case, tensors, exact)
        try:
            native = self.native(case, tensors)
        except InputError as error:
            if not cases.is_past_workloads(self.spec, case.point):
                raise
            cause = (
                str(error).partition("\n")[0].partition(": ")[2]
            )  # a library's kernel has limits, such as its grid's
            raise PassedOver(f"the reference fails there with {cause[:120]}") from None
        if results is None or any(results[name].shape != native[name].shape for name in native):
            results, run = self.first_run(case, tensors, wide=False) if exact else (None, run)
            exact = False
        found = Expected(native, results if exact else None, case, tensors, run.decisions if results else [])
        if found.decisions and exact:
            self.follow(found)
        elif found.decisions:  # nothing shows the reference's own error, so its types must
            found.slacks = {
                each.kind: slack_of_type(each.args[0].dtype)
                for each in found.decisions
                if each.args[0].is_floating_point()
            }
        return found

    def clocked(self, case: Case, tensors: Tensors) -> Tensors:
        """The native results. The first run at a point notes whether it is lengthy."""
        start, results = time.perf_counter(), self.native(case, tensors)
        seconds, label = time.perf_counter() - start, self.spec.label(case.point)
        if label not in self.lengthy:
            self.lengthy[label] = {}
            try:
                if seconds > LENGTHY_SECONDS:  # which may be the GPU's time, and not the loop's
                    self.steered(case, tensors, wide=False, most=LENGTHY_OPERATIONS)
            except TooSlow:
                self.lengthy[label] = {name: torch.empty_like(each, device="meta") for name, each in results.items()}
        return results

    def is_timed(self, point: Point) -> bool:
        """Workloads, and the points between them, are never passed over."""
        return self.spec.label(point) in self.spec.calls or self.spec.label(point) in self.lengthy

    def first_run(self, case: Case, tensors: Tensors, wide: bool) -> tuple[Tensors | None, Steering]:
        """The run that shows the reference's decisions and its length. In its own types it is often not needed."""
        if not wide and self.operations and not self.decides and not (self.loops and not self.is_timed(case.point)):
            return None, Steering()
        most = self.most_operations(case.point)
        try:
            results, run = self.steered(case, tensors, wide, most=most, keeps_inputs=wide)
        except TooSlow:
            self.too_slow.append(case.point)
            raise PassedOver("the reference loops in Python for too long there") from None
        if results:
            self.operations[self.spec.label(case.point)] = run.operations
            self.decides |= bool(run.decisions)
        return results, run

    def most_operations(self, point: Point) -> float:
        if self.is_timed(point) or not self.operations:
            return math.inf
        if any(cases.is_within(self.spec, slow, point) for slow in self.too_slow):
            return 0
        return max(MOST_OPERATIONS, GROWTH * min(self.operations.values()))

    def follow(self, expected: Expected) -> None:
        """Run natively with the exact run's decisions. The difference just before each is the slack that it has."""
        assert expected.case
        steer = following(expected.decisions)
        results, run = self.steered(expected.case, expected.tensors, False, steer, keeps_inputs=True)
        if results and all(results[name].shape == native.shape for name, native in expected.native.items()):
            expected.rounded, expected.native_decisions = results, run.decisions
            for ours, theirs in zip(expected.decisions, run.decisions, strict=False):
                slack = ours.slack(theirs) if ours.is_like(theirs) else Slack()
                expected.slacks[ours.kind] = slack.widest(expected.slacks.get(ours.kind, Slack()))
