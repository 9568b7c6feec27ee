"""Answers a launcher's questions about the GPU in a process that has none."""

import contextlib
import math
from types import SimpleNamespace
from typing import Any

import torch
import triton
from torch.overrides import TorchFunctionMode
from triton.backends.compiler import GPUTarget
from triton.runtime.autotuner import Autotuner
from triton.runtime.errors import InterpreterError

from evaluator.spec.records import Machine

bench = Autotuner._bench


def capability(machine: Machine) -> int:
    return int(machine.arch.removeprefix("sm_"))


def fake_gpu_queries(machine: Machine) -> None:
    major, minor = divmod(capability(machine), 10)
    properties = SimpleNamespace(
        name=machine.gpu or machine.arch,
        major=major,
        minor=minor,
        multi_processor_count=machine.multiprocessors,
        total_memory=machine.memory_bytes,
        L2_cache_size=machine.l2_bytes,
        shared_memory_per_block_optin=machine.shared_bytes,
        max_threads_per_multi_processor=2048,
        regs_per_multiprocessor=65536,
        warp_size=32,
    )
    answers = {
        "get_device_properties": properties,
        "get_device_capability": (major, minor),
        "current_device": 0,
        "device": contextlib.nullcontext(),
        "synchronize": None,
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    for_triton = {
        "multiprocessor_count": machine.multiprocessors,
        "max_shared_mem": machine.shared_bytes,
        "max_num_regs": properties.regs_per_multiprocessor,
        "warpSize": properties.warp_size,
    }
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", capability(machine), 32),
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_active_torch_device=lambda: torch.device("cpu"),
            utils=SimpleNamespace(get_device_properties=lambda device: for_triton),
        )
    )
    Autotuner.do_bench = staticmethod(lambda call, **_: call())
    Autotuner._bench = first_that_runs


def first_that_runs(tuner: Any, *args: Any, **meta: Any) -> list[float]:
    """Nothing can be timed. One trial launch still shows a kernel that works in place and has no `restore_value`."""
    if getattr(tuner, "tried_on", None) is not tuner.nargs:
        with contextlib.suppress(InterpreterError):
            bench(tuner, *args, **meta)
            tuner.tried_on = tuner.nargs
            return [1.0] * 3
    return [math.inf] * 3


class OffTheGpu(TorchFunctionMode):
    """A mode that sends to another device what a launcher makes on the GPU, or moves there."""

    def __init__(self, device: str) -> None:
        super().__init__()
        self.device = device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def moved(arg: Any) -> Any:
            on_gpu = isinstance(arg, str | torch.device) and str(arg).startswith("cuda")
            return self.device if on_gpu and func is not torch.device else arg

        if func is torch.Tensor.cuda:
            return args[0].to(self.device)
        return func(*map(moved, args), **{name: moved(arg) for name, arg in (kwargs or {}).items()})
