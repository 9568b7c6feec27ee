"""Builds a candidate's C++ and CUDA with nvcc, once, behind PyTorch's binding or tvm-ffi's."""

import contextlib
import functools
import hashlib
import importlib.machinery
import importlib.util
import inspect
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from filelock import FileLock

from .cache import cache_folder
from .launch import NoToolkit

COMPILED = (".cpp", ".cc", ".cxx", ".cu")
HALVES = ("HALF_OPERATORS", "HALF_CONVERSIONS", "HALF2_OPERATORS", "BFLOAT16_CONVERSIONS")


class Extension:
    """What a candidate gets from `import extension`. It builds in `build`, by default in the user's cache."""

    def __init__(self, folder: Path, build: Path | None) -> None:
        self.folder, self.build = folder, build

    @functools.cached_property
    def target(self) -> str:
        major, minor = torch.cuda.get_device_capability()
        return f"{major}.{minor}{'a' if major >= 9 else ''}"

    def load(
        self, cuda_flags: Sequence[str] = (), link_flags: Sequence[str] = (), cxx_flags: Sequence[str] = ()
    ) -> Any:
        """The module that the folder's C++ and CUDA files make. The flags are nvcc's, the linker's and the host's."""
        files = sorted(path for path in self.folder.rglob("[!.]*") if path.suffix in (*COMPILED, ".h", ".hpp", ".cuh"))
        texts = [path.read_bytes() for path in files]
        sources = [str(path) for path in files if path.suffix in COMPILED]
        through_tvm = any(b"TVM_FFI_DLL_EXPORT" in text for text in texts)
        build = self.by_tvm if through_tvm else self.by_torch
        make = functools.partial(
            build, sources, self.anchored(cuda_flags), [*link_flags], cxx_flags=self.anchored(cxx_flags)
        )
        what = repr((texts, cuda_flags, link_flags, cxx_flags))
        return self.once(what, make, open_tvm if through_tvm else open_python)

    def anchored(self, flags: Sequence[str]) -> list[str]:
        """A relative `-I` starts at the sources, though the compilers run elsewhere."""
        return [re.sub(r"^-I(?=[\w.])", lambda _: f"-I{shlex.quote(str(self.folder))}/", flag) for flag in flags]

    def once(self, what: str, make: Callable[[str, Path], Any], reopen: Callable[[Path], Any]) -> Any:
        name = f"kernelyard_{hashlib.sha256(what.encode()).hexdigest()[:16]}"
        versions = f"{torch.__version__}-{sys.implementation.cache_tag}-{self.target}"
        place = (self.build or cache_folder() / f"extensions-{versions}") / name
        if not (place / "built").exists():
            place.mkdir(parents=True, exist_ok=True)
            with FileLock(place / "building"):
                (place / "lock").unlink(missing_ok=True)  # PyTorch's own lock outlives a killed build
                module = make(name, place)
                (place / "built").touch()
                return module
        return reopen(place / f"{name}.so")

    def torch_options(self, place: Path, flags: list[str], cuda_flags: list[str]) -> dict[str, Any]:
        from cuda.pathfinder import find_nvidia_header_directory

        # PyTorch's headers include cuBLAS's and cuSPARSE's, which a small toolkit lacks and torch's own wheels have.
        libraries = [f"-idirafter{folder}" for folder in [find_nvidia_header_directory("cusparse")] if folder]
        code = self.target.replace(".", "")
        ours = ["-O3", "-lineinfo", f"-gencode=arch=compute_{code},code=sm_{code}"]
        ours += [f"-U__CUDA_NO_{half}__" for half in HALVES] + [f"-Xcompiler={flag}" for flag in libraries]
        return {
            "extra_cflags": ["-O2", *libraries, *flags],
            "extra_cuda_cflags": [*ours, *cuda_flags],
            "build_directory": str(place),
            "with_cuda": True,
            "verbose": False,
        }

    def by_torch(
        self,
        sources: list[str],
        cuda_flags: list[str],
        link_flags: list[str],
        name: str,
        place: Path,
        cxx_flags: Sequence[str] = (),
    ) -> Any:
        options = self.torch_options(place, [*cxx_flags], cuda_flags)
        return toolchain().load(
            name, sources, extra_ldflags=link_flags, extra_include_paths=[str(self.folder)], **options
        )

    def by_tvm(
        self,
        sources: list[str],
        cuda_flags: list[str],
        link_flags: list[str],
        name: str,
        place: Path,
        cxx_flags: Sequence[str] = (),
    ) -> Any:
        home, library = toolchain().CUDA_HOME, tvm_ffi()
        with mock.patch.dict(os.environ, TVM_FFI_CUDA_ARCH_LIST=self.target, CUDA_HOME=home):
            built = library.cpp.build(
                name,
                sources=sources,
                extra_cflags=[*cxx_flags],
                extra_cuda_cflags=["-O3", "-lineinfo", *cuda_flags],
                extra_ldflags=[f"-L{home}/lib", *link_flags],
                extra_include_paths=[str(self.folder), f"{home}/include"],
                build_directory=str(place),
            )
        return open_tvm(Path(built))

    @contextlib.contextmanager
    def serving_inline(self) -> Iterator[None]:
        """While a candidate is imported, PyTorch's `load_inline` builds as `load` does, and only once."""
        from torch.utils import cpp_extension

        real = cpp_extension.load_inline

        def load_inline(*args: Any, **named: Any) -> Any:
            given = inspect.signature(real).bind(*args, **named).arguments

            def make(name: str, place: Path) -> Any:
                toolchain()
                flags = (given.get(kind) or [] for kind in ("extra_cflags", "extra_cuda_cflags"))
                return real(**given | self.torch_options(place, *flags) | {"name": name})

            return self.once(repr(given), make, open_python)

        with mock.patch.object(cpp_extension, "load_inline", load_inline):
            yield


