"""The seam for the forms that a kernel can be written in."""

import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol


@dataclass
class Binary:
    """A kernel's machine code, and what its compiler knows that the code does not say."""

    cubin: bytes
    symbol: str | None = None  # which of the cubin's kernels, where it may hold several
    facts: dict[str, Any] = field(default_factory=dict)  # fields of `Compiled`


class Building(Protocol):
    """What a builder offers a language."""

    capability: int  # of the target: 90 for sm_90
    shared_bytes: int  # the most that a block may have there
    for_gpu: bool  # whether what is built will be run

    def compile(
        self,
        kernel: int | str,
        variant: Hashable,
        make: Callable[[], Binary],
        shape: dict[str, int],
        passed_over: tuple[type[Exception], ...] = (),
    ) -> None:
        """Call `make` in a fork, once for each variant of a kernel. `shape` has the launch's blocks and threads.

        An autotuner's trial gives `passed_over`: the errors that do not count if another variant compiles.
        """


class Language(Protocol):
    """How to recognise, build, describe and prompt for one form of kernel.

    The commands import every language, and must start quickly. So torch and the compiler are imported only by
    `intercept_launches` and `report_kernels`, which run in the evaluator's processes.
    """

    name: str  # in records
    title: str  # in prompts
    asked_as: str  # the `--lang` that it answers to; prompts/<asked_as>.md teaches that
    interpreted: bool  # whether it can be checked without a GPU
    built_on_load: bool  # whether importing it compiles it, slowly; otherwise each launch does
    names_kernels: bool  # whether `report_kernels` sees every kernel that it can launch

    def recognises(self, files: Mapping[str, str], main: str) -> bool: ...

    def intercept_launches(self, building: Building) -> None:
        """In a builder: have each launch compile its kernel, and run nothing."""

    def report_kernels(self, note: Callable[[str], None]) -> None:
        """In a runner: note the name of each kernel that a candidate brings, to tell it from a library's."""


def count(sizes: Any) -> int:
    """The blocks of a grid, or the threads of a block."""
    return int(sizes if isinstance(sizes, int) else math.prod(sizes))
