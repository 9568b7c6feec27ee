"""CUDA's driver, and the caller's device and stream."""

import ctypes
import functools

import torch

# PyTorch's private forms of these save microseconds at each launch. The public ones serve if those go.
current_device = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
current_stream = getattr(torch._C, "_cuda_getCurrentRawStream", lambda at: torch.cuda.current_stream(at).cuda_stream)

INVALID_CONTEXT = 201  # a CUresult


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
