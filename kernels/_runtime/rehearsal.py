"""Runs a kernel's Python on tensors that have no memory, and launches nothing."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import _disable_current_modes

from . import launch, tensor_maps

TURN = threading.RLock()


@contextlib.contextmanager
def answering(owner: Any, name: str, answer: Any) -> Iterator[None]:
    """For this thread, a function does nothing but give that answer."""
    real, thread = getattr(owner, name), threading.get_ident()
    setattr(owner, name, lambda *args, **kwargs: answer if threading.get_ident() == thread else real(*args, **kwargs))
    try:
        yield
    finally:
        setattr(owner, name, real)


@contextlib.contextmanager
def rehearsing(mode: FakeTensorMode) -> Iterator[None]:
    from triton.runtime.jit import KernelInterface

    with (
        TURN,
        answering(KernelInterface, "__getitem__", lambda *args, **kwargs: None),
        answering(launch.Quick, "launch", None),
        answering(launch.Kernel, "__call__", None),
        answering(tensor_maps, "encoded", bytes(tensor_maps.SIZE)),
        answering(FakeTensor, "data_ptr", 0),  # so that a launcher's tests of alignment pass
        _disable_current_modes(),
        torch._C._DisableAutocast(),
        mode,
    ):
        yield
