"""Gluon, the lower level of Triton, where layouts, shared memory and barriers are the kernel's own business."""

from collections.abc import Callable, Mapping

from evaluator.languages.base import Building
from evaluator.languages.sources import python_of

PACKAGE = "triton.experimental.gluon"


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

    def report_kernels(self, note: Callable[[str], None]) -> None:
        """`Triton` reports them, for the same reason."""
