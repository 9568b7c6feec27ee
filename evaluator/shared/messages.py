"""The names and records that pass between the judge and the processes that it starts."""

from typing import NamedTuple

from pydantic import Field

from evaluator.spec.records import Compiled

NAMESPACES, LANDLOCK = "namespaces", "landlock"

CANDIDATE = "candidate"
NO_LAUNCH = ". No kernel of its own was launched"


class Launch(Compiled):
    """A compiled kernel that a workload launches, and where its code is kept."""

    binary: str = Field(pattern=r"^[0-9a-f]{16}$")
    symbol: str


class TimedCall(NamedTuple):
    """One call that the judge orders. It travels as a list."""

    workload: str
    entrant: str
    draw: int  # which inputs of the workload's pools
    keep: bool  # whether its result is kept, for the judge to check


class CallTime(NamedTuple):
    """What the GPU did for one timed call. It travels as a list."""

    microseconds: float
    launches: int
    kernels: list[tuple[str, float]]  # the first few, each with its microseconds
