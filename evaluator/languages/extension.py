"""C++ and CUDA that nvcc builds, behind PyTorch's binding or tvm-ffi's."""

from collections.abc import Callable, Mapping

from evaluator.languages.base import Building
from evaluator.languages.sources import python_of


class Extension:
    """A candidate whose entry is C++, or whose launcher builds a module."""

    name, title, asked_as = "extension", "CUDA", "cuda"
    interpreted = False
    built_on_load = True
    names_kernels = False

    def recognises(self, files: Mapping[str, str], main: str) -> bool:
        builds = any("extension" in each.imports or "load_inline" in each.calls for each in python_of(files))
        return builds or not main.endswith(".py")

    def intercept_launches(self, building: Building) -> None:
        """Its launches are made in C++, and compile nothing."""

    def report_kernels(self, note: Callable[[str], None]) -> None:
        """Python never sees their names."""
