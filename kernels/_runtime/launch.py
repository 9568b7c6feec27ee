"""What a candidate gets from `import launch`: CUDA built by NVRTC, and cheap launches for it and for Triton."""

import ctypes
import functools
import struct
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

# PyTorch's private forms of these save microseconds at each launch. The public ones serve if those go.
current_device = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
current_stream = getattr(torch._C, "_cuda_getCurrentRawStream", lambda at: torch.cuda.current_stream(at).cuda_stream)

C_TYPES = {
    torch.bfloat16: "__nv_bfloat16",
    torch.float16: "__half",
    torch.float32: "float",
    torch.float64: "double",
    torch.int32: "int",
    torch.int64: "long long",
}

# NVRTC has no C library. These stand in for the headers that kernels include out of habit.
INTEGERS = "#pragma once\n" + "".join(
    f"typedef signed {name} int{bits}_t; typedef unsigned {name} uint{bits}_t;\n"
    for name, bits in [("char", 8), ("short", 16), ("int", 32), ("long long", 64)]
)
INTEGERS += "typedef unsigned long long uintptr_t;\n"
FLOATS = """#pragma once
#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fffffff)
#define FLT_MAX 3.402823466e+38f
"""
HEADERS = {
    "stdint.h": INTEGERS,
    "math.h": FLOATS,
    "cstdint": "#include <stdint.h>",
    "cuda_runtime.h": "#include <stdint.h>\n#include <math.h>",
    **dict.fromkeys(["cmath", "float.h", "cfloat"], "#include <math.h>"),
}

INVALID_CONTEXT = 201  # a CUresult
MOST_SHARED, LARGE_CLUSTERS = 8, 14  # two of CUfunction_attribute
COOPERATIVE = ctypes.create_string_buffer(struct.pack("=I4xi60x", 2, 1))  # one CUlaunchAttribute
CONFIG = "=7I4xQQI4x"  # CUlaunchConfig: grid, block, shared bytes, stream, attributes and their number


class CompileError(Exception):
    """NVRTC refused a source. The message is its log."""


class NoToolkit(Exception):
    """This machine lacks a compiler."""


def compile_cubin(path: Path, name: str, defines: dict[str, Any], arch: int) -> tuple[bytes, str]:
    """The machine code for one kernel of a source file, and that kernel's symbol."""
    try:
        from cuda.bindings import nvrtc  # loading NVRTC takes a while, and Triton kernels never need it
        from cuda.pathfinder import find_nvidia_header_directory

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError):
        raise NoToolkit("NVRTC is missing: pip install cuda-bindings 'cuda-toolkit[cudart,nvrtc]'") from None
    includes = [path.parent, *filter(None, map(find_nvidia_header_directory, ["cudart", "cccl"]))]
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


@functools.cache
def driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def check(code: int, doing: str) -> None:
    if code:
        text = ctypes.c_char_p()
        driver().cuGetErrorString(code, ctypes.byref(text))
        raise RuntimeError(f"CUDA error {code} while {doing}: {(text.value or b'unknown').decode()}")


def enter_context(device: int) -> None:
    """A thread that has made no CUDA runtime call yet has no current context."""
    context = ctypes.c_void_p()
    check(driver().cuDevicePrimaryCtxRetain(ctypes.byref(context), device), "finding the context")
    check(driver().cuCtxSetCurrent(context), "entering the context")


class Loaded:
    """A kernel on one device, with a buffer that holds its launch configuration and arguments."""

    def __init__(self, kernel: "Kernel", device: int, args: tuple[Any, ...]) -> None:
        major, minor = torch.cuda.get_device_capability(device)
        cubin, symbol = compile_cubin(kernel.path, kernel.name, kernel.defines, major * 10 + minor)
        enter_context(device)
        module, self.function = ctypes.c_void_p(), ctypes.c_void_p()
        check(driver().cuModuleLoadData(ctypes.byref(module), cubin), f"loading {kernel.name}")
        check(driver().cuModuleGetFunction(ctypes.byref(self.function), module, symbol.encode()), "finding a kernel")
        if major >= 9:
            check(driver().cuFuncSetAttribute(self.function, LARGE_CLUSTERS, 1), "allowing clusters of 16 blocks")
        sizes = self.parameter_sizes()
        if len(sizes) != len(args):
            raise TypeError(f"{kernel.name} takes {len(sizes)} arguments, but was launched with {len(args)}")
        layout, offsets = CONFIG, []
        for at, (size, arg) in enumerate(zip(sizes, args, strict=True)):
            offsets.append(struct.calcsize(layout))
            layout += field(size, arg, f"argument {at + 1} of {kernel.name}") + "x" * (-size % 8)
        self.pack = struct.Struct(layout).pack_into
        self.buffer = ctypes.create_string_buffer(struct.calcsize(layout))
        self.pointers = (ctypes.c_void_p * len(args))(*(ctypes.addressof(self.buffer) + at for at in offsets))
        self.launch = driver().cuLaunchKernelEx
        self.lock = threading.Lock()
        self.shared = 0

    def parameter_sizes(self) -> list[int]:
        sizes: list[int] = []
        offset, size = ctypes.c_size_t(), ctypes.c_size_t()
        query = driver().cuFuncGetParamInfo
        while not query(self.function, ctypes.c_size_t(len(sizes)), ctypes.byref(offset), ctypes.byref(size)):
            sizes.append(size.value)
        return sizes


