"""What `agent optimize` asks of the process that runs a script, and what comes back."""

from typing import Any

from pydantic import BaseModel, ConfigDict

from evaluator.spec.op import Op
from evaluator.spec.records import Machine
from evaluator.spec.stats import Speedup


class Edits(BaseModel):
    """The user's changes to a plan, by the names of its ops."""

    drop: list[str] = []
    split: list[str] = []
    join: list[list[str]] = []


class PlanOrder(BaseModel):
    """The workspace's ops are used wherever they match, before any is made."""

    ops: list[Op]
    taken: list[str]  # names that a new op may not have
    edits: Edits


class Planned(BaseModel):
    """An op of a plan. Times are for the whole script."""

    model_config = ConfigDict(ser_json_inf_nan="constants")

    op: str
    operations: list[str]
    places: int  # in the script's graphs
    microseconds: float  # under torch.compile
    reach: float
    measured: bool = False  # or else estimated from the bytes and the arithmetic
    workloads: list[dict[str, Any]]  # the heaviest sizes, each with its `calls`
    covered: float  # the share of the time that those have
    spec: dict[str, Any] | None = None  # of a new op
    reference: str | None = None

    @property
    def gain(self) -> float:
        return max(self.microseconds - self.reach, 0)


class Left(BaseModel):
    """Calls that stay with Inductor."""

    operations: list[str]
    places: int
    reason: str


class OptimizerTime(BaseModel):
    """What a script's optimizer takes."""

    steps: int
    microseconds: float  # a step
    eager_share: float | None  # of the script's time from its first step on


class Plan(BaseModel):
    """A script's regions, the largest gain first."""

    graphs: int
    ops: list[Planned]
    left: list[Left]
    problems: list[str] = []  # with the user's edits
    optimizer: OptimizerTime | None = None


class TrialOrder(BaseModel):
    """Times a script's graphs with and without the ops of a library."""

    library: str
    mode: str | None = None  # in place of the script's own
    without: list[str] = []  # everywhere
    left_out: dict[str, list[str]] = {}  # by graph
    always: bool = False


class Variant(BaseModel):
    """One graph, compiled in one way."""

    microseconds: float  # a call, by the wall clock
    error: float | None  # of its results, as a share of their norm in a float32 run
    speedup: Speedup | None = None  # of the graph with all its ops over this, from times taken in pairs


class GraphTrial(BaseModel):
    """One of a script's graphs, timed under torch.compile, with the ops that go into it, and without each."""

    key: str
    step: str  # the module or function that it is part of
    inputs: str  # the shapes that it was timed on
    mode: str | None
    calls: int
    places: dict[str, int]  # by op
    seals: dict[str, str]  # which promotion of each
    compiled: Variant
    optimized: Variant
    without: dict[str, Variant]
    trains: bool = False  # the times are of its forward and backward, and the errors of its gradients too
    operations: float | None = None  # in its forward's products, if it trains and was timed without CUDA graphs
    host_share: float | None = None  # on a GPU: of a call's time with its ops, the part before the call returns


class Trial(BaseModel):
    """A script's graphs, timed."""

    machine: Machine
    graphs: list[GraphTrial]
    misses: list[str] = []  # why promoted ops that nearly match are not put in
    dropped: dict[str, str] = {}  # the promotions of the ops that the order leaves out everywhere
    optimizer: OptimizerTime | None = None
