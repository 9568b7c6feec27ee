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
from evaluator.spec.cases import Case
from evaluator.spec.errors import InputError
from evaluator.spec.op import Op
from evaluator.spec.schema import Spec

Tensors = dict[str, torch.Tensor]
Maker = Callable[[Point], Tensors]  # gives the inputs that are built or recorded, and not drawn


def arguments(spec: Spec, case: Case, tensors: Mapping[str, Any]) -> list[Any]:
    """`run`'s arguments in order: these tensors, and the case's scalars."""
    names = spec.names(case.point)

    def scalar(name: str) -> Any:
        default = spec.args[name].none_means
        return None if case.omit and default is not None and value(default, names) == names[name] else names[name]

    return [tensors[name] if name in tensors else scalar(name) for name in spec.args]


def reseed(seed: int, label: str, device: torch.device) -> None:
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
    bounds = spec.args[name].range
    if dtype.is_floating_point:
        return torch.randn(count, dtype=dtype if dtype.itemsize > 1 else torch.float16, device=device).to(dtype)
    if bounds is None and dtype != torch.bool:
        raise InputError(f"{name} holds integers: give it a `range` in the spec, or build it in `inputs`")
    low, high = (value(bound, spec.names(point)) for bound in bounds or (0, 2))
    return torch.randint(low, max(high, low + 1), (count,), dtype=dtype, device=device)


def make(spec: Spec, maker: Maker, case: Case, seed: int, device: torch.device) -> Tensors:
    reseed(seed, case.label(spec), device)
    tensors = maker(case.point)
    for name in spec.tensors:
        if name not in tensors:
            tensors[name] = plain(spec, name, case.point, device).view(spec.shape(name, case.point))
    if case.tensor:
        tensors[case.tensor] = with_values(tensors[case.tensor], case.values)
    return {name: tensors[name] for name in spec.tensors}


def with_values(tensor: torch.Tensor, kind: str) -> torch.Tensor:
    largest = torch.finfo(tensor.dtype).max
    narrow = largest < 1e6
    wide = tensor.to(torch.float64 if tensor.dtype == torch.float64 else torch.float32, copy=True)
    rows = wide.view(-1, tensor.shape[-1] if tensor.dim() > 1 else 1)
    if kind == "negative":
        rows.abs_().add_(1).mul_(-100)
    elif kind == "zeros":
        rows[::3] = 0
        rows[:, 2::7] = 0
    elif kind == "mixed":
        scales = torch.tensor([1, 1, 1, 1e-3, 0, 300], device=rows.device)
        rows *= scales[torch.randint(len(scales), (len(rows), 1), device=rows.device)]
    elif kind != "nonfinite":
        scale = {"signed": 1, "small": 1e-3, "tiny": 1e-6 if narrow else 1e-12, "huge": largest / 6 if narrow else 1e6}
        rows *= torch.randn_like(rows).sign_() * scale[kind]
    rows.clamp_(-largest, largest)
    if kind == "nonfinite":
        last, width = len(rows) - 1, rows.shape[1]
        rows[last // 2] = -math.inf  # a fully masked row
        for row, special in [(0, math.inf), (last // 4, -math.inf), (last * 3 // 4, math.nan), (last, math.inf)]:
            rows[row, int(torch.randint(width, ()))] = special
    return wide.to(tensor.dtype)
