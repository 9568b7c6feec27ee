"""An op in training, as an ordinary op: it takes the incoming gradients too, and returns its arguments' gradients."""

import contextlib
from functools import cached_property
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from evaluator.runtime.results import as_list
from evaluator.runtime.signature import Point, dense_strides, label
from evaluator.shared.backward import GRAD, USUAL
from evaluator.shared.inputs import Tensors, arguments
from evaluator.shared.reference import Reference
from evaluator.spec.candidate import Candidate
from evaluator.spec.cases import Case, least
from evaluator.spec.errors import InputError
from evaluator.spec.op import Op
from evaluator.spec.parts import Arg, Usage
from evaluator.spec.schema import Spec

USE = "the use"  # in a point: which of `backward.uses`. No argument's name has a space.
HARNESS = """from evaluator.shared.backward import WithBackward

run = WithBackward(getattr(__import__({module!r}, None, None, ["*"]), {function!r}), **{names!r}, is_kernel=True)
"""


class Results:
    """The shapes, dtypes and strides of an op's results, which its spec does not state."""

    def __init__(self, reference: Reference) -> None:
        self.reference, self.spec = reference, reference.spec
        self.known: dict[str, Tensors] = {}

    def at(self, point: Point) -> Tensors:
        if (key := label(point)) not in self.known:
            self.known[key] = {
                name: torch.empty_strided(each.shape, each.stride(), dtype=each.dtype, device="meta").requires_grad_(
                    each.requires_grad
                )
                for name, each in self.sketched(Case(point)).items()
            }
        return self.known[key]

    def sketched(self, case: Case) -> Tensors:
        """Without values, which costs nothing, unless the reference reads them."""
        spec, point = self.spec, case.point
        with contextlib.suppress(Exception), FakeTensorMode(allow_non_fake_inputs=True):
            hollow = {
                name: torch.empty_strided(
                    shape := spec.shape(name, point),
                    spec.strides(name, point) or dense_strides(shape),
                    dtype=getattr(torch, spec.dtype(name, point)),
                    device=self.reference.device,
                )
                for name in spec.given(point)
            }
            return self.call(case, hollow)
        tensors = self.reference.inputs(case, seed=0)
        with self.reference.users_fault(f"on {case.label(spec)}"):
            return self.call(case, tensors)

    def call(self, case: Case, tensors: Tensors) -> Tensors:
        tensors = {name: each.requires_grad_(name in self.spec.gradients) for name, each in tensors.items()}
        with torch.enable_grad():
            results = as_list(self.reference.module.run(*arguments(self.spec, case, tensors)), self.spec.returns)
        return dict(zip(self.spec.returns, results, strict=True))


class TrainingSpec(Spec):
    """Its points are the declared spec's. An incoming gradient is laid out as its result is."""

    results: Any

    @property
    def declared(self) -> Spec:
        return self.results.spec

    @cached_property
    def incoming(self) -> list[str]:
        return [name for name in self.args if name.endswith(GRAD)]

    @cached_property
    def names_for_backward(self) -> dict[str, Any]:
        """What `WithBackward` needs to know."""
        given = [name.removesuffix(GRAD) for name in self.incoming]
        return {
            "args": [*self.declared.args],
            "returns": self.declared.returns,
            "wanted": self.gradients,
            "given": given,
        }

    @cached_property
    def scalars(self) -> dict[str, Arg]:
        return self.declared.scalars

    @cached_property
    def expanded(self) -> list[tuple[Point, Usage]]:
        return self.declared.expanded

    def problem(self, point: Point) -> str | None:
        return self.declared.problem(point)

    def names(self, point: Point) -> Point:
        return {USE: USUAL} | super().names(point)

    def label(self, point: Point) -> str:
        return ", ".join(filter(None, [label(without_use(point)), point.get(USE)]))

    def result(self, tensor: str, point: Point) -> torch.Tensor:
        """Cases are drawn up before those outside the spec are dropped, and the reference may refuse such a one."""
        return self.results.at(self.points[0] if self.problem(point) else without_use(point))[tensor.removesuffix(GRAD)]

    def shape(self, tensor: str, point: Point) -> tuple[int, ...]:
        return tuple(self.result(tensor, point).shape) if tensor in self.incoming else super().shape(tensor, point)

    def dtype(self, tensor: str, point: Point) -> str:
        if tensor not in self.incoming:
            return super().dtype(tensor, point)
        return str(self.result(tensor, point).dtype).removeprefix("torch.")

    def strides(self, tensor: str, point: Point) -> tuple[int, ...] | None:
        if tensor not in self.incoming:
            return super().strides(tensor, point)
        dense = torch.empty_like(self.result(tensor, point))
        return None if dense.is_contiguous() else dense.stride()


def without_use(point: Point) -> Point:
    return {name: item for name, item in point.items() if name != USE}


class TrainingOp(Op):
    """The op that is judged for one whose `training` is set."""

    device: str

    @property
    def declared(self) -> Op:
        return Op(**self.model_dump(exclude={"device"}))

    @cached_property
    def spec(self) -> TrainingSpec:
        results = Results(Reference(self.declared, torch.device(self.device)))
        spec = results.spec
        point = least(spec) | dict.fromkeys(spec.optional, True)
        given = [
            name
            for name, each in results.at(spec.points[0] if spec.problem(point) else point).items()
            if each.requires_grad
        ]
        if not given:
            raise InputError(
                f"no result of ops/{self.folder}/reference.py has a gradient; take `gradients` off its spec"
            )
        args = spec.args | {name + GRAD: Arg(shape=[], dtype="float32") for name in given} | {USE: Arg(type="bool")}
        returns = [*spec.returns, *(name + GRAD for name in spec.gradients)]
        fields: dict[str, Any] = {name: getattr(spec, name) for name in Spec.model_fields}
        fields |= {"args": args, "returns": returns, "results": results}
        return TrainingSpec.model_construct(**fields)

    @property
    def hash(self) -> str:
        return self.declared.hash

    @property
    def baseline(self) -> Candidate:
        return self.harnessed(self.declared.baseline)

    def harnessed(self, candidate: Candidate) -> Candidate:
        if not candidate.main.endswith(".py"):
            raise InputError(f"{self.name} takes a candidate whose `run` is in Python, with a torch.autograd.Function")
        module, function = candidate.main.removesuffix(".py").replace("/", "."), candidate.entry.partition(":")[2]
        text = HARNESS.format(module=module, function=function, names=self.spec.names_for_backward)
        return Candidate(files=candidate.files | {"with_backward_.py": text}, entry="with_backward_.py:run")


def as_judged(op: Op, device: torch.device) -> Op:
    return TrainingOp.model_validate(op.model_dump() | {"device": str(device)}) if op.training else op
