"""Lets a runner read what builders compiled, while it can write only to its own scratch folder."""

import contextlib
import hashlib
import importlib
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend
from triton.backends.nvidia.driver import CudaUtils
from triton.runtime import cache

from evaluator.runtime import cubins, launch


class LayeredCache(cache.FileCacheManager):
    """A Triton cache that writes to its own folder, and reads from the builders' too."""

    layers: ClassVar[list[Path]] = []

    def _make_path(self, filename: str) -> str:
        found = (path for layer in self.layers if (path := layer / self.key / filename).exists())
        return super()._make_path(filename) if self.writing else str(next(found, super()._make_path(filename)))

    writing = False

    def put(self, data: Any, filename: str, binary: bool = True) -> str:
        self.writing = True
        try:
            return super().put(data, filename, binary)
        finally:
            self.writing = False


def use(own: Path, layers: Sequence[Path] = ()) -> None:
    triton.knobs.cache.dir = str(own)
    triton.knobs.cache.manager_class = LayeredCache
    LayeredCache.layers += layers
    launch.compile_cubin = cached_cubin


def cached_cubin(path: Path, name: str, defines: dict[str, Any], arch: int) -> tuple[bytes, str]:
    """The key names the build's folder, but not where that lies: a build may come from another machine."""
    key = hashlib.sha256(
        repr((str(path).rpartition("/build-")[2], name, defines, arch)).encode() + path.read_bytes()
    ).hexdigest()
    manager = cache.get_cache_manager(key)
    if found := manager.get_file("kernel"):
        symbol, _, cubin = Path(found).read_bytes().partition(b"\n")
        return cubin, symbol.decode()
    cubin, text = cubins.compiled(path, name, defines, arch)
    manager.put(text.encode() + b"\n" + cubin, "kernel")
    return cubin, text


def warm_up(common: Path) -> None:
    """Do once, in the warm parent, what every child would otherwise do. None of it starts CUDA."""
    use(common, [common])
    cache.triton_key()
    CUDABackend(GPUTarget("cuda", 90, 32)).hash()
    with contextlib.suppress(ImportError):  # Triton imports this at its first launch, in a tenth of a second
        importlib.import_module("triton.experimental.gluon.nvidia.hopper")
    with contextlib.suppress(cubins.NoToolkit):  # CUDA candidates will say so
        cubins.compiler()
    with contextlib.suppress(AssertionError, RuntimeError, ImportError, OSError, subprocess.CalledProcessError):
        CudaUtils()  # compiles Triton's C helper; it fails without a driver, and is then not needed
