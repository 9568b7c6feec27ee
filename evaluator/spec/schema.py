"""An op's spec: its arguments, axes, dtypes and workloads. docs/ops.md describes the format."""

import itertools
import math
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, StrictInt, model_validator

from evaluator.runtime.signature import FUNCTIONS, LAYOUT, Point, compiled, label, shape_of, span, strides_of, value
from evaluator.spec.parts import ITEM_BYTES, SCALAR_TYPES, Arg, Axis, Name, Strict, Tolerance, Usage, dtype_name

MOST_WORKLOADS = 1000
TF32_FACTOR = 100  # an allowance that is this much wider than float32's lets TF32 pass
MOST_SPAN, MOST_GAPS = 2**24, 8  # away from the workloads: elements of a strided input, or else times its own


class Spec(Strict):
    """An op's spec.toml: which calls are valid, and which are timed."""

    description: str = ""
    baseline: Name = "run"
    returns: list[Name] = Field(default=["output"])
    allow: list[str] = Field(default=[])
    constraints: list[Annotated[str, Field(max_length=200)]] = Field(default=[])
    tolerance: Tolerance | None = None
    tf32: bool = False
    exact_ties: bool = False
    canonical: Name | None = None
    axes: dict[Name, Annotated[StrictInt, Field(ge=0)] | Axis] = Field(default={})
    dtypes: dict[Name, Annotated[list[Annotated[str, AfterValidator(dtype_name)]], Field(min_length=1)]] = Field(
        default={}
    )
    args: dict[Name, Arg]
    workloads: list[dict[str, Any]] = Field(min_length=1)
    gradients: list[Name] = Field(default=[])
    training: dict[Literal["workloads", "allow", "tolerance", "only"], Any] = Field(default={})

    @cached_property
    def free(self) -> dict[str, Axis]:
        return {name: axis for name, axis in self.axes.items() if isinstance(axis, Axis)}

    @cached_property
    def tensors(self) -> dict[str, Arg]:
        return {name: arg for name, arg in self.args.items() if arg.shape is not None}

    @cached_property
    def optional(self) -> list[str]:
        return [name for name, arg in self.tensors.items() if arg.optional]

    @cached_property
    def constants(self) -> dict[str, int]:
        """The weights that a candidate may prepare, with their places among the arguments."""
        return {name: at for at, (name, arg) in enumerate(self.args.items()) if arg.constant}

    def given(self, point: Point) -> list[str]:
        """The tensors that a call at this point passes."""
        return [name for name, arg in self.tensors.items() if not arg.optional or point[name]]

    @cached_property
    def scalars(self) -> dict[str, Arg]:
        """The scalars that are not axes as well."""
        return {name: arg for name, arg in self.args.items() if arg.type and name not in self.axes}

    @cached_property
    def rules(self) -> list[str]:
        """What every valid call satisfies. A numeric bound is not among them: past it, the reference serves."""
        rules = list(self.constraints)
        for name, axis in self.free.items():
            if axis.rank is None:
                rules += [f"{name} % {axis.multiple_of} == 0"] if axis.multiple_of > 1 else []
                rules += [f"{name} >= {axis.min}"] if isinstance(axis.min, str) else []
                rules += [f"{name} <= {axis.max}"] if isinstance(axis.max, str) else []
        return rules

    @cached_property
    def signature(self) -> dict[str, Any]:
        """What a promoted op needs of the spec, as plain data."""
        args = {
            name: arg.model_dump(exclude_defaults=True, exclude={"values", "reads"}) for name, arg in self.args.items()
        }
        for name, arg in self.tensors.items():
            args[name]["dtype"] = arg.dtype if arg.dtype in self.dtypes else dtype_name(arg.dtype or "")
        for name, arg in self.scalars.items():
            args[name] |= {"values": arg.values} if arg.type == "str" else {}
        axes = self.model_dump(mode="json", include={"axes"}, exclude_none=True)["axes"]
        found = {"axes": axes, "dtypes": self.dtypes, "args": args, "rules": self.rules, "returns": self.returns}
        return found | ({"layouts": self.layouts} if self.layouts else {})

    @cached_property
    def points(self) -> list[Point]:
        """The workloads, with lists multiplied out and what was left out filled in."""
        return list({self.label(point): point for point, _ in self.expanded}.values())

    @cached_property
    def calls(self) -> dict[str, float]:
        """By workload, how often it is called: its weight."""
        calls: dict[str, float] = {}
        for point, usage in self.expanded:
            calls[self.label(point)] = calls.get(self.label(point), 0) + usage.calls
        return calls

    @cached_property
    def recorded(self) -> dict[str, dict[str, str]]:
        """By workload, the arguments whose values come from a file."""
        return {self.label(point): usage.recorded for point, usage in self.expanded if usage.recorded}

    @cached_property
    def made_up(self) -> set[str]:
        """The workloads whose sizes come from no real call."""
        return self.calls.keys() - {self.label(point) for point, usage in self.expanded if not usage.made_up}

    @property
    def allows_tf32(self) -> bool:
        return self.tf32 or (self.tolerance is not None and self.tolerance.factor >= TF32_FACTOR)

    @cached_property
    def usage_keys(self) -> set[str]:
        return Usage.model_fields.keys() - {*self.free, *self.dtypes, *self.scalars, *self.optional}

    @cached_property
    def usages(self) -> list[Usage]:
        return [
            Usage.model_validate({key: each[key] for key in self.usage_keys & set(each)}) for each in self.workloads
        ]

    @cached_property
    def layouts(self) -> list[dict[str, list[int | str]]]:
        """The different tables of strides that the workloads have."""
        tables = [usage.strides for usage in self.usages if usage.strides]
        return list({repr(sorted(table.items())): table for table in tables}.values())

    @cached_property
    def expanded(self) -> list[tuple[Point, Usage]]:
        found: list[tuple[Point, Usage]] = []
        for workload, usage in zip(self.workloads, self.usages, strict=True):
            if strays := usage.recorded.keys() - self.tensors.keys():
                raise ValueError(f"a workload has recorded values for {min(strays)!r}, which is no tensor argument")
            choices = {name: self.choices(name, item) for name, item in workload.items() if name not in self.usage_keys}
            if math.prod(map(len, choices.values())) + len(found) > MOST_WORKLOADS:
                raise ValueError(f"a spec may have {MOST_WORKLOADS} workloads at most")
            for values in itertools.product(*choices.values()):
                point = self.completed(dict(zip(choices, values, strict=True)))
                if usage.strides:
                    self.check_strides(usage.strides, point)
                    point[LAYOUT] = self.layouts.index(usage.strides) + 1
                found.append((point, usage))
        return found

    def choices(self, name: str, given: Any) -> list[Any]:
        if name not in {*self.free, *self.dtypes, *self.scalars, *self.optional}:
            raise ValueError(
                f"a workload sets {name!r}, which is no free axis, dtype variable, scalar or optional tensor"
            )
        one_shape = name in self.free and self.free[name].rank and isinstance(given, list) and given
        if not isinstance(given, list) or (one_shape and not isinstance(given[0], list)):
            return [given]
        if not given:
            raise ValueError(f"a workload gives no value for {name}")
        return given

    def completed(self, given: Point) -> Point:
        point: Point = {}
        for name, axis in self.free.items():
            if name not in given:
                raise ValueError(f"the workload {given} gives no value for the axis {name}")
            sizes = given[name] if axis.rank else [given[name]]
            if not isinstance(sizes, list | tuple) or any(type(size) is not int or size < 1 for size in sizes):
                raise ValueError(f"a workload has {name} = {given[name]!r}; sizes are whole numbers from 1")
            point[name] = tuple(sizes) if axis.rank else given[name]
        for name, dtypes in self.dtypes.items():
            point[name] = dtype_name(str(given.get(name, dtypes[0])))
        for name, arg in self.scalars.items():
            scalar: Any = given.get(name, arg.values[0] if arg.values else None)
            if type(scalar) not in SCALAR_TYPES[arg.type or ""]:
                raise ValueError(f"the workload {given} needs {name} as {arg.type}")
            point[name] = float(scalar) if arg.type == "float" else scalar
        for name in self.optional:
            point[name] = given.get(name, True)
            if type(point[name]) is not bool:
                raise ValueError(f"the workload {given} needs {name} as true or false: whether it is passed")
        if self.layouts:
            point[LAYOUT] = 0
        if problem := self.problem(point):
            raise ValueError(f"the workload {self.label(point)} does not fit the spec: {problem}")
        if empty := [name for name in self.given(point) if 0 in self.shape(name, point)]:
            raise ValueError(f"the workload {self.label(point)} leaves {empty[0]} with no elements")
        return point

    def problem(self, point: Point) -> str | None:
        """Why a point is outside the spec, if it is."""
        names = self.names(point)
        for name, axis in self.free.items():
            sizes = point[name] if axis.rank else [point[name]]
            low, high = self.bounds(name, point)
            if axis.rank and len(sizes) < axis.rank[0]:
                return f"{name} needs {axis.rank[0]} dimensions or more"
            if not all(low <= size <= high for size in sizes):
                return f"{name} must lie between {low} and {high}"
        for name, dtypes in self.dtypes.items():
            if point[name] not in dtypes:
                return f"{name} must be {' or '.join(dtypes)}"
        if any(type(size) is not int or size < 0 for name in self.tensors for size in self.shape(name, point)):
            return "every size must be a whole number from 0"
        for name, arg in self.scalars.items():
            if arg.dim_of and not -(rank := len(self.shape(arg.dim_of, point))) <= point[name] < rank:
                return f"{name} must be a dimension of {arg.dim_of}"
            if arg.type == "str" and point[name] not in arg.values:
                return f"{name} must be {' or '.join(map(repr, arg.values))}"
        for name in (name for name, arg in self.tensors.items() if arg.distinct and not arg.sentinels):
            low, high = self.range(name, point)
            if self.distinct_count(name, point) > high - low:
                return f"{name} has more elements than its range has distinct values"
        return next((f"{rule} must hold" for rule in self.rules if not value(rule, names)), None)

    def names(self, point: Point) -> Point:
        return {name: axis for name, axis in self.axes.items() if isinstance(axis, int)} | point

    def bounds(self, name: str, point: Point) -> tuple[int, float]:
        axis, names = self.free[name], self.names(point)
        return value(axis.min, names), math.inf if axis.max is None else value(axis.max, names)

    def shape(self, tensor: str, point: Point) -> tuple[int, ...]:
        return shape_of(self.args[tensor].shape or [], self.names(point))

    def range(self, tensor: str, point: Point) -> tuple[int, int]:
        low, high = (value(bound, self.names(point)) for bound in self.args[tensor].range or (0, 2))
        return low, max(high, low + 1)

    def sentinels(self, tensor: str, point: Point) -> list[int]:
        return [value(each, self.names(point)) for each in self.args[tensor].sentinels]

    def distinct_count(self, tensor: str, point: Point) -> int:
        """How many of its elements must differ from each other."""
        shape = self.shape(tensor, point)
        return math.prod(shape[-1:] if self.args[tensor].distinct == "rows" else shape)

    def strides(self, tensor: str, point: Point) -> tuple[int, ...] | None:
        """None stands for contiguous, as a tensor is at sizes that its workload's strides do not suit."""
        number = point.get(LAYOUT, 0) if self.layouts else 0
        if not number or tensor not in self.layouts[number - 1]:
            return None
        shape = self.shape(tensor, point)
        strides = strides_of(self.layouts[number - 1][tensor], shape, self.names(point))
        wasteful = strides and span(shape, strides) > max(MOST_SPAN, MOST_GAPS * math.prod(shape))
        return None if wasteful and self.label(point) not in self.calls else strides

    def dtype(self, tensor: str, point: Point) -> str:
        dtype = self.signature["args"][tensor]["dtype"]
        return point[dtype] if dtype in self.dtypes else dtype

    def elements(self, point: Point) -> int:
        """The size of the largest input that depends on a free axis."""
        sizes = [math.prod(self.shape(name, point)) for name in self.tensors if self.axes_of(name)]
        return max(sizes, default=0)

    def input_bytes(self, point: Point) -> int:
        given = self.given(point)
        return sum(math.prod(self.shape(name, point)) * ITEM_BYTES[self.dtype(name, point)] for name in given)

    def read_bytes(self, point: Point) -> int:
        """What a call must read: every input, but of a table only the rows that its `reads` counts."""
        total = 0
        for name in self.given(point):
            arg, shape = self.args[name], list(self.shape(name, point))
            if arg.reads is not None and shape:
                shape[0] = min(shape[0], value(arg.reads, self.names(point)))
            total += math.prod(shape) * ITEM_BYTES[self.dtype(name, point)]
        return total

    def axes_of(self, tensor: str, last: bool = False) -> set[str]:
        """The free axes in a tensor's shape, or only those in its `last` dimension."""
        dims = [dim for dim in (self.args[tensor].shape or [])[-1 if last else 0 :] if isinstance(dim, str)]
        return {name for dim in dims for name in compiled(dim).co_names if name in self.free}

    def label(self, point: Point) -> str:
        return label(point)

    @model_validator(mode="after")
    def is_coherent(self) -> Self:
        if len(self.tensors) == len(self.optional):
            raise ValueError(
                "an op needs at least one tensor argument" + (" that is not optional" if self.optional else "")
            )
        if self.tensors.keys() <= {*self.constants, *self.optional}:
            raise ValueError(
                "an op needs a tensor that is neither `constant` nor optional, or there is nothing to time"
            )
        if clash := set(self.dtypes) & {*self.axes, *self.args} or set(self.axes) & set(self.tensors):
            raise ValueError(f"{min(clash)!r} names two things")
        bare = {dim for arg in self.tensors.values() if not arg.optional for dim in arg.shape or []}
        for name, axis in self.free.items():
            if name not in bare and name not in self.args:
                kind = "required tensor" if self.optional else "tensor"
                raise ValueError(f"the axis {name} is no {kind}'s dimension and no scalar, so no call could set it")
            if axis.rank and axis.rank[0] > axis.rank[1]:
                raise ValueError(f"the rank of {name} is [lowest, highest]")
        for name, arg in self.scalars.items():
            if arg.dim_of not in (None, *self.tensors) or arg.dim_of in self.optional:
                raise ValueError(f"dim_of in {name} names {arg.dim_of!r}, which is no tensor argument of every call")
        for name in self.returns:
            if self.returns.count(name) > 1:
                raise ValueError(f"returns names {name} twice")
            if name in self.args and not self.args[name].in_place:
                raise ValueError(f"returns names the argument {name}, which is not in_place")
        if not self.returns and not any(arg.in_place for arg in self.tensors.values()):
            raise ValueError("the op returns nothing and writes nothing")
        self.check_dtypes()
        self.check_gradients()
        self.check_expressions()
        try:
            _ = self.signature, self.points
        except (TypeError, ArithmeticError, LookupError) as error:
            raise ValueError(f"an expression fails on a workload: {error}") from None
        return self

    def check_dtypes(self) -> None:
        for name, arg in self.tensors.items():
            try:
                dtypes = self.dtypes.get(arg.dtype or "") or [dtype_name(arg.dtype or "")]
            except ValueError as error:
                raise ValueError(f"args.{name}: {error}, or a name from [dtypes]") from None
            if arg.range and all("float" in dtype for dtype in dtypes):
                raise ValueError(f"args.{name}: `range` is for integers; build bounded floats in `inputs`")
            if strays := [
                each for each in arg.sentinels if isinstance(each, str) and self.scalars.get(each, arg).type != "int"
            ]:
                raise ValueError(f"args.{name}: the sentinel {strays[0]!r} is no integer scalar")
            if any(isinstance(item, str) or item < 0 for item in arg.sentinels) and {"uint8", "bool"} & set(dtypes):
                raise ValueError(f"args.{name}: its dtype can't hold a negative sentinel")

    def check_gradients(self) -> None:
        for name in self.gradients:
            if name not in self.tensors or self.gradients.count(name) > 1:
                raise ValueError(f"`gradients` must name tensor arguments, once each, and has {name!r}")
            dtypes = self.dtypes.get(dtype := self.args[name].dtype or "") or [dtype_name(dtype)]
            if any("float" not in each or ITEM_BYTES[each] == 1 for each in dtypes):
                raise ValueError(f"`gradients` has {name}, which needs floats of 16 bits or more for that")
        if self.gradients and (self.canonical or any(arg.in_place or arg.constant for arg in self.tensors.values())):
            raise ValueError("an op with `gradients` can't have `canonical`, nor an `in_place` or `constant` argument")
        if self.training and not self.gradients:
            raise ValueError("[training] needs `gradients`")
        if not isinstance(self.training.get("only", False), bool):
            raise ValueError("training.only must be true or false")

    def check_strides(self, table: dict[str, list[int | str]], point: Point) -> None:
        for name, dims in table.items():
            if name not in self.tensors:
                raise ValueError(f"a workload has strides for {name!r}, which is no tensor argument")
            shape, arg = self.shape(name, point), self.args[name]
            strides = strides_of(dims, shape, self.names(point))
            if strides is None:
                raise ValueError(
                    f"the strides {dims} do not fit {name} of {list(shape)}: give one for each dimension, "
                    "with no two elements in one place unless by a stride of 0"
                )
            repeats = any(size > 1 and not stride for size, stride in zip(shape, strides, strict=True))
            if repeats and (arg.in_place or arg.distinct is True or (arg.distinct and not strides[-1])):
                raise ValueError(
                    f"{name} can't have a stride of 0, as it is {'written' if arg.in_place else 'distinct'}"
                )

    def check_expressions(self) -> None:
        known = {*self.axes, *self.scalars, *self.optional, *FUNCTIONS}
        expressions: list[Any] = [*self.constraints]
        expressions += [bound for axis in self.free.values() for bound in (axis.min, axis.max)]
        expressions += [dim for layout in self.layouts for dims in layout.values() for dim in dims]
        for arg in self.args.values():
            expressions += [*(arg.shape or []), *(arg.range or []), arg.none_means, arg.reads]
        for expression in expressions:
            if isinstance(expression, str) and (unknown := set(compiled(expression).co_names) - known):
                raise ValueError(f"{expression!r} uses {min(unknown)!r}, which is no axis or scalar")
