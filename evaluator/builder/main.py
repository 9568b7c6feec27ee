"""Compiles a candidate without a GPU: calls it on tensors that have no memory, and compiles each launch in a fork."""

import contextlib
import hashlib
import itertools
import json
import math
import os
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from triton.backends.nvidia.driver import CudaLauncher
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.autotuner import Autotuner
from triton.runtime.errors import OutOfResources, PTXASError
from triton.runtime.jit import JITFunction

from evaluator.builder.binaries import instructions, resources
from evaluator.runtime import launch
from evaluator.runtime.load import load
from evaluator.shared import build_cache, fake_gpu
from evaluator.shared.fake_gpu import OffTheGpu
from evaluator.shared.faults import Rejected, blamed
from evaluator.shared.messages import Launch
from evaluator.spec.records import Compiled, Machine

PASSED_OVER = (OutOfResources, CompileTimeAssertionFailure, PTXASError)  # by the autotuner, if another will do

do_compile = JITFunction._do_compile


def count(sizes: Any) -> int:
    return int(sizes if isinstance(sizes, int) else math.prod(sizes))


class Disguised(str):
    """A device's name, which PyTorch takes for what it says and a launcher for a GPU."""

    type = "cuda"
    index = 0  # type: ignore[assignment]


class Builder:
    def __init__(self) -> None:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        self.seen: dict[Any, int] = {}
        self.launches: list[tuple[int, dict[str, int]]] | None = None  # of a workload's call: which, and how many
        self.shape: dict[str, int] = {}  # of the launch under way
        self.compiling: list[int] = []
        self.tuning = False

    def build(
        self,
        folder: str,
        entry: str,
        out: str,
        machine: dict[str, Any],
        calls: list[list[Any]] | None,
        labels: list[str],
    ) -> Any:
        """Raises if the candidate does not load. Otherwise returns what compiled, what did not, and what raised.

        `labels` names the first calls, which are workloads. An extension is built by loading it, and gets no calls.
        """
        self.out = Path(out)
        self.folder, self.machine = Path(folder), Machine.model_validate(machine)
        if calls is None:
            fake_gpu.fake_gpu_queries(self.machine)
            with blamed(self.folder, loading=True), OffTheGpu("cpu"):
                load(self.folder, entry, Path(out))
            cubins = [usage for library in Path(out).glob("*/*.so") for usage in resources(library)]
            return {"compiled": [usage.model_dump() for usage in cubins], "errors": [], "raised": 0}
        build_cache.use(Path(out))
        self.intercept()
        with blamed(self.folder, gpu=False, loading=True):
            run = load(self.folder, entry)
        raised = 0
        launches: dict[str, Any] = {}
        for label, args in itertools.zip_longest(labels, calls):
            self.launches = launches[label] = [] if label else None
            raised += not (self.call(run, args, "meta") or self.call(run, args, "cpu"))
        for pid in self.compiling:
            os.waitpid(pid, 0)
        results = [json.loads(path.read_text()) for path in sorted(Path().glob("*.result"))]
        usable = {result["kernel"] for result in results if "compiled" in result}
        faults = [result for result in results if not (result.get("optional") and result["kernel"] in usable)]
        built = {result["number"]: result.get("compiled", []) for result in results}
        return {
            "launches": {
                label: [usage | shape for number, shape in launches[label][:8] for usage in built.get(number, [])]
                for label in labels
            },
            "compiled": [usage for result in results for usage in result.get("compiled", [])],
            "errors": [result["error"] for result in faults if "error" in result],
            "raised": raised,
        }

    def call(self, run: Callable[..., Any], args: list[Any], device: str) -> bool:
        """On the CPU, for launchers that read a value; only small calls are worth that."""
        if device == "cpu" and any(isinstance(arg, dict) and torch.Size(arg["shape"]).numel() > 2**20 for arg in args):
            return False
        make = torch.empty if device == "meta" else torch.zeros
        hollow = [
            make(arg["shape"], dtype=getattr(torch, arg["dtype"]), device=device) if isinstance(arg, dict) else arg
            for arg in args
        ]
        with contextlib.suppress(Rejected), blamed(self.folder), OffTheGpu(device):
            run(*hollow)
            return True
        return False

    def intercept(self) -> None:
        def triton_launch(function: Any, key: Any, *rest: Any, warmup: bool | None = None) -> None:
            rest += () if warmup is None else (warmup,)
            self.fork(id(function), key, lambda: self.compile_triton(function, key, *rest))

        def triton_run(function: Any, *args: Any, grid: Any, **named: Any) -> Any:
            self.shape = {}
            with contextlib.suppress(Exception):  # Triton has more to offer a grid's function than we have
                meta = dict(zip(function.arg_names, args, strict=False)) | named
                self.shape = {"blocks": count(grid(meta) if callable(grid) else grid)}
            return run(function, *args, grid=grid, **named)

        def cuda_launch(kernel: launch.Kernel, grid: Any, block: Any, *_: Any, shared: int = 0, **__: Any) -> None:
            self.shape = {"blocks": count(grid), "threads": count(block)} | ({"shared_bytes": shared} if shared else {})
            self.fork(kernel.name, (kernel.path, repr(kernel.defines)), lambda: self.compile_cuda(kernel))

        def autotune(tuner: Any, *args: Any, **meta: Any) -> None:
            self.tuning, tuner.nargs = True, dict(zip(tuner.arg_names, args, strict=False))
            try:
                for config in tuner.prune_configs(meta):
                    tuner.fn.run(*args, **meta, **config.all_kwargs())
            finally:
                self.tuning = False
            tune(tuner, *args, **meta)

        def candidate_asks() -> bool:
            """Whether the caller's caller is the candidate. PyTorch's own code needs true answers."""
            return sys._getframe(2).f_code.co_filename.startswith(str(self.folder))

        def device(tensor: torch.Tensor) -> Any:
            real = torch._C.TensorBase.device.__get__(tensor)
            return Disguised(real) if candidate_asks() else real

        tune, run = Autotuner.run, JITFunction.run
        JITFunction.run = triton_run
        fake_gpu.fake_gpu_queries(self.machine)
        Autotuner.run = autotune
        JITFunction._do_compile = triton_launch
        launch.Kernel.__call__ = cuda_launch  # type: ignore[method-assign, assignment]
        torch.Tensor.is_cuda = property(lambda _: True)  # type: ignore[assignment]
        torch.cuda.is_available = lambda: candidate_asks()
        torch.Tensor.device = property(device)  # type: ignore[assignment]
        # On tensors that have no memory, a custom op would run its fake implementation, which launches nothing.
        torch.library.CustomOpDef._abstract_fn = property(lambda op: op._init_fn, lambda *_: None)  # type: ignore[assignment]

    def fork(self, kernel: int | str, variant: Any, compile_: Callable[[], list[Compiled]]) -> None:
        known = (kernel, variant) in self.seen
        number = self.seen.setdefault((kernel, variant), len(self.seen))
        if self.launches is not None and not self.tuning:
            self.launches.append((number, self.shape))
        if known:
            return
        if len(self.compiling) >= min(len(os.sched_getaffinity(0)), 32):
            os.waitpid(self.compiling.pop(0), 0)
        if pid := os.fork():
            self.compiling.append(pid)
            return
        result: dict[str, Any] = {"kernel": kernel, "number": number}
        try:
            with blamed(self.folder, loading=True):
                result["compiled"] = [usage.model_dump() for usage in compile_()]
        except Rejected as failed:
            passed_over = self.tuning and isinstance(failed.__cause__, PASSED_OVER)
            result |= {} if failed.status == "unchecked" else {"error": failed.reason, "optional": passed_over}
        finally:
            with contextlib.suppress(OSError):
                Path(f"{number:05}.result").write_text(json.dumps(result))
            os._exit(0)

    def compile_triton(
        self, function: Any, key: Any, signature: Any, device: Any, constants: Any, *rest: Any
    ) -> list[Compiled]:
        def compile_launcher() -> None:
            """Triton 3.6 builds one in C from the signature, and stops where it needs more. Later ones need none."""
            with contextlib.suppress(AttributeError, RuntimeError, OSError, subprocess.CalledProcessError):
                CudaLauncher(function.ASTSource(function, signature, constants), None)

        with ThreadPoolExecutor(1) as beside:
            if self.machine.gpu:
                beside.submit(compile_launcher)
            kernel = do_compile(function, key, signature, device, constants, *rest)
        if kernel.metadata.shared > self.machine.shared_bytes:
            raise OutOfResources(kernel.metadata.shared, self.machine.shared_bytes, "shared memory")
        shared = {"shared_bytes": kernel.metadata.shared, "threads": 32 * kernel.metadata.num_warps}
        return [usage.model_copy(update=shared) for usage in self.usage(kernel.kernel)]

    def compile_cuda(self, kernel: launch.Kernel) -> list[Compiled]:
        cubin, symbol = launch.compile_cubin(
            kernel.path, kernel.name, kernel.defines, fake_gpu.capability(self.machine)
        )
        named = {"name": kernel.name}
        return [usage.model_copy(update=named) for usage in self.usage(cubin) if usage.name == symbol]

    def usage(self, cubin: bytes) -> list[Compiled]:
        """The code of a workload's launch is kept, for `disassemble`."""
        name = hashlib.sha256(cubin).hexdigest()[:16]
        path = (self.out / "launched" if self.launches is not None else Path()) / f"{name}.cubin"
        path.parent.mkdir(exist_ok=True)
        (draft := path.with_suffix(f".{os.getpid()}")).write_bytes(cubin)  # two launches may have the same code
        found = resources(draft)
        draft.replace(path)
        return [Launch(**each.model_dump(), binary=name, symbol=each.name) for each in found]

    def disassemble(self, out: str, binaries: list[str]) -> dict[str, Any]:
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
            found = threads.map(instructions, [Path(out, "launched", f"{name}.cubin") for name in binaries])
            return dict(zip(binaries, found, strict=True))
