"""Compiles CUDA with NVRTC, and keeps the machine code on disk for the next process."""

import contextlib
import functools
import hashlib
import re
from pathlib import Path
from typing import Any

from .cache import cache_folder
from .headers import HEADERS

INSTALL = "pip install cuda-bindings 'cuda-toolkit[cccl,crt,cudart,nvrtc]'"
INCLUDE = re.compile(rb'#\s*include\s*["<]([\w./+-]+)[">]')


class CompileError(Exception):
    """NVRTC refused a source. The message is its log."""


class NoToolkit(Exception):
    """This machine lacks a compiler."""


@functools.cache
def compiler() -> Any:
    try:
        from cuda.bindings import nvrtc  # loading NVRTC takes a while, and Triton kernels never need it

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError):
        raise NoToolkit(f"NVRTC is missing: {INSTALL}") from None
    return nvrtc


def compiled(path: Path, name: str, defines: dict[str, Any], arch: int) -> tuple[bytes, str]:
    """The machine code for one kernel of a source file, and that kernel's symbol."""
    nvrtc = compiler()
    from cuda.pathfinder import find_nvidia_header_directory

    # CUDA 12 has the headers that mma.h needs with nvcc's.
    includes = [path.parent, *filter(None, map(find_nvidia_header_directory, ["cudart", "cccl", "nvcc"]))]
    options = [f"--gpu-architecture=sm_{arch}{'a' if arch >= 90 else ''}", "--std=c++17", "-lineinfo"]
    options += [f"-I{folder}" for folder in includes]
    options += [f"-D{key}={int(item) if isinstance(item, bool) else item}" for key, item in defines.items()]
    texts, names = [text.encode() for text in HEADERS.values()], [header.encode() for header in HEADERS]
    _, program = nvrtc.nvrtcCreateProgram(path.read_bytes(), path.name.encode(), len(names), texts, names)
    try:
        nvrtc.nvrtcAddNameExpression(program, name.encode())
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        if int(failed):
            log = b" " * nvrtc.nvrtcGetProgramLogSize(program)[1]
            nvrtc.nvrtcGetProgramLog(program, log)
            raise CompileError(log.decode(errors="replace").rstrip("\0"))
        cubin = b" " * nvrtc.nvrtcGetCUBINSize(program)[1]
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return cubin, nvrtc.nvrtcGetLoweredName(program, name.encode())[1].decode()
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def sources(path: Path) -> dict[Path, bytes]:
    """A file, and those of its own that it includes."""
    found, unread = dict[Path, bytes](), [path.resolve()]
    while unread:
        if (each := unread.pop()) not in found and each.is_file():
            found[each] = each.read_bytes()
            names = [name.decode() for name in INCLUDE.findall(found[each])]
            unread += [(folder / name).resolve() for name in names for folder in (each.parent, path.parent)]
    return found


def compile_cubin(path: Path, name: str, defines: dict[str, Any], arch: int) -> tuple[bytes, str]:
    """`compiled`, once for each source and release of NVRTC. A file that was cut short fails its checksum."""
    what = [*sources(path).values()], name, defines, arch, compiler().nvrtcVersion()[1:], HEADERS
    kept = cache_folder() / "cubins" / hashlib.sha256(repr(what).encode()).hexdigest()
    with contextlib.suppress(OSError, ValueError):
        checksum, symbol, cubin = kept.read_bytes().split(b"\n", 2)
        if hashlib.sha256(symbol + cubin).hexdigest().encode() == checksum:
            return cubin, symbol.decode()
    cubin, text = compiled(path, name, defines, arch)
    checksum = hashlib.sha256(text.encode() + cubin).hexdigest().encode()
    with contextlib.suppress(OSError):
        kept.parent.mkdir(exist_ok=True)
        kept.write_bytes(b"\n".join([checksum, text.encode(), cubin]))
    return cubin, text
