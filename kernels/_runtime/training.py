"""Runs an op's kernels for training: as they are in eager calls, and as two operators in a compiled graph."""

import ast
import functools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from .custom_op import parameters, tell_inductor
from .dataflow import hint
from .dispatch import Dispatcher, Run, extent
from .equip import allocate
from .halves import Halves, Hollow
from .libcuda import current_stream
from .results import Strides, as_list, as_result, restrided
from .signature import covered

NAMESPACE = "kernelyard_training"
MOST_HALVES = 1024


class Training(Dispatcher):
    """Chooses and guards the kernel for each call that needs a gradient."""

    def __init__(self, folder: Path, reference: Run) -> None:
        super().__init__(folder, reference, reference)
        table = json.loads((folder / "routes.json").read_bytes())
        self.seal, self.gradients = table["seal"], [[*self.args].index(name) for name in table["gradients"]]
        self.halves = functools.lru_cache(MOST_HALVES)(self.cut)

    def wanted(self, args: Sequence[Any]) -> list[int]:
        """The places of the arguments that require grad. None do if the kernels lack the gradient of one."""
        places = [at for at in self.given(args) if args[at].requires_grad and torch.is_grad_enabled()]
        return places if set(places) <= set(self.gradients) else []

    def guarded(self, kernel: dict[str, Any], args: Sequence[Any]) -> Run:
        run = super().guarded(kernel, args)
        if "folder" not in kernel:
            return run
        copies = bool({"contiguous", "aligned"} & set(kernel["guards"]))
        describes = any(
            b"make_tensor_descriptor" in each.read_bytes() for each in (self.folder / kernel["folder"]).rglob("*.py")
        )

        def before_backward(strides: Sequence[int], grad: torch.Tensor | None) -> torch.Tensor | None:
            if torch.is_grad_enabled():
                raise RuntimeError(f"{self.name} has no second derivative; KERNELYARD_REFERENCE=1 runs the reference")
            if describes:  # autograd's threads have no allocator of their own
                import triton

                triton.set_allocator(allocate)
            return aligned(grad, strides) if copies and grad is not None else grad

        def call(*args: Any) -> Any:
            with torch._C._DisableAutocast():
                result = run(*args)
            for each in as_list(result, self.returns):
                if each.requires_grad:
                    each.register_hook(functools.partial(before_backward, each.stride()))
            return result

        return call

    def strides(self, kernel: dict[str, Any], args: Sequence[Any]) -> Strides:
        """`dense_results` speaks only of contiguous incoming gradients, and those are laid out as the results are."""
        return super().strides(kernel | {"dense_results": False}, args)

    def is_recast(self, args: Sequence[Any]) -> bool:
        with torch.no_grad():  # a checkpoint would count what this trial saves
            return super().is_recast(args)

    # Under torch.compile

    @functools.cached_property
    def operator(self) -> Any:
        """The compiler looks into it, and finds a call of `forward` with `backward` as its derivative."""
        name = f"{self.name}_{self.seal}"
        if not hasattr(getattr(torch.ops, NAMESPACE), name):
            schema = f"({', '.join(parameters(self.args))}) -> ({', '.join(['Tensor'] * len(self.returns))})"
            torch.library.define(f"{NAMESPACE}::{name}", schema)
            torch.library.impl(f"{NAMESPACE}::{name}", "CompositeImplicitAutograd", self.traced)
            for half, sketch in [(self.forward, self.sketch_forward), (self.backward, self.sketch_backward)]:
                full, schema = (
                    f"{NAMESPACE}::{name}_{half.__name__}",
                    "(Tensor[] tensors, SymInt[] sizes, str call, int[] given) -> Tensor[]",
                )
                torch.library.define(full, schema, tags=[torch.Tag.needs_exact_strides])
                torch.library.impl(full, "default", half)
                torch.library.register_fake(full, sketch)
        return getattr(getattr(torch.ops, NAMESPACE), name).default

    def half(self, which: str) -> Any:
        return getattr(getattr(torch.ops, NAMESPACE), f"{self.name}_{self.seal}_{which}").default

    def traced(self, *given: Any) -> Any:
        args = list(given)
        with torch._C._DisableAutocast():
            if not (wanted := self.wanted(args)) or not (kernel := self.kernel_at_hints(args)):
                return self.reference(*args)
            if {"contiguous", "aligned"} & set(kernel["guards"]) and not kernel["judged_layout"]:
                args = [each.contiguous() if isinstance(each, torch.Tensor) else each for each in args]
            tensors, (sizes, call) = [args[at] for at in self.given(args)], described(args, wanted, kernel["folder"])
            try:
                halves = self.halves_for(sizes, call, tensors[0].device)
            except Exception:  # a launcher may need to know its sizes, which are symbols in a dynamic graph
                return self.reference(*args)
            return as_result(Split.apply(self, halves, sizes, call, *tensors))

    def kernel_at_hints(self, args: Sequence[Any]) -> dict[str, Any] | None:
        """For the sizes that are being compiled. Those that it is not right for get a graph of their own."""
        if not covered(self.signature, self.check(args)):
            return None
        with torch.utils._python_dispatch._disable_current_modes(), FakeTensorMode(allow_non_fake_inputs=True):
            fixed = [
                Hollow([*map(hint, each.shape)], [*map(hint, each.stride())], each.dtype).empty(each.device)
                if isinstance(each, torch.Tensor)
                else hint(each)
                for each in args
            ]
            kernel = self.route(self.check(fixed), fixed, plain=True)
        if not kernel or "folder" not in kernel or {"no_compile", "no_graph"} & set(kernel["guards"]):
            return None
        if "nondeterministic" in kernel["guards"] and torch.are_deterministic_algorithms_enabled():
            return None
        if "int32" in kernel["guards"] and any(extent(args[at]) >= 2**31 for at in self.given(args)):
            return None
        return kernel if self.function(kernel) is not self.reference else None

    def halves_for(self, sizes: Sequence[Any], call: str, device: torch.device) -> Halves:
        stream = current_stream(device.index) if device.type == "cuda" else None
        cut = self.halves if all(type(size) is int for size in sizes) else self.cut
        return cut(tuple(sizes), call, device, stream)

    def cut(self, sizes: Sequence[Any], call: str, device: torch.device, stream: int | None) -> Halves:
        """Autograd runs a backward on the stream of its forward, so each stream needs a rehearsal of its own."""
        (folder, wanted, kinds), left = ast.literal_eval(call), iter(sizes)

        def argument(kind: str, item: Any) -> Any:
            if kind in ("int", "float", "other"):
                return next(left) if kind == "int" else float(item) if kind == "float" else item
            shape, strides = (tuple(next(left) for _ in range(item)) for _ in range(2))
            return Hollow(shape, strides, getattr(torch, kind))

        kernels = (each for arch in self.archs.values() for each in arch["kernels"].values())
        run = self.function(next(each for each in kernels if each["folder"] == folder))
        return Halves(run, self.returns, [argument(*each) for each in kinds], wanted, device)

    def forward(self, tensors: list[torch.Tensor], sizes: list[int], call: str, given: list[int]) -> Any:
        halves = self.halves_for(sizes, call, tensors[0].device)
        likes = (each for each in halves.args if isinstance(each, Hollow))
        with torch.cuda.device_of(tensors[0]):
            return halves.forward([aligned(each, like.strides) for each, like in zip(tensors, likes, strict=True)])

    def backward(self, tensors: list[torch.Tensor], sizes: list[int], call: str, given: list[int]) -> Any:
        halves = self.halves_for(sizes, call, tensors[0].device)
        likes = [*halves.held, *halves.outputs[len(self.returns) :], *(halves.outputs[at] for at in given)]
        tensors = [aligned(each, like.strides) for each, like in zip(tensors, likes, strict=True)]
        with torch.cuda.device_of(tensors[0]):
            return halves.backward(tensors[: -len(given)], tuple(given), tensors[-len(given) :])

    def sketch_forward(self, tensors: list[torch.Tensor], sizes: list[Any], call: str, given: list[int]) -> Any:
        tell_inductor(self.half("forward"))
        return [each.empty(tensors[0].device) for each in self.halves_for(sizes, call, tensors[0].device).outputs]

    def sketch_backward(self, tensors: list[torch.Tensor], sizes: list[Any], call: str, given: list[int]) -> Any:
        tell_inductor(self.half("backward"))
        _, outputs = self.halves_for(sizes, call, tensors[0].device).sketch_backward(tuple(given))
        return [each.empty(tensors[0].device) for each in outputs]


