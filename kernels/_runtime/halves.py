"""Cuts a differentiable kernel into a forward and a backward that share only tensors, as a compiled graph needs.

A rehearsal of the forward builds its autograd graph. That graph then serves every backward of those sizes, with the
real saved tensors in the places of the rehearsal's.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd.graph import saved_tensors_hooks

from .rehearsal import rehearsing
from .results import as_list

KEYS = torch._C.DispatchKey
AUTOGRAD = (KEYS.AutogradFunctionality, KEYS.AutogradOther, KEYS.ADInplaceOrView)


class Hollow(NamedTuple):
    """A tensor without its values."""

    shape: Sequence[Any]
    strides: Sequence[Any]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Hollow":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype)

    def empty(self, device: torch.device) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)


@contextlib.contextmanager
def with_autograd() -> Iterator[None]:
    """It is off inside an operator, as are its hooks while a graph is traced. The backward stays on this thread."""
    set_tracing = torch._C._autograd._saved_tensors_hooks_set_tracing
    with contextlib.ExitStack() as stack:
        stack.callback(set_tracing, set_tracing(False))
        for key in AUTOGRAD:
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            yield


def memory(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def apart(tensors: Sequence[torch.Tensor], others: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """An operator's results may share no memory, with each other or with its inputs."""
    taken, found = set(map(memory, others)), []
    for tensor in tensors:
        found.append(tensor.detach().clone() if memory(tensor) in taken else tensor.detach())
        taken.add(memory(tensor))
    return found


def is_same(one: torch.Tensor, other: torch.Tensor) -> bool:
    places = [(memory(each), str((Hollow.of(each), each.storage_offset()))) for each in (one, other)]
    return places[0] == places[1]


class Halves:
    """Of one kind of call. `args` has a `Hollow` for each tensor, and `wanted` the places that require grad."""

    def __init__(
        self,
        run: Callable[..., Any],
        returns: Sequence[str],
        args: Sequence[Any],
        wanted: Sequence[int],
        device: torch.device,
    ) -> None:
        self.run, self.returns, self.args, self.wanted, self.device = run, returns, args, wanted, device
        sizes = (size for each in args if isinstance(each, Hollow) for size in each.shape)
        shape_env = next((size.node.shape_env for size in sizes if isinstance(size, torch.SymInt)), None)
        self.mode, self.turn = FakeTensorMode(shape_env=shape_env, allow_non_fake_inputs=True), threading.RLock()
        self.unpacked: list[torch.Tensor] = []
        self.backwards: dict[tuple[int, ...], tuple[list[int | None], list[Hollow]]] = {}
        with rehearsing(self.mode):
            inputs = [each.empty(device) for each in args if isinstance(each, Hollow)]
            self.leaves, self.results, self.saved = self.recorded(inputs)
            holders = [*inputs, *self.results]
            self.extras: list[int] = []  # the saved tensors that are no view of an input or a result
            self.views: list[tuple[int, Any] | None] = []  # for each saved tensor: in which holder, and how far in
            for at, each in enumerate(self.saved):
                found = (
                    n
                    for n, holder in enumerate(holders)
                    if memory(holder) == memory(each) and holder.dtype == each.dtype
                )
                holder = next(found, None)
                self.extras += [at] if holder is None else []
                self.views.append(
                    None if holder is None else (holder, each.storage_offset() - holders[holder].storage_offset())
                )
            self.outputs = list(map(Hollow.of, self.returned(inputs, self.results, self.saved)))
        held = sorted({view[0] for view in self.views if view})
        self.held = [Hollow.of(holders[at]) for at in held]
        self.kept = [
            *held,
            *range(len(holders), len(holders) + len(self.extras)),
        ]  # of its inputs and `forward`'s outputs

    def recorded(self, inputs: Sequence[torch.Tensor]) -> tuple[list[torch.Tensor], ...]:
        """Runs the forward. Returns the inputs that require grad, the results, and what autograd was to save."""
        given, saved = iter(inputs), []

        def pack(tensor: torch.Tensor) -> int:
            saved.append(tensor.detach())
            return len(saved) - 1

        with with_autograd(), saved_tensors_hooks(pack, lambda at: self.unpacked[at]):
            args = [next(given).detach() if isinstance(each, Hollow) else each for each in self.args]
            leaves = [args[at].requires_grad_() for at in self.wanted]
            results = as_list(self.run(*args), self.returns)
        found = saved.copy()
        saved.clear()  # the graph holds `pack`
        return leaves, results, found

    def returned(self, inputs: Sequence[torch.Tensor], results: list[Any], saved: list[Any]) -> list[torch.Tensor]:
        return apart([*results, *(saved[at] for at in self.extras)], inputs)

    def forward(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The results, and then the other tensors that the backward needs."""
        _, results, saved = self.recorded(inputs)
        if list(map(Hollow.of, saved)) != list(map(Hollow.of, self.saved)):
            raise RuntimeError("the kernel saved other tensors for its backward than it did on fake ones")
        return self.returned(inputs, results, saved)

    def gradients(self, saved: list[torch.Tensor], given: Sequence[int], incoming: Sequence[torch.Tensor]) -> Any:
        with self.turn, with_autograd():
            self.unpacked = saved
            try:
                outputs = [self.results[at] for at in given]
                return torch.autograd.grad(outputs, self.leaves, incoming, retain_graph=True, allow_unused=True)
            finally:
                self.unpacked = []

    def sketch_backward(self, given: tuple[int, ...]) -> tuple[list[int | None], list[Hollow]]:
        """Where each gradient is among the incoming ones and `backward`'s outputs, and what those outputs are like."""
        if given not in self.backwards:
            with rehearsing(self.mode):
                known = [self.outputs[at].empty(self.device) for at in given]
                places: list[int | None] = []
                for each in self.gradients(self.saved, given, list(known)):
                    known += [] if each is None or any(is_same(each, other) for other in known) else [each]
                    places.append(None if each is None else [is_same(each, other) for other in known].index(True))
                self.backwards[given] = (
                    places,
                    list(map(Hollow.of, apart(known[len(given) :], known[: len(given)] + self.saved))),
                )
        return self.backwards[given]

    def backward(
        self, kept: Sequence[torch.Tensor], given: tuple[int, ...], incoming: Sequence[torch.Tensor]
    ) -> list[torch.Tensor]:
        """`given` are the results whose gradients come in. Returns the gradients that are new tensors."""
        holders, extras = dict(zip(self.kept, kept, strict=True)), iter(kept[len(self.held) :])
        saved = [
            holders[view[0]].as_strided(like.shape, like.stride(), holders[view[0]].storage_offset() + view[1])
            if view
            else next(extras)
            for like, view in zip(self.saved, self.views, strict=True)
        ]
        places, outputs = self.sketch_backward(given)
        found = self.gradients(saved, given, incoming)
        return apart([found[places.index(len(given) + at)] for at in range(len(outputs))], [*incoming, *kept])
