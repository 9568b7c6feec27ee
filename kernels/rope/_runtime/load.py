"""Turns a folder of sources into its `run` function, the same way for the evaluator and for a promoted kernel."""

import builtins
import hashlib
import importlib
import importlib.machinery
import importlib.util
import itertools
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from filelock import FileLock

from . import launch
from .cache import cache_folder
from .launch import NoToolkit

COUNTER = itertools.count()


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

    homes = [f"{package}.{name}".rpartition(".")[0], package]  # a plain import looks beside the entry, then at the top

    def sources(full: str) -> list[Path]:
        path = folder.joinpath(*full.split(".")[1:])
        return [each for each in (path / "__init__.py", path.parent / f"{path.name}.py", path) if each.exists()]

    def own(full: str) -> ModuleType:
        parent, _, last = full.rpartition(".")
        owner = own(parent) if parent else None  # whose __init__.py may import this very module
        if full not in sys.modules:
            files = [path for path in sources(full) if path.suffix == ".py"]
            setattr(owner, last, execute(full, files[0], private) if files else importlib.import_module(full))
        return sys.modules[full]

    def import_(name: str, scope: Any = None, local: Any = None, wanted: Any = (), level: int = 0) -> Any:
        top = name.partition(".")[0]
        home = next((home for home in homes if sources(f"{home}.{top}")), None)
        if level:
            module = own(importlib.util.resolve_name("." * level + name, scope["__package__"]))
        elif home:
            module = own(f"{home}.{name}")
        else:
            return launch if name == "launch" else builtins.__import__(name, scope, local, wanted, level)
        for part in wanted or ():
            if not hasattr(module, part) and sources(f"{module.__name__}.{part}"):
                own(f"{module.__name__}.{part}")
        return module if wanted else sys.modules[f"{home}.{top}"]

    if not sources(f"{package}.launch"):
        sys.modules[f"{package}.launch"] = vars(sys.modules[package])["launch"] = launch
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
    module = importlib.util.module_from_spec(spec)
    loader.exec_module(module)  # pybind11 3 defines the functions only now
    return module


def toolkit(guess: str) -> str:
    """PyTorch takes the folder above nvcc for the toolkit, which it is not where nvcc is a link or a script."""
    if Path(guess, "include", "cuda_runtime.h").exists():
        return guess
    command = [str(Path(guess, "bin", "nvcc").resolve()), "--dryrun", "-c", "any.cu"]
    found = re.search(r"\bTOP=(.+)", subprocess.run(command, capture_output=True, text=True).stderr)
    return found[1] if found and Path(found[1], "include", "cuda_runtime.h").exists() else guess


def build_extension(name: str, sources: list[Path], build: Path, arch: int) -> ModuleType:
    from cuda.pathfinder import find_nvidia_header_directory
    from torch.utils import cpp_extension  # imports setuptools, which nothing else here needs

    if not cpp_extension.CUDA_HOME or not Path(cpp_extension.CUDA_HOME, "bin", "nvcc").exists():
        raise NoToolkit("a PyTorch extension needs nvcc and a CUDA build of torch; install them, or set CUDA_HOME")
    if not cpp_extension.is_ninja_available():
        raise NoToolkit("a PyTorch extension needs ninja: pip install ninja")
    if not shutil.which(compiler := cpp_extension.get_cxx_compiler()):
        raise NoToolkit(f"a PyTorch extension needs the C++ compiler {compiler}; install it, or set CXX")
    cpp_extension.CUDA_HOME = toolkit(cpp_extension.CUDA_HOME)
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
