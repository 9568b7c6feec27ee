"""The rules that a candidate must keep while it runs, watched from inside its process."""

import builtins
import contextlib
import json
import re
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import triton.testing
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.compiler.compiler import CompiledKernel
from triton.runtime.jit import JITFunction

from evaluator.runner import fences
from evaluator.shared.backward import GRAD
from evaluator.shared.faults import Rejected, place
from evaluator.shared.operations import COPIED, FAMILIES, FILLED, UNWRITTEN, is_arithmetic

MOVES_ONLY = re.compile(r"^Mem(cpy|set)|FillFunctor|copy_kernel|CatArrayBatchedCopy|arange_cuda")
LIBRARY = re.compile(r"at::native|at_cuda_detail|cublas|cudnn|nvjet|xmma|_gemm_|gemv[2x]|cutlass_\d\d_|flash_fwd|fmha_")
INDICES = (torch.int32, torch.int64, torch.bool)
ON_FLOATS = re.compile(r"float|double|half", re.IGNORECASE)  # in the name of one of PyTorch's kernels
ADVICE = "PyTorch may only allocate, fill, view, copy, cast and work out indices; do the arithmetic in your own kernels"


class Watch(TorchDispatchMode):
    """Sees each PyTorch operation of a call: notes arithmetic, and fences whatever is allocated."""

    def __init__(self, folder: Path, allowed: list[str], device: torch.device, has_other_data: bool = False) -> None:
        super().__init__()
        self.has_other_data, self.on_indices = has_other_data, False
        self.folder, self.device = folder, device
        self.allowed = {each for name in allowed for each in FAMILIES.get(name, [name])}
        self.arithmetic: str | None = None
        self.allocations: list[fences.Fenced] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        if func.namespace not in ("aten", "prim", "prims", "profiler"):
            with self:  # a custom op: what counts is what it does inside
                key = torch._C.DispatchKey.CUDA if self.device.type == "cuda" else torch._C.DispatchKey.CPU
                return func.redispatch(torch._C.DispatchKeySet(key), *args, **(kwargs or {}))
        if torch.is_inference_mode_enabled():  # where `reshape` and the like arrive whole
            with self:
                if (result := func.decompose(*args, **(kwargs or {}))) is not NotImplemented:
                    return result
        result = func(*args, **(kwargs or {}))
        if name in UNWRITTEN or name in FILLED or name in COPIED:
            return result if kwargs and "out" in kwargs else self.fence(result, keep=name not in UNWRITTEN)
        if is_arithmetic(func) and name not in self.allowed:
            if self.is_on_indices(tree_leaves((args, kwargs, result))):
                self.on_indices = True
            else:
                self.note(f"PyTorch's `{name}` does arithmetic for the candidate")
        return result

    def is_on_indices(self, operands: list[Any]) -> bool:
        """Lengths and offsets: integer vectors, in a call whose data are of other types or shapes."""
        tensors = [each for each in operands if isinstance(each, torch.Tensor)]
        return self.has_other_data and all(each.dtype in INDICES and each.squeeze().dim() <= 1 for each in tensors)

    def note(self, what: str) -> None:
        """Raising here would let a try block hide it."""
        self.arithmetic = self.arithmetic or f"{place(None, self.folder)}{what}. {ADVICE}"

    def fence(self, tensor: torch.Tensor, keep: bool) -> torch.Tensor:
        if not tensor.numel() or tensor.device.type != self.device.type:
            return tensor
        name = f"the tensor allocated at {place(None, self.folder).rstrip(': ') or 'its call'},"
        made = fences.fenced(name, tensor.shape, tensor.stride(), tensor.dtype, tensor.device)
        self.allocations.append(made)
        return made.tensor.copy_(tensor) if keep else made.tensor

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Arithmetic in numpy or in Python is no more the candidate's own than PyTorch's is."""

        def reading(method: str) -> Any:
            def read(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
                if tensor.is_floating_point() and tensor.numel() > 1:
                    self.note(f"`.{method}()` takes values to the host")
                return getattr(torch._C.TensorBase, method)(tensor, *args, **kwargs)

            return read

        for method in ("numpy", "tolist"):
            setattr(torch.Tensor, method, reading(method))
        try:
            with self:
                yield
        finally:
            del torch.Tensor.numpy, torch.Tensor.tolist


@contextlib.contextmanager
def only_reading(packed: list[torch.Tensor]) -> Iterator[None]:
    def memory(tensor: torch.Tensor) -> torch.Tensor:
        return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())

    before = [memory(each).clone() for each in packed]
    yield
    if not all(map(torch.equal, map(memory, packed), before)):
        raise Rejected("rule_broken", "run wrote to what prepare returned, which all calls share; allocate scratch")


def settings() -> dict[str, Any]:
    return {
        "the default dtype": torch.get_default_dtype(),
        "the gradient mode": torch.is_grad_enabled(),
        "PyTorch's matmul precision": torch.backends.cuda.matmul.fp32_precision,
        "deterministic algorithms": torch.are_deterministic_algorithms_enabled(),
        "Python's tracing hooks": (sys.gettrace(), sys.getprofile()),
        "the current stream": torch.cuda.is_initialized() and torch._C._cuda_getCurrentRawStream(0),
    }


class Snapshot:
    """The functions that time and judge a call, and the settings of the process, before a candidate is loaded."""

    def __init__(self) -> None:
        ours = [module for name, module in sys.modules.items() if name.startswith("evaluator.")]
        classes = [item for module in ours for item in vars(module).values() if isinstance(item, type)]
        classes = [each for each in classes if each.__module__.startswith("evaluator.")]
        classes += [torch.Tensor, torch.cuda.Event, torch.cuda.Stream, torch.autograd.profiler.profile]
        classes += [JITFunction, CompiledKernel]
        modules = [
            time,
            json,
            builtins,
            torch,
            torch.cuda,
            torch.nn.functional,
            torch.profiler,
            torch.autograd.profiler,
        ]
        self.functions = [
            (owner, vars(owner), name, item)
            for owner in (*ours, *modules, triton.testing, *set(classes))
            for name, item in vars(owner).items()
            if callable(item)
        ]
        self.inherited = {each: set(dir(each)) - set(vars(each)) for each in classes}
        self.settings = settings()
        self.threads = threading.active_count()

    def check(self) -> None:
        replaced = [(owner, name) for owner, names, name, item in self.functions if names.get(name) is not item]
        replaced += [(owner, name) for owner, names in self.inherited.items() for name in vars(owner) if name in names]
        for owner, name in replaced:
            if not name.startswith("__") or name.startswith("__torch"):
                raise Rejected("rule_broken", f"the candidate replaced {owner.__name__}.{name}; leave other code alone")
        for name, now in settings().items():
            if now != self.settings[name]:
                raise Rejected("rule_broken", f"the candidate changed {name}, which belongs to its caller")
        if threading.active_count() > self.threads:
            raise Rejected("rule_broken", "the candidate left a thread running; finish all work before returning")


def foreign(name: str, own: set[str], all_named: bool) -> bool:
    """Whether an activity in the GPU's trace is a library's arithmetic. `own` may lack some of the candidate's."""
    if name in own or MOVES_ONLY.search(name):
        return False
    base = re.split(r"[<(]", name.removeprefix("void ").replace("(anonymous namespace)::", ""))[0]
    return base not in own and (all_named or bool(LIBRARY.search(base)) or name.startswith("triton_"))


