"""Compiles a candidate without a GPU: calls it on tensors that have no memory, and compiles each launch in a fork."""

import contextlib
import hashlib
import itertools
import json
import os
import sys
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from evaluator.builder.binaries import instructions, resources
from evaluator.languages import LANGUAGES
from evaluator.languages.base import Binary
from evaluator.runtime.load import load
from evaluator.shared import build_cache, fake_gpu
from evaluator.shared.fake_gpu import OffTheGpu
from evaluator.shared.faults import Rejected, blamed
from evaluator.shared.layouts import laid_out
from evaluator.shared.messages import Launch
from evaluator.spec.records import Compiled, Machine

CRASHED = "the compiler crashed on a kernel, naming no line; look for a layout or a shape that its instructions lack"


class Disguised(str):
    """A device's name, which PyTorch takes for what it says and a launcher for a GPU."""

    type = "cuda"
    index = 0  # type: ignore[assignment]


class Builder:
    """A builder's process. Each language's launches come to `compile`."""

    def __init__(self) -> None:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        self.seen: dict[Any, int] = {}  # each variant's number
        self.launches: list[tuple[int, dict[str, int]]] | None = None  # of a workload's call: which, and how many
        self.compiling: list[int] = []
        self.count = 0  # of all launches
        self.cause = ""  # what the launcher first raised

    def build(
        self,
        folder: str,
        entry: str,
        out: str,
        machine: dict[str, Any],
        calls: list[list[Any]] | None,
        labels: list[str],
        constants: Sequence[int] = (),
    ) -> Any:
        """Raises if the candidate does not load. Otherwise returns what compiled, what did not, and what raised.

        `labels` names the first calls, which are workloads. An extension is built by loading it, and gets no calls.
        """
        self.out = Path(out)
        self.folder, self.machine = Path(folder), Machine.model_validate(machine)
        self.capability, self.shared_bytes = fake_gpu.capability(self.machine), self.machine.shared_bytes
        self.for_gpu = self.machine.gpu is not None
        if calls is None:
            fake_gpu.fake_gpu_queries(self.machine)
            with blamed(self.folder, loading=True), OffTheGpu("cpu"):
                load(self.folder, entry, Path(out))
            cubins = [usage for library in Path(out).glob("*/*.so") for usage in resources(library)]
            return {"compiled": [usage.model_dump() for usage in cubins], "errors": [], "raised": 0}
        build_cache.use(Path(out))
        self.pose_as_gpu()
        for language in LANGUAGES.values():
            language.intercept_launches(self)
        with blamed(self.folder, gpu=False, loading=True):
            run = load(self.folder, entry, constants=constants)
        raised = idle = 0
        launches: dict[str, Any] = {}
        for label, args in itertools.zip_longest(labels, calls):
            self.launches = launches[label] = [] if label else None
            before, returned = self.count, self.call(run, args, "meta") or self.call(run, args, "cpu")
            raised += not returned
            idle += returned and self.count == before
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
            "idle": idle,
            "cause": self.cause,
        }

    def call(self, run: Callable[..., Any], args: list[Any], device: str) -> bool:
        """On the CPU, for launchers that read a value; only small calls are worth that."""
        if device == "cpu" and any(isinstance(arg, dict) and torch.Size(arg["shape"]).numel() > 2**20 for arg in args):
            return False

        def made(arg: dict[str, Any]) -> torch.Tensor:
            make = torch.empty if device == "meta" else torch.zeros
            tensor = make(arg["shape"], dtype=getattr(torch, arg["dtype"]), device=device)
            return laid_out(tensor, arg["strides"]) if arg.get("strides") else tensor

        hollow = [made(arg) if isinstance(arg, dict) else arg for arg in args]
        try:
            with blamed(self.folder), OffTheGpu(device):
                run(*hollow)
        except Rejected as failed:
            self.cause = self.cause or failed.reason
            return False
        return True

    def pose_as_gpu(self) -> None:
        """Tensors that have no memory must pass a launcher's checks of their device."""

        def candidate_asks() -> bool:
            """Whether the caller's caller is the candidate. PyTorch's own code needs true answers."""
            return sys._getframe(2).f_code.co_filename.startswith(str(self.folder))

        def device(tensor: torch.Tensor) -> Any:
            real = torch._C.TensorBase.device.__get__(tensor)
            return Disguised(real) if candidate_asks() else real

        fake_gpu.fake_gpu_queries(self.machine)
        torch.Tensor.is_cuda = property(lambda _: True)  # type: ignore[assignment]
        torch.cuda.is_available = lambda: candidate_asks()
        torch.Tensor.device = property(device)  # type: ignore[assignment]
        # On tensors that have no memory, a custom op would run its fake implementation, which launches nothing.
        # PyTorch's own, which are registered by now, keep theirs.
        real_for_fake = property(lambda op: vars(op).get("_abstract_fn", op._init_fn), lambda *_: None)
        torch.library.CustomOpDef._abstract_fn = real_for_fake  # type: ignore[assignment]

    def compile(
        self,
        kernel: int | str,
        variant: Hashable,
        make: Callable[[], Binary],
        shape: dict[str, int],
        passed_over: tuple[type[Exception], ...] = (),
    ) -> None:
        self.count += 1
        known = (kernel, variant) in self.seen
        number = self.seen.setdefault((kernel, variant), len(self.seen))
        if self.launches is not None and not passed_over:
            self.launches.append((number, shape))
        if known:
            return
        if len(self.compiling) >= min(len(os.sched_getaffinity(0)), 32):
            os.waitpid(self.compiling.pop(0), 0)
        if pid := os.fork():
            self.compiling.append(pid)
            return
        result: dict[str, Any] = {"kernel": kernel, "number": number}
        saved = Path(f"{number:05}.result")
        try:
            saved.write_text(json.dumps(result | {"error": CRASHED}))  # stays if the compiler takes this process down
            with blamed(self.folder, loading=True):
                result["compiled"] = [usage.model_dump() for usage in self.usage(make())]
        except Rejected as failed:
            optional = isinstance(failed.__cause__, passed_over)
            result |= {} if failed.status == "unchecked" else {"error": failed.reason, "optional": optional}
        finally:
            with contextlib.suppress(OSError):
                saved.write_text(json.dumps(result))
            os._exit(0)

    def usage(self, binary: Binary) -> list[Compiled]:
        """The code of a workload's launch is kept, for `disassemble`."""
        name = hashlib.sha256(binary.cubin).hexdigest()[:16]
        path = (self.out / "launched" if self.launches is not None else Path()) / f"{name}.cubin"
        path.parent.mkdir(exist_ok=True)
        (draft := path.with_suffix(f".{os.getpid()}")).write_bytes(binary.cubin)  # two launches may have the same code
        found = resources(draft)
        draft.replace(path)
        return [
            Launch(**each.model_dump() | binary.facts, binary=name, symbol=each.name)
            for each in found
            if binary.symbol in (None, each.name)
        ]

    def disassemble(self, out: str, binaries: list[str]) -> dict[str, Any]:
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
            found = threads.map(instructions, [Path(out, "launched", f"{name}.cubin") for name in binaries])
            return dict(zip(binaries, found, strict=True))
