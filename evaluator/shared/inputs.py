"""Makes the tensors of a case."""

import base64
import functools
import inspect
import math
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import safetensors.torch
import torch

from evaluator.runtime.signature import Point, value
from evaluator.shared.layouts import laid_out, relaid
from evaluator.shared.values import with_integers, with_sentinels, with_values
from evaluator.spec.cases import LAYOUTS, Case
from evaluator.spec.errors import InputError
from evaluator.spec.op import Op
from evaluator.spec.schema import Spec

Tensors = dict[str, torch.Tensor]
Maker = Callable[[Point], Tensors]  # gives the inputs that are built or recorded, and not drawn

SHUFFLED = 16  # a range that is this many times the values drawn from it is too long to shuffle
SENTINELS = {"plain": 1 / 8, "sentinel": 1 / 2, "only sentinel": 1}  # their share, by the kind of values


def arguments(spec: Spec, case: Case, tensors: Mapping[str, Any]) -> list[Any]:
    """`run`'s arguments in order: these tensors, and the case's scalars."""
    names = spec.names(case.point)

    def scalar(name: str) -> Any:
        default = spec.args[name].none_means
        return None if case.omit and default is not None and value(default, names) == names[name] else names[name]

    return [tensors.get(name) if name in spec.tensors else scalar(name) for name in spec.args]


def reseed(seed: int, label: str, device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.init()  # which makes the generators
    generator = torch.cuda.default_generators[0] if device.type == "cuda" else torch.default_generator
    for each in {generator, torch.default_generator}:
        each.manual_seed(zlib.crc32(f"{seed} {label}".encode()))  # the CPU's generator reads only 32 bits


def built(spec: Spec, maker: Callable[..., Tensors] | None, point: Point, device: torch.device) -> Tensors:
    """What the reference's `inputs` builds. It is given those names that it asks for."""
    if maker is None:
        return {}
    names = spec.names(point) | {name: getattr(torch, point[name]) for name in spec.dtypes} | {"device": device}
    asked = inspect.signature(maker).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in asked.values())
    tensors = maker(**{name: item for name, item in names.items() if takes_all or name in asked})
    if not isinstance(tensors, dict) or not set(tensors) <= set(spec.tensors):
        raise InputError("`inputs` must return a dict of tensors, by the names of the spec's arguments")
    tensors = {name: tensors[name] for name in spec.given(point) if name in tensors}
    for name, tensor in tensors.items():
        if tuple(tensor.shape) != spec.shape(name, point):
            raise InputError(f"`inputs` made {name} of {list(tensor.shape)}, not {list(spec.shape(name, point))}")
    return {name: t.to(device, getattr(torch, spec.dtype(name, point))).contiguous() for name, t in tensors.items()}


def recorded(op: Op, point: Point, device: torch.device) -> Tensors:
    spec, tensors = op.spec, {}
    for name, place in spec.recorded.get(spec.label(point), {}).items():
        file, _, key = place.partition(":")
        tensor = opened(op.blobs[file]).get(key)
        if tensor is None or tuple(tensor.shape) != spec.shape(name, point):
            raise InputError(f"blobs/{file} has no {key!r} of {list(spec.shape(name, point))}")
        tensors[name] = tensor.to(device, getattr(torch, spec.dtype(name, point)), copy=True)
    return tensors


@functools.lru_cache(maxsize=128)
def opened(blob: str) -> Tensors:
    return safetensors.torch.load(base64.b64decode(blob))


def plain(spec: Spec, name: str, point: Point, device: torch.device, extra: int = 0) -> torch.Tensor:
    """Flat, with `extra` elements more than the input has."""
    count, dtype = math.prod(spec.shape(name, point)) + extra, getattr(torch, spec.dtype(name, point))
    if dtype.is_floating_point:
        return torch.randn(count, dtype=dtype if dtype.itemsize > 1 else torch.float16, device=device).to(dtype)
    if spec.args[name].range is None and dtype != torch.bool:
        raise InputError(f"{name} holds integers: give it a `range` in the spec, or build it in `inputs`")
    return torch.randint(*spec.range(name, point), (count,), dtype=dtype, device=device)


def distinct(spec: Spec, name: str, point: Point, device: torch.device) -> torch.Tensor:
    """Where the range has too few values, a sentinel takes the other places."""
    shape, count, (low, high) = spec.shape(name, point), spec.distinct_count(name, point), spec.range(name, point)
    rows, choices = math.prod(shape) // max(count, 1), max(high - low, count)
    if choices > SHUFFLED * count:  # rising values with a gap of 1 or more, in a random order
        rising = torch.randint(choices - count + 1, (rows, count), device=device).sort().values
        order = torch.rand(rows, count, device=device).argsort()
        drawn = (rising + torch.arange(count, device=device)).gather(1, order) + low
    else:
        drawn = torch.rand(rows, choices, device=device).argsort()[:, :count] + low
    drawn = drawn.masked_fill(drawn >= high, [*spec.sentinels(name, point), low][0])
    return drawn.reshape(shape).to(getattr(torch, spec.dtype(name, point)))


def particular(spec: Spec, maker: Maker, point: Point, device: torch.device) -> Tensors:
    """The inputs whose values can't be drawn one by one."""
    tensors = maker(point)
    left = [name for name in spec.given(point) if spec.args[name].distinct and name not in tensors]
    return tensors | {name: distinct(spec, name, point, device) for name in left}


def make(spec: Spec, maker: Maker, case: Case, seed: int, device: torch.device) -> Tensors:
    reseed(seed, case.label(spec), device)
    point, ready, tensors = case.point, maker(case.point), {}
    for name in spec.given(point):
        arg, kind = spec.args[name], case.values if name in (case.tensor or "").split(" and ") else "plain"
        if name in ready:
            tensor = ready[name]
        elif arg.distinct:
            tensor = distinct(spec, name, point, device)
        else:
            tensor = plain(spec, name, point, device).view(spec.shape(name, point))
        if name in ready and not tensor.is_floating_point():
            pass  # offsets and the like mean something only as they were built
        elif kind in LAYOUTS:
            tensor = relaid(tensor, kind)
        elif arg.range and kind in ("equal", "extreme"):
            tensor = with_integers(tensor, kind, *spec.range(name, point))
        elif arg.sentinels:
            tensor = with_sentinels(tensor, spec.sentinels(name, point), SENTINELS[kind])
        elif kind != "plain":
            tensor = with_values(tensor, kind)
        strides = None if kind in LAYOUTS else spec.strides(name, point)
        tensors[name] = laid_out(tensor, strides) if strides else tensor
    return tensors
