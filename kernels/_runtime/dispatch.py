"""Chooses, for a call of a promoted op, the kernel that runs it and the guards around that kernel."""

import json
import os
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from .cubins import INSTALL, CompileError, NoToolkit, compiler
from .guards import alike
from .libcuda import current_device
from .load import load
from .prepared import Prepared
from .results import Strides, as_list, as_result, conformed, conforming
from .routing import Router
from .signature import LAYOUT, Point, bind, covered, dense_strides, layout_of

Run = Callable[..., Any]

REFERENCE_ONLY = os.environ.get("KERNELYARD_REFERENCE", "").lower() not in ("", "0", "false", "no")
MOST_PLANS, MOST_LAYOUTS = 4096, 16
SCALARS = {"int": int, "float": float, "bool": bool, "str": str}


class Dispatcher:
    """Chooses and guards the kernel for each kind of call of one op.

    `plans` maps a call's sizes, alignment and scalars to ready functions, each behind a test of its tensors.
    """

    def __init__(self, folder: Path, reference: Run, baseline: Run) -> None:
        table = json.loads((folder / "routes.json").read_bytes())
        self.folder, self.reference, self.baseline = folder, reference, baseline
        self.name, self.signature, self.archs = table["op"], table["signature"], table["archs"]
        self.spec_hash = table["spec_hash"]
        self.args, self.returns = self.signature["args"], self.signature["returns"]
        self.tensors = [at for at, arg in enumerate(self.args.values()) if "shape" in arg]
        self.written = [at for at, arg in enumerate(self.args.values()) if arg.get("in_place")]
        self.constants = [at for at, arg in enumerate(self.args.values()) if arg.get("constant")]
        # PyTorch's fused attention gives wrong results, and no error, for rows that are not aligned.
        self.attends = b"scaled_dot_product" in (folder / "reference.py").read_bytes()
        self.plans: dict[Any, list[tuple[Run, Run]]] = {}
        self.loaded: dict[str, Run] = {}
        self.routers: dict[str, Router] = {}
        self.recast: dict[Any, bool] = {}

    def given(self, args: Sequence[Any]) -> list[int]:
        """Where a call has tensors: an optional one may be None."""
        return [at for at in self.tensors if args[at] is not None]

    def check(self, args: Sequence[Any]) -> Point:
        try:
            return bind(self.signature, args)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{self.name}: {error}") from None

    def call_reference(self, *args: Any) -> Any:
        self.check(args)
        return self.reference(*args)

    def call(self, args: Sequence[Any]) -> Any:
        """For a compiled graph, which passes plain tensors and needs no gradient."""
        tensors, parts = [], list(args)
        for at in self.tensors:  # without CUDA graphs, a decode step waits for this loop
            tensors.append(tensor := args[at])
            parts[at] = tensor if tensor is None else (tensor.shape, tensor.data_ptr() & 15)
        for fits, plan in self.plans.get(key := tuple(parts), ()):
            if fits(*tensors):
                return plan(*args)
        return self.first_call(key, *args)

    def first_call(self, key: Any, *args: Any) -> Any:
        """Check the arguments, make the call, and keep the quickest function that does the same for this key."""
        kernel = self.route(self.check(args), args)
        if kernel is None:
            self.keep(key, args, self.reference)
            return self.reference(*args)
        run, strides = self.guarded(kernel, args), self.strides(kernel, args)
        try:
            given = run(*args)
        except (NoToolkit, CompileError) as error:  # NVRTC builds at the first launch, and may lack a header here
            if self.written or "folder" not in kernel:  # another of its kernels may have written already
                raise
            self.give_up(kernel["folder"], error if isinstance(error, NoToolkit) else f"{error}\nTry: {INSTALL}")
            run = self.guarded(kernel, args)
            given = run(*args)
        result = conformed(given, self.returns, strides)
        settled = result is given and not {"no_graph", "nondeterministic"} & set(kernel["guards"])
        self.keep(key, args, run if settled else conforming(run, self.returns, strides))
        return result

    def keep(self, key: Any, args: Sequence[Any], plan: Run) -> None:
        if len(self.plans) >= MOST_PLANS:
            self.plans.clear()
        fits = alike([args[at] for at in self.given(args)])
        if len(self.given(args)) < len(self.tensors):
            fits = ignoring_none(fits)
        self.plans[key] = [(fits, plan), *self.plans.get(key, [])][:MOST_LAYOUTS]

    def route(self, point: Point, args: Sequence[Any], plain: bool = False) -> dict[str, Any] | None:
        """What is known of the kernel for this call, or None where the reference must serve."""
        tensors = [args[at] for at in self.given(args)]
        plain = plain or all(
            type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_neg() for tensor in tensors
        )
        if REFERENCE_ONLY or not plain or not covered(self.signature, point):
            return None
        arch = self.archs.get(name := architecture(tensors[0].device) or "")
        if arch is None or arch["spec_hash"] != self.spec_hash or any(overlaps(args[at]) for at in self.written):
            return None
        if torch.is_autocast_enabled(tensors[0].device.type) and self.is_recast(args):
            return None
        if name not in self.routers:
            self.routers[name] = Router(self.signature, arch)
        named = {name: arg for name, arg in zip(self.args, args, strict=True) if isinstance(arg, torch.Tensor)}
        layout = layout_of(self.signature.get("layouts", []), named, point)
        kernel = arch["kernels"].get(self.routers[name].serving({LAYOUT: layout} | point), {"guards": []})
        if "nonempty" in kernel["guards"] and not all(tensor.numel() for tensor in tensors):
            return None
        if "int32" in kernel["guards"] and any(extent(tensor) >= 2**31 for tensor in tensors + self.sketch(args)):
            return None
        return {"dense_results": arch["dense_results"], "judged_layout": bool(layout), **kernel}

    def is_recast(self, args: Sequence[Any]) -> bool:
        """Whether autocast gives the reference's results other dtypes. Only a real call shows that; one is enough."""
        device = args[self.given(args)[0]].device.type
        key = (
            torch.get_autocast_dtype(device),
            *(getattr(arg, "dtype", isinstance(arg, str | bool) and arg) for arg in args),
        )
        if key not in self.recast:
            if device == "cuda" and torch.cuda.is_current_stream_capturing():
                return True
            copies = [arg.clone() if at in self.written else arg for at, arg in enumerate(args)]
            dtypes = [result.dtype for result in as_list(self.reference(*copies), self.returns)]
            self.recast[key] = dtypes != [result.dtype for result in self.sketch(args)]
        return self.recast[key]

    def function(self, kernel: dict[str, Any]) -> Run:
        if "folder" not in kernel:
            return self.baseline
        if (name := kernel["folder"]) not in self.loaded:
            try:
                if self.written and any((self.folder / name).rglob("*.cu")):
                    compiler()  # a call that writes can't fall back once it has begun
                self.loaded[name] = run = load(self.folder / name, kernel["entry"], constants=self.constants)
                if isinstance(run, Prepared):
                    run.otherwise = self.baseline
            except NoToolkit as error:
                self.give_up(name, error)
        return self.loaded[name]

    def give_up(self, folder: str, why: object) -> None:
        warnings.warn(f"{self.name} falls back to PyTorch: {why}", stacklevel=2)
        self.loaded[folder] = self.baseline

    @property
    def preparing(self) -> list[Prepared]:
        """The kernels that keep packed weights."""
        return [run for run in [*self.loaded.values()] if isinstance(run, Prepared)]

    def guarded(self, kernel: dict[str, Any], args: Sequence[Any]) -> Run:
        given = self.given(args)
        device, guards = args[given[0]].device, kernel["guards"]
        with torch.cuda.device_of(args[given[0]]):
            run = self.function(kernel)
        copied = [at for at in given if "aligned" in guards and args[at].data_ptr() % 16]
        if {"contiguous", "aligned"} & set(guards) and (copied or not kernel.get("judged_layout")):
            copied = [at for at in given if at in copied or args[at].stride() != dense_strides(args[at].shape)]
        if self.attends:
            copied = [at for at in given if at in copied or not has_aligned_rows(args[at])]
        if copied:
            run = on_copies(run, copied, self.written, self.returns)
        kinds = {at: SCALARS[arg["type"]] for at, arg in enumerate(self.args.values()) if "type" in arg}
        if kinds := {at: kind for at, kind in kinds.items() if type(args[at]) not in (kind, type(None))}:
            run = with_scalars(run, kinds)
        if self.written:
            run = marking(run, self.written)
        if "no_graph" in guards:
            run = unless(torch.cuda.is_current_stream_capturing, run, self.reference)
        if "nondeterministic" in guards:
            run = unless(torch.are_deterministic_algorithms_enabled, run, self.reference)
        return on_device(run, device) if device.type == "cuda" and torch.cuda.device_count() > 1 else run

    def strides(self, kernel: dict[str, Any], args: Sequence[Any]) -> Strides:
        dense = kernel["dense_results"] and all(args[at].is_contiguous() for at in self.given(args))
        sketched = [] if dense else self.sketch(args)
        return [tensor.stride() for tensor in sketched] or [None] * len(self.returns)

    def sketch(self, args: Sequence[Any]) -> list[torch.Tensor]:
        """The reference's results without their values; none if it needs values to run."""
        hollow = list(args)
        for at in self.given(args):
            hollow[at] = torch.empty_strided(args[at].shape, args[at].stride(), dtype=args[at].dtype, device="meta")
        try:
            return as_list(self.reference(*hollow), self.returns)
        except (RuntimeError, NotImplementedError):
            return []


