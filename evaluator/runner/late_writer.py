"""Calls a candidate right behind a kernel that lets it start, and only later writes its inputs.

A kernel with a programmatic dependent launch then reads zeros if it has not waited. The writer also spoils the memory
that the call is about to allocate, as the last user of that memory might, so an early write is lost.
"""

import functools
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from evaluator.runner.timer import CYCLES_A_MICROSECOND
from evaluator.runtime import launch
from evaluator.shared.operations import UNWRITTEN

GATE_MICROSECONDS, LATE_MICROSECONDS = 3000, 200  # for the host to queue the call; for its kernel to start
BLOCKS = 16  # most SMs stay free for the candidate
SOURCE = """
struct Copy { uint4* to; const uint4* from; long long count; };

__global__ void write_late(const Copy* copies, int count, long long cycles) {
  asm volatile("griddepcontrol.launch_dependents;");
  for (const long long start = clock64(); clock64() - start < cycles;) {}
  for (const Copy* each = copies; each < copies + count; ++each)
    for (long long i = blockIdx.x * blockDim.x + threadIdx.x; i < each->count; i += gridDim.x * blockDim.x)
      each->to[i] = each->from ? each->from[i] : make_uint4(~0u, ~0u, ~0u, ~0u);
}
"""


@functools.cache
def writer() -> launch.Kernel:
    (path := Path("late_writer.cu").resolve()).write_text(SOURCE)
    return launch.Kernel(path, "write_late", {})


def form(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


class Allocations(TorchDispatchMode):
    """Makes a spare for each unwritten tensor that a call allocates, or hands out those of an earlier call."""

    def __init__(self, ready: Sequence[torch.Tensor] = ()) -> None:
        super().__init__()
        self.ready, self.spares = list(ready), list[torch.Tensor]()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket.__name__ not in UNWRITTEN or not result.is_cuda or "out" in (kwargs or {}):
            return result
        if self.ready and form(self.ready[0]) == form(result):
            return self.ready.pop(0)
        self.spares.append(result.new_empty_strided(result.shape, result.stride()))
        return result


def whole_copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.new_empty(0).set_(tensor.untyped_storage().clone(), 0, tensor.shape, tensor.stride())


def call_behind_writer(run: Callable[..., Any], args: dict[str, Any], on_time: Collection[str]) -> tuple[dict, Any]:
    """The arguments that the call got, and its result. Those that are `on_time` are there from the start."""
    late = [name for name, arg in args.items() if isinstance(arg, torch.Tensor) and name not in on_time]
    given = args | {name: whole_copy(args[name]) for name in late}
    with Allocations() as rehearsal:
        run(*given.values())
    for name in late:
        given[name].new_empty(0).set_(given[name].untyped_storage()).zero_()
    pairs = [(given[name], args[name].data_ptr()) for name in late] + [(each, 0) for each in rehearsal.spares]
    rows = [[to.data_ptr(), source, -(-to.untyped_storage().nbytes() // 16)] for to, source in pairs]
    copies = torch.tensor(rows, device="cuda")
    writer()(BLOCKS, 512, copies, 0, 0)  # loading it waits for the GPU
    torch.cuda._sleep(GATE_MICROSECONDS * CYCLES_A_MICROSECOND)
    writer()(BLOCKS, 512, copies, len(rows), LATE_MICROSECONDS * CYCLES_A_MICROSECOND)
    with Allocations(rehearsal.spares):
        result = run(*given.values())
    torch.cuda.synchronize()
    return given, result
