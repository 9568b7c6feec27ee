"""Turns a folder of sources into its `run` function, the same way for the evaluator and for a promoted kernel."""

import builtins
import hashlib
import importlib
import importlib.machinery
import importlib.util
import itertools
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from filelock import FileLock

from . import launch
from .cache import cache_folder

COUNTER = itertools.count()


class NoToolkit(Exception):
    """A PyTorch extension can't be built on this machine."""


def load(folder: Path, entry: str, build: Path | None = None) -> Callable[..., Any]:
    """`entry` is `file:function`. An extension is built in `build`, by default in the user's cache."""
    file, _, function = entry.partition(":")
    module = load_python(folder, file) if file.endswith(".py") else load_extension(folder, build)
    if not callable(getattr(module, function, None)):
        raise ImportError(f"{file} defines no function `{function}`")
    return getattr(module, function)


def load_python(folder: Path, file: str) -> ModuleType:
    """Load under a package name of its own, so that two candidates may both have a `utils.py`."""
    package = f"{__name__.replace('.', '_')}_{next(COUNTER)}"
    sys.modules[package] = ModuleType(package)
    sys.modules[package].__path__ = [str(folder)]
    name = file.removesuffix(".py").replace("/", ".")
    if name == "__init__":
        return execute(package, folder / file, builtins.__dict__)

    def import_(name: str, scope: Any = None, local: Any = None, wanted: Any = (), level: int = 0) -> Any:
        path = folder / f"{name}.py"
        if level <= 1 and name and path.is_file():
            return sys.modules.get(f"{package}.{name}") or execute(f"{package}.{name}", path, private)
        if level == 1 and not name:
            for sibling in wanted:
                setattr(sys.modules[package], sibling, import_(sibling))
            return sys.modules[package]
        if name == "launch":
            return launch
        top = name.partition(".")[0]
        if level == 0 and (folder / top).is_dir():
            module = importlib.import_module(f"{package}.{name}")
            return module if wanted else sys.modules[f"{package}.{top}"]
        return builtins.__import__(name, scope, local, wanted, level)

    private = builtins.__dict__ | {"__import__": import_}
    return execute(f"{package}.{name}", folder / file, private)


def execute(name: str, path: Path, its_builtins: dict[str, Any]) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    module.__dict__["__builtins__"] = its_builtins
    spec.loader.exec_module(module)
    return module


def load_extension(folder: Path, build: Path | None, arch: int | None = None) -> ModuleType:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:16]
    name = f"kernelyard_{digest}"
    arch = arch or int("{}{}".format(*torch.cuda.get_device_capability()))
    build = build or cache_folder() / f"{name}-{torch.__version__}-{sys.implementation.cache_tag}-sm{arch}"
    if not (build / "built").exists():
        build.mkdir(parents=True, exist_ok=True)
        with FileLock(build / "building"):
            (build / "lock").unlink(missing_ok=True)  # PyTorch's own lock outlives a killed build
            module = build_extension(name, [path for path in files if path.suffix in (".cpp", ".cu")], build, arch)
            (build / "built").touch()
            return module
    loader = importlib.machinery.ExtensionFileLoader(name, str(build / f"{name}.so"))
    spec = importlib.util.spec_from_loader(name, loader)
    assert spec
    return importlib.util.module_from_spec(spec)


def build_extension(name: str, sources: list[Path], build: Path, arch: int) -> ModuleType:
    from cuda.pathfinder import find_nvidia_header_directory
    from torch.utils import cpp_extension  # imports setuptools, which nothing else here needs

    if not cpp_extension.CUDA_HOME or not Path(cpp_extension.CUDA_HOME, "bin", "nvcc").exists():
        raise NoToolkit("a PyTorch extension needs nvcc and a CUDA build of torch; install them, or set CUDA_HOME")
    if not cpp_extension.is_ninja_available():
        raise NoToolkit("a PyTorch extension needs ninja: pip install ninja")
    target = f"{arch}{'a' if arch >= 90 else ''}"
    # PyTorch's headers include cuBLAS's and cuSPARSE's, which a small toolkit lacks and torch's own wheels have.
    libraries = [f"-idirafter{folder}" for folder in [find_nvidia_header_directory("cusparse")] if folder]
    halves = ["HALF_OPERATORS", "HALF_CONVERSIONS", "HALF2_OPERATORS", "BFLOAT16_CONVERSIONS"]
    return cpp_extension.load(
        name,
        [str(path) for path in sources],
        extra_cflags=["-O2", *libraries],
        extra_cuda_cflags=[
            *("-O3", "-lineinfo", f"-gencode=arch=compute_{target},code=sm_{target}"),
            *(f"-U__CUDA_NO_{half}__" for half in halves),
            *(f"-Xcompiler={flag}" for flag in libraries),
        ],
        build_directory=str(build),
        with_cuda=True,
    )