def architecture(device: torch.device) -> str | None:
    return "sm_{}{}".format(*torch.cuda.get_device_capability(device)) if device.type == "cuda" else None


def extent(tensor: torch.Tensor) -> int:
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return max(span, tensor.numel())


def has_aligned_rows(tensor: torch.Tensor) -> bool:
    steps = [
        stride * tensor.itemsize for size, stride in zip(tensor.shape, tensor.stride()[:-1], strict=False) if size > 1
    ]
    return not any(each % 16 for each in (tensor.data_ptr(), *steps))


def overlaps(tensor: torch.Tensor) -> bool:
    return any(size > 1 and stride == 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def ignoring_none(fits: Callable[..., bool]) -> Callable[..., bool]:
    """A plan's key already says which tensors are absent."""
    return lambda *tensors: fits(*(tensor for tensor in tensors if tensor is not None))


def on_copies(run: Run, copied: list[int], written: list[int], returns: list[str]) -> Run:
    def call(*args: Any) -> Any:
        dense = list(args)
        for at in copied:
            if args[at].is_contiguous() and not args[at].data_ptr() % 16:  # only the stride of a size of 1 is odd
                dense[at] = args[at].as_strided(args[at].shape, dense_strides(args[at].shape))
            else:
                dense[at] = args[at].clone(memory_format=torch.contiguous_format)
        results = as_list(run(*dense), returns)
        for at in set(copied) & set(written):
            args[at].copy_(dense[at])
            results = [args[at] if result is dense[at] else result for result in results]
        return as_result(results)

    return call


def with_scalars(run: Run, kinds: dict[int, type]) -> Run:
    """Kernels were judged on Python's own numbers, and on floats where the spec says float."""

    def call(*args: Any) -> Any:
        return run(*(kinds[at](arg) if at in kinds else arg for at, arg in enumerate(args)))

    return call


def marking(run: Run, written: list[int]) -> Run:
    """Autograd must learn of a write that a kernel makes through a raw pointer."""

    def call(*args: Any) -> Any:
        torch.autograd.graph.increment_version([args[at] for at in written])
        return run(*args)

    return call


def unless(condition: Callable[[], bool], run: Run, otherwise: Run) -> Run:
    return lambda *args: (otherwise if condition() else run)(*args)


def on_device(run: Run, device: torch.device) -> Run:
    def call(*args: Any) -> Any:
        if current_device() == device.index:
            return run(*args)
        with torch.cuda.device(device):
            return run(*args)

    return call
