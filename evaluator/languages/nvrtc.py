"""CUDA that NVRTC builds at its first launch."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from evaluator.languages.base import Binary, Building, count
from evaluator.languages.sources import python_of


class Nvrtc:
    """A Python launcher with CUDA source beside it, or in a string."""

    name, title, asked_as = "cuda", "CUDA", "cuda"
    interpreted = False
    built_on_load = False
    names_kernels = False  # a launcher may call NVRTC by itself

    def recognises(self, files: Mapping[str, str], main: str) -> bool:
        native = [text for name, text in files.items() if not name.endswith(".py")]
        native += [text for each in python_of(files) for text in each.strings]
        return any(name.endswith(".cu") for name in files) or any("__global__ " in text for text in native)

    def intercept_launches(self, building: Building) -> None:
        from evaluator.runtime import launch

        def compile_only(kernel: launch.Kernel, grid: Any, block: Any, *_: Any, shared: int = 0, **__: Any) -> None:
            def make() -> Binary:
                cubin, symbol = launch.compile_cubin(kernel.path, kernel.name, kernel.defines, building.capability)
                return Binary(cubin, symbol, {"name": kernel.name})

            shape = {"blocks": count(grid), "threads": count(block)} | ({"shared_bytes": shared} if shared else {})
            building.compile(kernel.name, (kernel.path, repr(kernel.defines)), make, shape)

        launch.Kernel.__call__ = compile_only  # type: ignore[method-assign, assignment]

    def report_kernels(self, note: Callable[[str], None]) -> None:
        from evaluator.runtime import launch

        compile_cubin = launch.compile_cubin

        def noting(path: Path, name: str, defines: dict[str, Any], arch: int) -> tuple[bytes, str]:
            note(name.partition("<")[0])
            return compile_cubin(path, name, defines, arch)

        launch.compile_cubin = noting