class Split(torch.autograd.Function):
    """A kernel's forward and backward, each as one operator that the compiler does not look into."""

    @staticmethod
    def forward(ctx: Any, op: Training, halves: Halves, sizes: list[Any], call: str, *tensors: torch.Tensor) -> Any:
        outputs = op.half("forward")(list(tensors), sizes, call, [])
        results = outputs[: len(op.returns)]
        ctx.save_for_backward(*([*tensors, *outputs][at] for at in halves.kept))
        ctx.mark_non_differentiable(
            *(each for each, like in zip(results, halves.results, strict=True) if not like.requires_grad)
        )
        ctx.set_materialize_grads(False)
        ctx.facts = op, halves, sizes, call, [each.stride() for each in results]
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> Any:
        op, halves, sizes, call, strides = ctx.facts
        incoming = {at: restrided(each, strides[at]) for at, each in enumerate(grads) if each is not None}
        found = [
            *incoming.values(),
            *op.half("backward")([*ctx.saved_tensors, *incoming.values()], sizes, call, [*incoming]),
        ]
        places = dict(zip(halves.wanted, halves.sketch_backward(tuple(incoming))[0], strict=True))
        tensors = (places.get(at) for at, each in enumerate(halves.args) if isinstance(each, Hollow))
        return None, None, None, None, *(None if at is None else found[at] for at in tensors)


def described(args: Sequence[Any], wanted: list[int], folder: str) -> tuple[list[Any], str]:
    """A call's sizes, strides and integers, which may be symbols; and the rest of it, as text."""
    sizes, kinds = [], list[tuple[str, Any]]()
    for each in args:
        if isinstance(each, torch.Tensor):
            sizes += [*each.shape, *each.stride()]
            kinds.append((str(each.dtype).removeprefix("torch."), each.dim()))
        elif type(each) in (int, torch.SymInt):
            sizes.append(each)
            kinds.append(("int", None))
        else:
            kinds.append(("float", repr(each)) if isinstance(each, float) else ("other", each))
    return sizes, repr((folder, wanted, kinds))


def aligned(tensor: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    """With these strides, at an aligned address."""
    tensor = restrided(tensor, strides)
    return tensor.clone() if tensor.data_ptr() % 16 else tensor
