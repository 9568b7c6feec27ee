"""What is read of FlashInfer Trace's files, old and new, and of SOL-ExecBench's, which extend them."""

import re
import shlex
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    StrictBool,
    StrictFloat,
    StrictInt,
    StringConstraints,
    model_validator,
)

from agent.formats.files import Lenient
from evaluator import dtype_name, identifier

Lower = BeforeValidator(lambda text: text.strip().lower() if isinstance(text, str) else text)
Trimmed = Annotated[str, StringConstraints(strip_whitespace=True)]
Name = Annotated[str, AfterValidator(identifier)]


def any_dtype(text: str) -> str:
    name = text.removeprefix("torch.")
    if name in ("str", "string"):
        return "str"
    return name if name.startswith(("float4", "int4", "uint4")) else dtype_name(name)


class Axis(Lenient):
    """A definition's axis: constant, variable, or an expression in others."""

    type: Annotated[Literal["const", "var", "expr"], Lower]
    value: int | None = Field(default=None, ge=0)
    expression: str | None = None

    @model_validator(mode="after")
    def is_whole(self) -> Self:
        if (self.type == "const" and self.value is None) or (self.type == "expr" and not self.expression):
            raise ValueError("a const axis needs a `value`, and an expr axis an `expression`")
        return self


class Tensor(Lenient):
    """An input or output of a definition."""

    shape: list[int | str] | None  # None is a Python scalar
    dtype: Annotated[str, Lower, AfterValidator(any_dtype)]
    optional: bool = False
    description: str = ""

    @model_validator(mode="after")
    def has_numbers(self) -> Self:
        if self.dtype == "str" and self.shape is not None:
            raise ValueError("a string is a scalar, so its `shape` must be null")
        return self


class Definition(Lenient):
    """An op as FlashInfer Trace defines it."""

    name: Trimmed = Field(min_length=1)
    op_type: Annotated[str, Lower] = ""
    description: str = ""
    axes: dict[Name, Axis]
    inputs: dict[Name, Tensor]
    outputs: dict[Name, Tensor]
    reference: str
    constraints: list[str] = Field(default_factory=list)
    custom_inputs_entrypoint: Name | None = None

    @classmethod
    def renamed(cls, data: dict[str, Any]) -> Any:
        return {"op_type": data.get("type", "")} | data

    @model_validator(mode="after")
    def names_its_axes(self) -> Self:
        for name, tensor in (self.inputs | self.outputs).items():
            if strays := [dim for dim in tensor.shape or [] if dim not in self.axes and not str(dim).isdecimal()]:
                raise ValueError(f"the shape of {name} names {strays[0]!r}, which is not among the axes")
        return self


class Input(Lenient):
    """Where a workload takes one argument's values from."""

    type: Annotated[Literal["random", "scalar", "safetensors", "custom"], Lower]
    value: StrictBool | StrictInt | StrictFloat | str | None = None
    path: str = ""
    tensor_key: str = ""

    @model_validator(mode="after")
    def is_whole(self) -> Self:
        if self.type == "scalar" and self.value is None:
            raise ValueError("a scalar needs a `value`")
        if self.type == "safetensors" and not (self.path and self.tensor_key):
            raise ValueError("a safetensors input needs a `path` and a `tensor_key`")
        return self


class Workload(Lenient):
    """The sizes and inputs of one call."""

    axes: dict[str, Annotated[int, Field(ge=0)]]
    inputs: dict[str, Input] = Field(default_factory=dict)
    tolerance: Any = None
    made_up: bool = False  # Kernelyard's own key, which an export writes


class Line(Lenient):
    """One line of a workload file: a trace, or in SOL-ExecBench the bare workload."""

    workload: Workload

    @classmethod
    def renamed(cls, data: dict[str, Any]) -> Any:
        return data if "workload" in data else {"workload": data}


class Source(Lenient):
    """One file of a solution."""

    path: str
    content: str


def plain_words(flags: list[str]) -> list[str]:
    """One word an item, split as a shell would. Quoting can't make the rest safe: nvcc starts shells of its own."""
    words = shlex.split(" ".join(flags))
    for word in words:
        if odd := re.search(r"[^\w @%+=:,./-]", word, re.ASCII):
            raise ValueError(
                f"{word!r} holds {odd[0]!r}, which a shell may act on. Remove it; define such a macro in the source"
            )
    return words


Flags = Annotated[list[str], AfterValidator(plain_words)]


class Options(Lenient):
    """A solution's flags for the C++ compiler, nvcc and the linker, with SOL-ExecBench's defaults."""

    cflags: Flags = Field(default_factory=list)
    cuda_cflags: Flags = Field(default_factory=lambda: ["-O3", "--use_fast_math"])
    ld_flags: Flags = Field(default_factory=lambda: ["-lcuda"])


class Build(Lenient):
    """How a solution is built and called."""

    languages: list[Annotated[str, Lower]] = Field(min_length=1)
    entry_point: str = Field(pattern=r"^[^:]+(::[A-Za-z_]\w*)?$")
    destination_passing_style: bool | None = None
    compile_options: Options | None = None  # the defaults apply only where this is given

    @classmethod
    def renamed(cls, data: dict[str, Any]) -> Any:
        return {"languages": [data["language"]]} | data if "language" in data else data


class Solution(Lenient):
    """A kernel for a definition, with its sources."""

    name: str = ""
    definition: str = ""
    author: str = ""
    description: str = ""
    spec: Build
    sources: list[Source] = Field(min_length=1)
