"""Writes a place of a graph as an op: the source of its reference, and its spec."""

import keyword
import math
import re
from collections import Counter
from typing import Any

import sympy
import torch

from evaluator.models.regions import is_weight
from evaluator.runtime.dataflow import Call, Value
from evaluator.runtime.integers import known_of
from evaluator.runtime.normal_forms import ATTENTION, RESHAPES, SPLITS, WITHOUT_EFFECT
from evaluator.runtime.places import Misfit, Place
from evaluator.runtime.views import Size, plain, quotient, same

AXES = ("batch", "length", "slots")
RESERVED = {"torch", "aten", "run", "inputs", "device", "calls", "strides", "recorded", "made_up", "output", *AXES}


class Writer:
    """Sizes that vary among the inputs become free axes. The weights' are fixed."""

    def __init__(self, place: Place) -> None:
        self.place, self.names = place, dict[Value, str]()
        for value in place.inputs.values():
            self.names[value] = self.unused(suggested_name(value, place))
        self.args = dict(self.names)
        self.axes: dict[Size, str] = {}
        self.found_in: dict[str, str] = {}  # by axis, where a call shows its size
        dims = [(size, name, dim) for value, name in self.args.items() for dim, size in enumerate(value.shape)]
        for size, name, dim in sorted(dims, key=lambda each: sympy.count_ops(each[0])):
            if self.spelled_size(size) is None:
                names = [*([] if size.is_Symbol else ["tokens"]), *AXES[dim > 0 :], f"n{len(self.axes)}"]
                self.axes[size] = next(each for each in names if each not in self.axes.values())
                self.found_in[self.axes[size]] = f"{name}.shape[{dim}]"

    def unused(self, name: str) -> str:
        taken = {*self.names.values(), *RESERVED, "tokens"}
        options = (name + (str(at) if at > 1 else "") for at in range(1, len(taken) + 2))
        return next(each for each in options if each not in taken and not keyword.iskeyword(each))

    def spelled_size(self, size: Size) -> str | int | None:
        if isinstance(size, int):
            return size
        for axis, name in self.axes.items():
            if isinstance(times := quotient(size, axis), int):
                return name if times == 1 else f"{times} * {name}"
        named = {axis: sympy.Symbol(name) for axis, name in self.axes.items()}
        spelled = size.subs(named)
        is_plain = spelled.free_symbols <= set(named.values()) and spelled.is_polynomial() and "**" not in str(spelled)
        return str(spelled).replace("*", " * ") if is_plain and "/" not in str(spelled) else None

    def size(self, size: Size) -> str | int:
        if (spelled := self.spelled_size(size)) is None:
            raise Misfit("it uses a size that none of its tensors has")
        return spelled

    def spelled(self, item: Any) -> str:
        if isinstance(item, Value):
            return self.name_of(item)
        if isinstance(item, torch.SymInt):
            return str(self.size(plain(item)))
        if isinstance(item, list | tuple):
            return f"[{', '.join(map(self.spelled, item))}]"
        if isinstance(item, torch.device):
            return f"{next(iter(self.args.values()))}.device"
        if isinstance(item, float) and not math.isfinite(item):
            return f'float("{item}")'
        if not isinstance(item, int | float | str | torch.dtype | torch.memory_format | torch.layout | None):
            raise Misfit(f"it passes a {type(item).__name__} to PyTorch")
        return repr(item)

    def name_of(self, value: Value) -> str:
        """A view is written where it is used, and a result on a line of its own."""
        if value in self.names:
            return self.names[value]
        call, parent = value.call, value.parent
        if parent is None:
            raise Misfit("it reads a tensor that is changed meanwhile")
        if call is None or call.name in ("to", "_to_copy", "type_as"):
            return self.name_of(parent) + (f".to({value.dtype})" if value.dtype != parent.dtype else "")
        if call.name in RESHAPES or (value.change is same and call.name not in ("clone", "contiguous")):
            shape = ", ".join(str(self.size(each)) for each in value.shape) or "()"
            return self.name_of(parent) + (f".reshape({shape})" if value.shape != parent.shape else "")
        if call.name in ("copy_", "repeat_interleave") or not callable(getattr(torch.Tensor, call.name, None)):
            return f"aten.{call.name}({', '.join(self.arguments(call))})"
        first, *others = self.arguments(call)
        return f"{first}.{call.name}({', '.join(others)})" + f"[{value.index}]" * (call.name in SPLITS)

    def arguments(self, call: Call) -> list[str]:
        words, by_name = [], False
        for parameter in call.function._schema.arguments:
            item = call.arguments[parameter.name]
            is_default = (
                parameter.has_default_value()
                and not isinstance(item, Value | torch.SymInt | list)
                and item == parameter.default_value
            )
            if is_default or (
                parameter.name in WITHOUT_EFFECT - {"device", "memory_format"} and parameter.has_default_value()
            ):
                by_name = True
            else:
                words.append(f"{parameter.name}=" * (by_name or parameter.kwarg_only) + self.spelled(item))
        return words

    def reference(self) -> str:
        lines = []
        for call in self.place.calls:
            text = f"aten.{call.function.overloadpacket.__name__}({', '.join(self.arguments(call))})"
            if call.written and call.results:
                self.names[call.results[0]] = self.name_of(call.written[0])
                lines.append(text)
                continue
            for result in call.results:
                name = call.name.strip("_").replace(ATTENTION, "attended")
                self.names[result] = self.unused(f"{name}_" if name in ("sum", "pow", "abs", "max", "min") else name)
            lines.append(f"{', '.join(self.names[each] for each in call.results)} = {text}")
        results = [self.name_of(each) + ".contiguous()" * each.example.is_contiguous() for each in self.place.outputs]
        lines += [f"return {', '.join(results)}"] if results else []
        body = "\n    ".join(lines)
        sizes = [f"{axis} = {where}" for axis, where in self.found_in.items() if re.search(rf"\b{axis}\b", body)]
        head = f"import torch\n\naten = torch.ops.aten\n\n\ndef run({', '.join(self.args.values())}):\n    "
        return head + "\n    ".join([*sizes, body]) + "\n" + self.weights()

    def weights(self) -> str:
        """At a trained model's scale, an activation after a product is not saturated."""
        factors = [each for call in self.place.calls if call.is_product for each in call.operands[1:2]]
        scaled = {
            name: f"torch.randn({list(value.shape)}, device=device) / {factor.shape[-1 if is_linear else -2]}**0.5"
            for value, name in self.args.items()
            for factor in factors
            for is_linear in [any(call.name == "linear" and factor in call.operands for call in self.place.calls)]
            if factor.source is value.source and is_weight(value) and len(factor.shape) > 1
        }
        entries = "".join(f'        "{name}": {text},\n' for name, text in scaled.items())
        return f"\n\ndef inputs(device):\n    return {{\n{entries}    }}\n" if scaled else ""

    def spec(self) -> dict[str, Any]:
        """Without its workloads."""
        written = {self.place.inputs[name] for name in self.place.writes.values()}
        is_finite = any(call.is_product for call in self.place.calls)
        args: dict[str, dict[str, Any]] = {}
        for value, name in self.args.items():
            arg: dict[str, Any] = {
                "shape": list(map(self.size, value.shape)),
                "dtype": str(value.dtype).removeprefix("torch."),
            }
            arg |= {"in_place": True} if value in written else {}
            if value.dtype.is_floating_point:
                args[name] = arg | ({"finite": True} if is_finite else {})
            else:
                args[name] = arg | (self.integers(value) if value.dtype != torch.bool else {})
        count = len(self.place.outputs)
        returns = ["output"] if count == 1 else [f"output{at}" for at in range(count)]
        gradients = [self.args[self.place.inputs[name]] for name in self.place.gradients]
        head = {"returns": returns} | ({"gradients": gradients} if gradients else {})
        return head | {"axes": {name: {"min": 1} for name in self.axes.values()}, "args": args}

    def integers(self, value: Value) -> dict[str, Any]:
        """Only a range that the graph itself guarantees or demands. One seen in a few calls might not hold later."""
        if (known := known_of(value, self.place.calls)) is None:
            raise Misfit(f"nothing tells which values its integer input {self.args[value]} may have")
        found = {"range": [0, self.size(known.end)], "distinct": known.distinct, "sentinels": list(known.sentinels)}
        return {key: item for key, item in found.items() if item}

    def strides(self) -> dict[str, list[str | int]]:
        return {
            name: [self.size(plain(each)) for each in value.example.stride()]
            for value, name in self.args.items()
            if not value.example.is_contiguous()
        }


def suggested_name(value: Value, place: Place) -> str:
    """A weight's is its module's and its own. Another input's is what the calls take it for."""
    if is_weight(value) and value.source.node:
        words = re.split(r"_(?:modules|parameters|buffers)_", value.source.node.name.strip("_"))[1:]
        name = "_".join(word for word in words[-2:] if not word.isdigit())
        return name if re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII) else "weight"
    roles = Counter(
        role
        for call in place.calls
        for role, item in call.arguments.items()
        if isinstance(item, Value) and item.source is value.source
        if call.name == ATTENTION or role in ("index", "target")
    )
    if roles:
        return roles.most_common(1)[0][0].replace("attn_", "")
    return (
        "cache"
        if value in map(place.inputs.get, place.writes.values())
        else "x"
        if value.dtype.is_floating_point
        else "indices"
    )
