"""Answers a launcher's questions about the GPU in a process that has none."""

import contextlib
from types import SimpleNamespace
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.autotuner import Autotuner

from evaluator.records import Machine


def capability(machine: Machine) -> int:
    return int(machine.arch.removeprefix("sm_"))


def stand_in(machine: Machine) -> None:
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
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", capability(machine), 32),
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_benchmarker=lambda: None,
        )
    )
    Autotuner._bench = all_equal


def all_equal(self: Any, *args: Any, config: Any, **meta: Any) -> list[float]:
    """Nothing can be timed, so the autotuner takes its first configuration."""
    return [1.0, 1.0, 1.0]
