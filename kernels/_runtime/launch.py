"""What a candidate gets from `import launch`: CUDA built by NVRTC, tensor maps, and cheap launches."""

import ctypes
import functools
import struct
import threading
from pathlib import Path
from typing import Any

import torch

from .cubins import CompileError as CompileError
from .cubins import NoToolkit as NoToolkit
from .cubins import compile_cubin
from .libcuda import INVALID_CONTEXT, check, current_device, current_stream, driver, enter_context
from .quick import Quick as Quick
from .tensor_maps import tensor_map as tensor_map

C_TYPES = {
    torch.bfloat16: "__nv_bfloat16",
    torch.float16: "__half",
    torch.float32: "float",
    torch.float64: "double",
    torch.int32: "int",
    torch.int64: "long long",
}

MOST_SHARED, LARGE_CLUSTERS = 8, 14  # two of CUfunction_attribute
COOPERATIVE, CLUSTER, DEPENDENT = 2, 4, 6  # three of CUlaunchAttributeID
ATTRIBUTE = "=I4x3I52x"  # CUlaunchAttribute: its id, and up to three values
CONFIG = "=7I4xQQI4x"  # CUlaunchConfig: grid, block, shared bytes, stream, attributes and their number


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
        self.shared, self.has_dependent_launch = 0, major >= 9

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


@functools.cache
def attributes(cooperative: bool, cluster: int | tuple[int, ...] | None, dependent: bool) -> tuple[Any, int, int]:
    """An array of CUlaunchAttribute, which the cache keeps alive; its address, and its length."""
    sides = (*((cluster,) if isinstance(cluster, int) else cluster or ()), 1, 1, 1)[:3]
    wanted = {
        (COOPERATIVE, 1, 0, 0): cooperative,
        (CLUSTER, *sides): sides != (1, 1, 1),
        (DEPENDENT, 1, 0, 0): dependent,
    }
    packed = [struct.pack(ATTRIBUTE, *each) for each, is_wanted in wanted.items() if is_wanted]
    array = ctypes.create_string_buffer(b"".join(packed))
    return array, ctypes.addressof(array), len(packed)


class Kernel:
    """One CUDA kernel, compiled for each device at its first launch there."""

    def __init__(self, path: Path, name: str, defines: dict[str, Any]) -> None:
        self.path, self.name, self.defines = path, name, defines
        self.loaded: dict[int, Loaded] = {}

    def __call__(
        self,
        grid: Any,
        block: Any,
        *args: Any,
        shared: int = 0,
        cooperative: bool = False,
        cluster: int | tuple[int, ...] | None = None,
        dependent: bool = False,
    ) -> None:
        """Launch on the current stream. Tensors pass as pointers; ints and floats take the parameter's width.

        A `dependent` kernel may start before the one ahead of it has ended, and must run `griddepcontrol.wait`.
        """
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
        options = (0, 0)
        if cooperative or cluster or dependent:
            options = attributes(cooperative, cluster, dependent and on.has_dependent_launch)[1:]
        with on.lock:
            on.pack(on.buffer, 0, *grid, *block, shared, stream, *options, *values)
            code = on.launch(on.buffer, on.function, on.pointers, None)
            if code == INVALID_CONTEXT:
                enter_context(device)
                code = on.launch(on.buffer, on.function, on.pointers, None)
        if code:
            in_clusters = f" in clusters of {cluster}, which must divide the grid" if cluster else ""
            check(code, f"launching {self.name} with grid {grid} and block {block}{in_clusters}")


class Cuda(dict[str, Kernel]):
    """The kernels of a source file that lies beside `launcher`, by name: `Cuda(__file__, "k.cu")["scale<float>"]`.

    Keywords become macros. Each kernel is compiled at its first launch.
    """

    def __init__(self, launcher: str, source: str, **defines: Any) -> None:
        self.path, self.defines = Path(launcher).parent / source, defines

    def __missing__(self, name: str) -> Kernel:
        return self.setdefault(name, Kernel(self.path, name, self.defines))