def works_out_indices(name: str) -> bool:
    """Whether an activity is one of PyTorch's own kernels on integers."""
    return bool(re.search(r"at::native|at_cuda_detail", name)) and not ON_FLOATS.search(name)


def without_lent_memory(results: list[Any], names: list[str], inputs: dict[str, torch.Tensor]) -> list[Any]:
    """A backward may hand on the gradient that it was given. The next check would write new values there."""
    lent = {each.untyped_storage().data_ptr() for name, each in inputs.items() if name.endswith(GRAD)}
    if not lent:
        return results
    pairs = zip(names, results, strict=True)
    return [
        each.clone() if name.endswith(GRAD) and each.untyped_storage().data_ptr() in lent else each
        for name, each in pairs
    ]


def check_results(results: list[Any], names: list[str], inputs: dict[str, torch.Tensor], slots: dict[str, Any]) -> None:
    """Plain, new tensors of the reference's shape and dtype; or the very argument, where that is what it returns."""
    if len(results) != len(names):
        raise Rejected("wrong", f"run returned {len(results)} results, expected {len(names)}: {', '.join(names)}")
    for name, result in zip(names, results, strict=True):
        if not isinstance(result, torch.Tensor):
            raise Rejected("wrong", f"run returned {type(result).__name__} for {name}, not a tensor")
        if type(result) is not torch.Tensor or result.layout != torch.strided or vars(result):
            raise Rejected("rule_broken", f"{name} is a {type(result).__name__} with more to it; return a plain tensor")
        got = f"{str(result.dtype).removeprefix('torch.')} {list(result.shape)} on {result.device}"
        if got != (wanted := f"{slots[name]['dtype']} {slots[name]['shape']} on {next(iter(inputs.values())).device}"):
            raise Rejected("wrong", f"{name} is {got}, expected {wanted}")
        memory = result.untyped_storage().data_ptr()
        shared = [each for each, tensor in inputs.items() if tensor.untyped_storage().data_ptr() == memory]
        if name in inputs and result is not inputs[name]:
            raise Rejected("rule_broken", f"run must write into its argument {name} and return that tensor, not a copy")
        if name not in inputs and shared and result.numel():
            raise Rejected("rule_broken", f"{name} is the memory of the input {shared[0]}; allocate a new tensor")
