"""The memory through which tensors pass between the judge and a runner: CUDA IPC, or shared memory without a GPU.

It holds inputs and the candidate's results, never an expected result.
"""

import ctypes
import fcntl
import math
import mmap
import os
from typing import Any

import torch

from evaluator.runtime.launch import check, driver
from evaluator.shared.faults import TooLarge

SHARED_BYTES = 2**33  # only the pages that are touched exist
LEAST_GPU_BYTES = 2**29
OUT_OF_MEMORY = 2

Slot = dict[str, Any]  # offset, shape, dtype


class Handle(ctypes.Structure):
    """CUDA's CUipcMemHandle."""

    _fields_ = (("bytes", ctypes.c_ubyte * 64),)


class Span:
    """Device memory, in the form that `torch.as_tensor` takes."""

    def __init__(self, pointer: int, size: int) -> None:
        self.__cuda_array_interface__ = {"shape": (size,), "typestr": "|u1", "data": (pointer, False), "version": 2}


class Mailbox:
    """A block of memory, indexed by slots that each hold a tensor."""

    memory: torch.Tensor

    def __getitem__(self, slot: Slot) -> torch.Tensor:
        dtype = getattr(torch, slot["dtype"])
        size = math.prod(slot["shape"]) * dtype.itemsize
        return self.memory[slot["offset"] : slot["offset"] + size].view(dtype).view(slot["shape"])


def shared_memory(descriptor: int) -> torch.Tensor:
    return torch.frombuffer(mmap.mmap(descriptor, SHARED_BYTES), dtype=torch.uint8)


class Owned(Mailbox):
    """The judge's end of the mailbox. It alone says where each tensor goes."""

    def __init__(self, gpu: bool) -> None:
        self.gpu = gpu
        self.address: list[Any] | None = None  # what a runner needs to open it
        self.pointers: list[int] = []
        self.descriptors: list[int] = []
        self.memory = torch.empty(0, dtype=torch.uint8)
        if not gpu:
            self.descriptors = [os.memfd_create("mailbox", os.MFD_ALLOW_SEALING)]
            os.ftruncate(self.descriptors[0], SHARED_BYTES)
            fcntl.fcntl(self.descriptors[0], fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
            self.memory = shared_memory(self.descriptors[0])

    def lay_out(self, tensors: list[torch.Tensor]) -> list[Slot]:
        """Slots for tensors like these. They replace all earlier slots."""
        slots, end = [], 0
        for tensor in tensors:
            slots.append(
                {"offset": end, "shape": list(tensor.shape), "dtype": str(tensor.dtype).removeprefix("torch.")}
            )
            end += tensor.nbytes + -tensor.nbytes % 512
        if end > len(self.memory) or not len(self.memory):
            self.grow(max(end, LEAST_GPU_BYTES))
        return slots

    def grow(self, size: int) -> None:
        if not self.gpu:
            raise TooLarge
        pointer, handle = ctypes.c_uint64(), Handle()
        size += size // 8
        code = driver().cuMemAlloc_v2(ctypes.byref(pointer), ctypes.c_size_t(size))
        if code == OUT_OF_MEMORY:
            torch.cuda.empty_cache()
            code = driver().cuMemAlloc_v2(ctypes.byref(pointer), ctypes.c_size_t(size))
        if code == OUT_OF_MEMORY:
            raise TooLarge
        check(code, "allocating the mailbox")
        check(driver().cuIpcGetMemHandle(ctypes.byref(handle), pointer), "sharing the mailbox")
        self.pointers.append(pointer.value)
        self.memory = torch.as_tensor(Span(pointer.value, size), device="cuda")
        self.address = [bytes(handle).hex(), size]

    def trim(self, everything: bool = False) -> None:
        """Free what no runner has open any more."""
        while len(self.pointers) > (not everything):
            check(driver().cuMemFree_v2(ctypes.c_uint64(self.pointers.pop(0))), "freeing the mailbox")
        if self.gpu and not self.pointers:
            self.memory, self.address = torch.empty(0, dtype=torch.uint8), None


class Opened(Mailbox):
    """A runner's end of the mailbox."""

    def __init__(self, descriptor: int | None) -> None:
        self.pointer = ctypes.c_uint64()
        if descriptor is not None:
            self.memory = shared_memory(descriptor)

    def open(self, handle: str, size: int) -> None:
        if self.pointer:
            check(driver().cuIpcCloseMemHandle(self.pointer), "closing the mailbox")
        theirs = Handle.from_buffer_copy(bytes.fromhex(handle))
        check(driver().cuIpcOpenMemHandle_v2(ctypes.byref(self.pointer), theirs, 1), "opening the mailbox")
        self.memory = torch.as_tensor(Span(self.pointer.value, size), device="cuda")