def open_python(library: Path) -> Any:
    loader = importlib.machinery.ExtensionFileLoader(library.stem, str(library))
    spec = importlib.util.spec_from_loader(library.stem, loader)
    assert spec
    module = importlib.util.module_from_spec(spec)
    loader.exec_module(module)  # pybind11 3 defines the functions only now
    return module


def open_tvm(library: Path) -> Any:
    return tvm_ffi().load_module(str(library))


def tvm_ffi() -> Any:
    try:
        importlib.import_module("tvm_ffi.cpp")
    except ImportError:
        raise NoToolkit("this kernel binds through tvm-ffi: pip install apache-tvm-ffi") from None
    return sys.modules["tvm_ffi"]


def toolchain() -> Any:
    """PyTorch's builder, once it is known to have what it needs."""
    from torch.utils import cpp_extension  # imports setuptools, which nothing else here needs

    if not cpp_extension.CUDA_HOME or not Path(cpp_extension.CUDA_HOME, "bin", "nvcc").exists():
        raise NoToolkit("an extension needs nvcc and a CUDA build of torch; install them, or set CUDA_HOME")
    if not cpp_extension.is_ninja_available():
        raise NoToolkit("an extension needs ninja: pip install ninja")
    if not shutil.which(compiler := cpp_extension.get_cxx_compiler()):
        raise NoToolkit(f"an extension needs the C++ compiler {compiler}; install it, or set CXX")
    cpp_extension.CUDA_HOME = toolkit(cpp_extension.CUDA_HOME)
    return cpp_extension


def toolkit(guess: str) -> str:
    """PyTorch takes the folder above nvcc for the toolkit, which it is not where nvcc is a link or a script."""
    if Path(guess, "include", "cuda_runtime.h").exists():
        return guess
    command = [str(Path(guess, "bin", "nvcc").resolve()), "--dryrun", "-c", "any.cu"]
    found = re.search(r"\bTOP=(.+)", subprocess.run(command, capture_output=True, text=True).stderr)
    return found[1] if found and Path(found[1], "include", "cuda_runtime.h").exists() else guess
