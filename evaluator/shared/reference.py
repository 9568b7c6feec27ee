"""An op's reference.py, imported, and the inputs that are made with its help."""

import contextlib
import linecache
from collections.abc import Iterator
from types import ModuleType

import torch

from evaluator.runtime.signature import Point
from evaluator.shared import inputs
from evaluator.shared.inputs import Tensors
from evaluator.spec.cases import Case
from evaluator.spec.errors import InputError
from evaluator.spec.op import Op


class Reference:
    """Makes the inputs of an op's cases. Only the judge's `Oracle` goes on to compute what is expected."""

    def __init__(self, op: Op, device: torch.device) -> None:
        self.op, self.spec, self.device = op, op.spec, device
        self.module = ModuleType("reference")
        path = f"ops/{op.folder}/reference.py"
        linecache.cache[path] = (0, None, op.reference.splitlines(keepends=True), path)  # for a reference in Triton
        with self.users_fault("when it is imported"):
            exec(compile(op.reference, path, "exec"), self.module.__dict__)

    @contextlib.contextmanager
    def users_fault(self, when: str) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise InputError(
                f"ops/{self.op.folder}/reference.py fails {when}: {type(error).__name__}: {error}\n"
                "Correct it, or narrow the spec to the inputs that it takes."
            ) from None

    def maker(self, point: Point) -> Tensors:
        built = inputs.built(self.spec, getattr(self.module, "inputs", None), point, self.device)
        return built | inputs.recorded(self.op, point, self.device)

    def inputs(self, case: Case, seed: int) -> Tensors:
        with self.users_fault(f"to build inputs for {case.label(self.spec)}"):
            return inputs.make(self.spec, self.maker, case, seed, self.device)
