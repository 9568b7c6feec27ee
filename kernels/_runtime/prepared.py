"""Keeps what a kernel's `prepare` makes of constant weights, for as long as they live and stay as they are."""

import warnings
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import torch

Run = Callable[..., Any]

MOST_WASTED = 8  # packed forms in a row that served one call each
IN_INFERENCE_MODE = (
    "a weight that was made under torch.inference_mode does not count its changes, so it is not kept packed and the "
    "call is slow. Load it, or clone it, outside that mode"
)
SHORT_LIVED = (
    "weights are being packed anew for each call. Pass the same contiguous tensor every time, or a view of it, "
    "and not a copy, a cast, its .data or its .detach()"
)


@dataclass
class Packed:
    """What `prepare` returned for one set of weights."""

    parts: list[torch.Tensor | int]  # a weight that came back as it is has only its place here, so that it can die
    is_tuple: bool
    versions: list[int] | None = None  # of the weights; None when it is known to be stale
    calls: int = 0
    finalizers: list[Any] = field(default_factory=list)

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [part for part in self.parts if not isinstance(part, int)]

    @property
    def form(self) -> list[Any]:
        return [part if isinstance(part, int) else (part.shape, part.stride(), part.dtype) for part in self.parts]

    def argument(self, weights: Sequence[Any]) -> Any:
        parts = [weights[part] if isinstance(part, int) else part for part in self.parts]
        return tuple(parts) if self.is_tuple else parts[0]


class Prepared:
    """A kernel's `run` with the reference's arguments: it adds the packed weights itself.

    `otherwise` serves where they can't be kept. Without it they are packed for that one call.
    """

    def __init__(self, run: Run, prepare: Run, constants: Sequence[int]) -> None:
        self.run, self.prepare, self.constants = run, prepare, constants
        self.otherwise: Run | None = None
        self.kept: dict[Any, Packed] = {}
        self.wasted = 0

    def __call__(self, *args: Any) -> Any:
        weights = [args[at] for at in self.constants]
        packed = self.find(weights)
        if packed is None and self.otherwise:
            return self.otherwise(*args)
        return self.run(*args, (packed or pack(self.prepare, weights)).argument(weights))

    @property
    def nbytes(self) -> int:
        return sum(each.untyped_storage().nbytes() for packed in [*self.kept.values()] for each in packed.tensors)

    def expire(self) -> None:
        for packed in [*self.kept.values()]:
            packed.versions = None

    def find(self, weights: Sequence[Any]) -> Packed | None:
        given = [each for each in weights if each is not None]
        if any(each.is_inference() for each in given):
            warnings.warn(IN_INFERENCE_MODE, stacklevel=2)
            return None
        key, versions = tuple(map(identity, weights)), [each._version for each in given]
        packed = self.kept.get(key)
        if packed is None or packed.versions != versions:
            if given and given[0].device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                return None
            packed = self.renew(key, weights)
            packed.versions = versions
        packed.calls += 1
        return packed

    def renew(self, key: Any, weights: Sequence[Any]) -> Packed:
        packed = pack(self.prepare, weights, self.kept.get(key))
        if packed is not self.kept.get(key):
            self.drop(key)
            owners = [
                each for weight in weights if weight is not None for each in (base(weight), weight.untyped_storage())
            ]
            packed.finalizers = [weakref.finalize(owner, self.drop, key) for owner in owners]
            self.kept[key] = packed
        if self.wasted >= MOST_WASTED:
            warnings.warn(SHORT_LIVED, stacklevel=2)
        return packed

    def drop(self, key: Any) -> None:
        if packed := self.kept.pop(key, None):
            self.wasted = self.wasted + 1 if packed.calls == 1 else 0
            for finalizer in packed.finalizers:
                finalizer.detach()


def base(weight: torch.Tensor) -> torch.Tensor:
    return weight if weight._base is None else weight._base


def identity(weight: torch.Tensor | None) -> Any:
    """A view shares its base's count of changes. Another tensor on the same memory, such as `.data`, does not."""
    return (
        None if weight is None else (id(base(weight)), weight.data_ptr(), weight.shape, weight.stride(), weight.dtype)
    )


def pack(prepare: Run, weights: Sequence[Any], earlier: Packed | None = None) -> Packed:
    """In a thread of its own, which has none of the caller's modes, nor the memory pool of a CUDA graph's warm-up."""
    device = next((each.device for each in weights if each is not None), torch.device("cpu"))
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

    def work() -> Packed:
        with torch.no_grad():
            if stream:
                torch.cuda.set_stream(stream)
            packed = checked(prepare(*weights), weights)
            if earlier and earlier.form == packed.form:  # where a captured graph will find it
                for old, new in zip(earlier.tensors, packed.tensors, strict=True):
                    old.copy_(new)
                packed = earlier
            if stream:
                stream.synchronize()  # other streams may read it next, as may a kernel that has not waited
            return packed

    if device.type == "meta":
        return work()
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()


def checked(result: Any, weights: Sequence[Any]) -> Packed:
    parts = list(result) if isinstance(result, tuple | list) else [result]
    places = {id(weight): at for at, weight in enumerate(weights)}
    if strays := [part for part in parts if id(part) not in places and not isinstance(part, torch.Tensor)]:
        raise TypeError(f"prepare must return a tensor or a tuple of tensors, not {type(strays[0]).__name__}")
    storages = [weight.untyped_storage() for weight in weights if weight is not None]

    def own(part: torch.Tensor) -> torch.Tensor:
        """A view would keep the weight alive."""
        return part.clone() if any(part.untyped_storage() is each for each in storages) else part

    return Packed(
        [places[id(part)] if id(part) in places else own(part) for part in parts], isinstance(result, tuple | list)
    )