def field(size: int, arg: Any, where: str) -> str:
    """The struct code that passes a Python value as a parameter of this size."""
    if isinstance(arg, bytes):
        codes = {len(arg): f"{size}s"}
    elif isinstance(arg, float):
        codes = {4: "f", 8: "d"}
    else:
        codes = {1: "b", 2: "h", 4: "i", 8: "q"} if isinstance(arg, int) else {8: "Q"}
    if size not in codes:
        raise TypeError(f"{where} has {size} bytes, which a {type(arg).__name__} does not fit")
    return codes[size]


class Kernel:
    """One CUDA kernel, compiled for each device at its first launch there."""

    def __init__(self, path: Path, name: str, defines: dict[str, Any]) -> None:
        self.path, self.name, self.defines = path, name, defines
        self.loaded: dict[int, Loaded] = {}

    def __call__(self, grid: Any, block: Any, *args: Any, shared: int = 0, cooperative: bool = False) -> None:
        """Launch on the current stream. Tensors pass as pointers; ints and floats take the parameter's width."""
        grid = (grid, 1, 1) if type(grid) is int else (*grid, 1, 1)[:3]
        block = (block, 1, 1) if type(block) is int else (*block, 1, 1)[:3]
        if 0 in grid:
            return
        device = current_device()
        on = self.loaded.get(device) or self.loaded.setdefault(device, Loaded(self, device, args))
        if shared > on.shared:
            check(driver().cuFuncSetAttribute(on.function, MOST_SHARED, shared), f"reserving {shared} shared bytes")
            on.shared = shared
        values = [arg if type(arg) is int else arg.data_ptr() if hasattr(arg, "data_ptr") else arg or 0 for arg in args]
        stream = current_stream(device)
        attributes = ctypes.addressof(COOPERATIVE) if cooperative else 0
        with on.lock:
            on.pack(on.buffer, 0, *grid, *block, shared, stream, attributes, cooperative, *values)
            code = on.launch(on.buffer, on.function, on.pointers, None)
            if code == INVALID_CONTEXT:
                enter_context(device)
                code = on.launch(on.buffer, on.function, on.pointers, None)
        if code:
            check(code, f"launching {self.name} with grid {grid} and block {block}")


class Cuda(dict[str, Kernel]):
    """The kernels of a source file that lies beside `launcher`, by name: `Cuda(__file__, "k.cu")["scale<float>"]`.

    Keywords become macros. Each kernel is compiled at its first launch.
    """

    def __init__(self, launcher: str, source: str, **defines: Any) -> None:
        self.path, self.defines = Path(launcher).parent / source, defines

    def __missing__(self, name: str) -> Kernel:
        return self.setdefault(name, Kernel(self.path, name, self.defines))


class Quick:
    """A cheap launcher for a Triton kernel. It goes above `@triton.jit`, and halves the host's time for a launch.

    The grid is a tuple. Run-time arguments go by position; constexprs and options by keyword.
    """

    def __init__(self, kernel: Any) -> None:
        self.kernel = kernel
        self.kept: dict[Any, Any] = {}
        self.positional = next((param.num for param in kernel.params if param.is_constexpr), len(kernel.params))

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        return functools.partial(self.launch, (*grid, 1, 1)[:3])

    def launch(self, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
        if len(args) != self.positional:
            raise TypeError(f"{self.kernel.__name__} takes {self.positional} arguments by position, then constexprs")
        values, kinds = [], []  # kinds tells apart all that Triton specialises on
        for arg in args:
            if type(arg) is int:
                kinds.append(-1 if arg == 1 else (arg & 15 == 0) + 2 * (not -(2**31) <= arg < 2**31))
            elif hasattr(arg, "data_ptr"):
                dtype, arg = arg.dtype, arg.data_ptr()
                kinds += [dtype, arg & 15 == 0]
            else:
                kinds.append(type(arg))  # type: ignore[arg-type]
            values.append(arg)
        device = current_device() if self.kept else -1
        kept = self.kept.get((device, *kinds, *options.items()))
        if kept is not None:
            run, fixed, constexprs = kept
            run(*grid, current_stream(device), *fixed, *values, *constexprs)
        elif (done := self.kernel[grid](*args, **options)) is not None:
            constexprs = [options.get(param.name, param.default) for param in self.kernel.params[self.positional :]]
            fixed = (done.function, done.packed_metadata, None, None, None)
            self.kept[(current_device(), *kinds, *options.items())] = (done.run, fixed, constexprs)
