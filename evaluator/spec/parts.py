"""The parts that a spec is made of, each valid by itself: names, dtypes, axes and arguments."""

import keyword
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, StrictInt, model_validator

ITEM_BYTES = {"float64": 8, "float32": 4, "float16": 2, "bfloat16": 2, "float8_e4m3fn": 1, "float8_e5m2": 1}
ITEM_BYTES |= {"int64": 8, "int32": 4, "int16": 2, "int8": 1, "uint8": 1, "bool": 1}
SCALAR_TYPES: dict[str, list[type]] = {"int": [int], "float": [int, float], "bool": [bool], "str": [str]}
ALIASES = {"fp64": "float64", "double": "float64", "fp32": "float32", "float": "float32"}
ALIASES |= {"fp16": "float16", "half": "float16", "bf16": "bfloat16", "long": "int64", "int": "int32"}


def dtype_name(text: str) -> str:
    name = text.strip().lower().removeprefix("torch.")
    if (name := ALIASES.get(name, name)) not in ITEM_BYTES:
        raise ValueError(f"{text!r} is no dtype; use one of {', '.join(ITEM_BYTES)}")
    return name


def identifier(text: str) -> str:
    if not (text.isascii() and text.isidentifier()) or keyword.iskeyword(text) or text.startswith("_"):
        raise ValueError(f"{text!r} is no name: use letters, digits and underscores, starting with a letter")
    return text


Name = Annotated[str, AfterValidator(identifier)]
Size = Annotated[StrictInt, Field(ge=0)] | Annotated[str, Field(max_length=200)]


class Strict(BaseModel):
    """A part of a spec. It can't be changed, and an unknown key is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True)


class Axis(Strict):
    """A free axis. With `rank` it stands for several dimensions, and the bounds hold for each."""

    min: Size = 1
    max: Size | None = None
    multiple_of: StrictInt = Field(default=1, ge=1)
    rank: tuple[Annotated[StrictInt, Field(ge=0)], Annotated[StrictInt, Field(ge=1, le=8)]] | None = None


class Arg(Strict):
    """One argument of an op: a tensor or a scalar."""

    shape: list[Size] | None = None
    dtype: str | None = None
    in_place: bool = False
    constant: bool = False
    as_built: bool = False
    finite: bool = False
    reads: Size | None = None
    range: tuple[StrictInt | str, StrictInt | str] | None = None
    optional: bool = False
    distinct: bool | Literal["rows"] = False
    sentinels: list[StrictInt | Name] = []  # a name is an integer scalar's

    type: Literal["int", "float", "bool", "str"] | None = None
    values: list[bool | int | float | Annotated[str, Field(max_length=200)]] = []
    none_means: Size | None = None
    dim_of: str | None = None

    @model_validator(mode="after")
    def is_tensor_or_scalar(self) -> Self:
        scalar = self.model_fields_set & {"type", "values", "none_means", "dim_of"}
        if not (self.type and scalar == self.model_fields_set) and (scalar or self.shape is None or not self.dtype):
            raise ValueError("a tensor needs `shape` and `dtype`, a scalar needs `type`, and neither takes the other's")
        if strays := [item for item in self.values if type(item) not in SCALAR_TYPES[self.type or ""]]:
            raise ValueError(f"`values` holds {strays[0]!r}, which is no {self.type}")
        if self.type == "str" and (not self.values or self.none_means is not None or self.dim_of):
            raise ValueError("a str needs `values`, which lists its options, and takes no other key")
        if (self.distinct or self.sentinels) and not self.range:
            raise ValueError("`distinct` and `sentinels` need a `range`")
        if self.optional and self.in_place:
            raise ValueError("a tensor that is written in place can't be optional; make two ops")
        if self.constant and self.in_place:
            raise ValueError("a tensor that is written in place can't be `constant`")
        return self


class Tolerance(Strict):
    """A wider allowance, with the reason for it."""

    factor: float = Field(ge=1, allow_inf_nan=False)
    reason: str = Field(min_length=1)


class Usage(Strict):
    """What a workload may say besides its point."""

    calls: float = Field(default=1, gt=0, allow_inf_nan=False)
    recorded: dict[str, Annotated[str, Field(pattern=r"^\w[\w.-]*\.safetensors:.+$")]] = {}  # by argument: file:key
    strides: dict[str, list[Size]] = {}  # by argument, in elements
    made_up: bool = False
