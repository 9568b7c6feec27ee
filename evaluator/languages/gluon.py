"""Gluon, the lower level of Triton, where layouts, shared memory and barriers are the kernel's own business."""

import contextlib
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from types import CodeType
from typing import Any

from evaluator.languages.base import Building
from evaluator.languages.sources import python_of

PACKAGE = "triton.experimental.gluon"
DIAGNOSTIC = re.compile(r"^(\S+\.py:\d+):\d+: error: (.*)((?:\n.*){1,4}?)\n *\^$", re.MULTILINE)  # down to its caret
ASSERTION = re.compile(r"Assertion `.*' failed")


class Gluon:
    """Python with `@gluon.jit` kernels, and perhaps Triton's beside them."""

    name, title, asked_as = "gluon", "Gluon", "gluon"
    interpreted = False
    built_on_load = False
    names_kernels = True

    def recognises(self, files: Mapping[str, str], main: str) -> bool:
        names = (name for each in python_of(files) for name in each.imported_names)
        return any(f"{name}.".startswith(f"{PACKAGE}.") for name in names)

    def intercept_launches(self, building: Building) -> None:
        """Its kernels are a subclass of Triton's, so `Triton` intercepts them."""
        explain_failures()

    def report_kernels(self, note: Callable[[str], None]) -> None:
        """`Triton` reports them, for the same reason."""
        explain_failures()


def explain_failures() -> None:
    from triton.experimental.gluon._runtime import GluonJITFunction

    create_binder = GluonJITFunction.create_binder

    def explaining(function: Any) -> Any:
        binder = create_binder(function)  # which sets `compile`
        function.compile = diagnostics_raised(function.fn.__code__)(function.compile)
        return binder

    GluonJITFunction.create_binder = explaining


@contextlib.contextmanager
def diagnostics_raised(kernel: CodeType) -> Iterator[None]:
    """MLIR finds most mistakes in layouts. It prints the line and the cause, and Triton raises only that it failed."""
    from evaluator.runtime.launch import CompileError

    with tempfile.TemporaryFile("w+", errors="replace") as printed:
        stderr = os.dup(2)
        os.dup2(printed.fileno(), 2)
        try:
            yield
        except RuntimeError as error:
            printed.seek(0)
            log = printed.read()
            if found := ASSERTION.search(log):
                raise CompileError(f"{kernel.co_filename}:{kernel.co_firstlineno}: error: {found[0]}") from error
            if found := DIAGNOSTIC.search(log):
                raise CompileError(f"{found[1]}: error: {found[2]}\n    {' '.join(found[3].split())}") from error
            raise
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
