"""What goes to an executor and what comes back. All of it is plain data."""

from typing import Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, SerializerFunctionWrapHandler, model_serializer, model_validator

from evaluator.runtime.routing import BASELINE as BASELINE
from evaluator.spec.candidate import Candidate
from evaluator.spec.op import Op
from evaluator.spec.stats import Speedup

Status = Literal["passed", "wrong", "rule_broken", "compile_error", "crashed", "timeout", "unchecked"]
Limit = Literal[
    "contiguous", "aligned", "int32", "nonempty", "no_graph", "nondeterministic", "no_gradient", "no_compile"
]
Objective = Literal["gpu", "eager"]

PROTECTIONS = (
    "no network",
    "no TCP",
    "writes only to scratch",
    "no reads of home or workspace",
    "no signals to other processes",
)
COPY = "copy"  # the entrant of a race that only copies the main input
LAUNCH_MICROSECONDS = 1.3  # what the smallest kernel takes


class Extended(BaseModel):
    """A record with fields that a released format lacks. They are left out while empty, so an old one is unchanged."""

    LATER: ClassVar[set[str]] = {"surveyed", "prepared_bytes", "loop", "serialised", "training", "has_backward"}

    @model_serializer(mode="wrap")
    def without_empty_additions(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {key: item for key, item in serialize(self).items() if key not in self.LATER or item}


class Machine(BaseModel):
    """A GPU and the software around it."""

    gpu: str | None  # None without one; `arch` is then the target that is compiled for
    arch: str
    multiprocessors: int = 132
    memory_bytes: int = 80 * 2**30
    l2_bytes: int = 50 * 2**20
    shared_bytes: int = 227 * 2**10
    driver: str | None = None
    versions: dict[str, str] = {}


class Setup(BaseModel):
    """What `agent doctor` reports."""

    machine: Machine
    timer: str | None
    protections: list[str]
    tools: dict[str, str | None]


class Contest(BaseModel):
    """A point to time the candidate at, and who holds it."""

    model_config = ConfigDict(ser_json_inf_nan="constants")

    point: dict[str, Any]
    champion: str = BASELINE


class Job(BaseModel):
    """A request to build, check and time one candidate. It holds all that an executor needs."""

    model_config = ConfigDict(ser_json_inf_nan="constants")

    op: Op
    candidate: Candidate
    seed: int
    contests: list[Contest] = []
    champions: dict[str, Candidate] = {}
    check: bool = True  # off, only the timed calls' outputs are checked: for the configurations of a sweep
    probe: bool = False  # the thorough cases and the probes for limits
    sanitize: bool = False
    objective: Objective = "gpu"
    timeout: float = 60
    memory_gb: float = 16
    diagnose: bool = False  # read the code that the workloads launch
    counters: bool = False  # read Nsight Compute's at the first contest
    survey: list[dict[str, Any]] = []  # points at which to time it briefly against PyTorch
    compile_only: bool = False  # nothing runs, and what compiles is `unchecked`


class Race(BaseModel):
    """A request to time several implementations side by side on an op's workloads. No rule applies to them."""

    op: Op
    entrants: dict[str, Candidate]
    seed: int
    calls: int = 60
    timeout: float = 1800


class Training(BaseModel):
    """What a forward with its backward takes, besides their time together."""

    forward: float  # microseconds; the rest is the backward's
    peak_bytes: int  # beyond its inputs
    saved_bytes: int  # kept from the forward for the backward, with any input or result


class Times(Extended):
    """One implementation's times on one workload, in microseconds."""

    median: float
    mean: float  # trimmed
    p90: float
    host: float
    first_call: float
    launches: int | None = None
    training: Training | None = None

    @property
    def apart(self) -> str:
        """The forward's time and the backward's, and the memory."""
        if not (each := self.training):
            return ""
        memory = f"peak {each.peak_bytes / 1e6:.4g} MB, saved {each.saved_bytes / 1e6:.4g} MB"
        rest = self.median - each.forward  # the two are timed apart, and the card's clock varies
        backward = f"{rest:.2f} us" if rest > 0 else "too short to tell"
        return f"forward {each.forward:.2f} us, backward {backward}, {memory}"


class Timing(Extended):
    """A candidate against its champion on one workload."""

    workload: str
    champion: str
    candidate_times: Times
    champion_times: Times
    speedup: Speedup
    pairs: int
    floor: float  # the roofline's, in microseconds
    absolute_error: float | None = None  # the largest in one timed call's finite results
    relative_error: float | None = None  # to the local magnitude
    reach: float | None = None  # a launch, and a copy of all its bytes or a library's rate on its arithmetic
    by_arithmetic: bool = False  # whether that, and not memory, sets the roofline
    kernels: list[tuple[str, float]] = []  # the candidate's launches, with their microseconds
    prepared_bytes: int = 0  # of the weights that it packed

    @property
    def roofline(self) -> float:
        return self.floor / self.candidate_times.median


class Compiled(Extended):
    """What one compiled kernel uses of the GPU."""

    name: str
    registers: int
    spill_bytes: int
    shared_bytes: int
    loads: dict[int, int] = {}  # instructions on global memory, by their width in bytes
    stores: dict[int, int] = {}
    special: list[str] = []  # tensor-core and bulk-copy instructions
    loop: dict[str, int] = {}  # the instructions of its innermost loop with the most tensor-core work, by name
    serialised: bool = False  # whether the compiler made each wgmma wait for the one before
    threads: int | None = None  # of a block
    blocks: int | None = None

    @property
    def usage(self) -> str:
        return f"{self.name}: {self.registers} registers, {self.spill_bytes} bytes spilled, {self.shared_bytes} shared"


class Counters(BaseModel):
    """Nsight Compute's counters for one workload, in percent, by kernel."""

    workload: str
    kernels: dict[str, dict[str, float]] = {}
    problem: str | None = None


class Errors(BaseModel):
    """A candidate's worst errors over all cases, as shares of the allowance: 1 is the most that passes."""

    cases: int = 0
    element: float = 0
    rms: float = 0
    against: Literal["float64", "native"] = "float64"


class Evaluation(Extended):
    """The answer to a job: a status, with its evidence."""

    status: Status
    reason: str = ""
    seed: int
    machine: Machine
    errors: Errors = Errors()
    limits: list[Limit] = []
    unprobed: list[Limit] = []  # guarded like limits, since nothing shows that the candidate is free of them
    sanitizers: dict[str, str] = {}
    compiled: list[Compiled] = []
    launches: dict[str, list[Compiled]] = {}  # by workload: the code that it runs, as compiled for it
    counters: Counters | None = None
    timer: Literal["cupti", "events"] | None = None
    timings: list[Timing] = []
    surveyed: dict[str, float] = {}  # its speed over PyTorch, by the label of a survey's point
    dense_results: bool = True  # the reference gave contiguous results for contiguous inputs
    has_backward: bool = False  # a candidate for inference brought one, and it is right
    weak_spec: str | None = None
    protections: list[str] = []
    notes: list[str] = []
    seconds: dict[str, float] = {}

    @property
    def timed(self) -> bool:
        return bool(self.timings)

    @property
    def rejected(self) -> bool:
        return self.status not in ("passed", "unchecked")

    @property
    def speedups(self) -> dict[str, Speedup]:
        return {timing.workload: timing.speedup for timing in self.timings}

    @model_validator(mode="after")
    def has_evidence(self) -> Self:
        if self.status != "passed" and (not self.reason or self.timings):
            raise ValueError(f"a status of {self.status} needs a reason, and has no timings")
        return self


class RaceTimes(BaseModel):
    """The answer to a race: each entrant's times on each workload."""

    machine: Machine
    timer: Literal["cupti", "events"]
    times: dict[str, dict[str, Times]]  # by workload, then by entrant; one too large for the card is missing
    moved_bytes: dict[str, int]  # by workload: the inputs and the results, once each
    copied_bytes: dict[str, int]  # by workload: what a copy of the main input moves
    absent: dict[str, str] = {}  # entrants that could not run, and why
    bounds: dict[str, tuple[float, float]] = {}  # by workload: a timing's floor and its reach
    generated: str = ""  # the Triton that torch.compile wrote for the largest workload


class Examples(BaseModel):
    """A function to watch on example inputs: these argument lists, or else what the source's `examples()` returns."""

    path: str
    source: str
    function: str
    arguments: list[str]


class ArgInfo(BaseModel):
    """One argument of an example: a tensor, a number, or some other constant."""

    name: str
    shape: list[int] | None = None
    dtype: str | None = None
    bounds: tuple[int, int] | None = None  # of integers
    written: bool = False
    number: bool | int | float | None = None
    constant: str | None = None
    strides: list[int] | None = None  # of a tensor that is not contiguous
    distinct: bool | Literal["rows"] = False
    sentinels: list[int] = []
    text: str | None = None  # a string
    absent: bool = False  # None was passed
    requires_grad: bool = False


class CallInfo(BaseModel):
    """What a function took and gave on one example."""

    args: list[ArgInfo]
    by_position: int
    returns: list[str | None]  # for each result, the argument that it is
    random: bool
    reads_values: bool


class Observation(BaseModel):
    """What a function did on all its examples."""

    calls: list[CallInfo]


class SpecTest(BaseModel):
    """What running a reference on its spec's cases showed."""

    cases: int
    in_float64: bool = False
    weak_spec: str | None = None
    shape_depends_on_values: bool = False
    planned: int = 0  # more than `cases` where time or memory ran short
    random: bool = False
    operations: list[str] = []  # the reference's arithmetic, by ATen name or family


class Sampling(BaseModel):
    """Asks what the reference returns at these points; with `blobs`, for the inputs that can't be drawn too."""

    model_config = ConfigDict(ser_json_inf_nan="constants")

    op: Op
    points: list[dict[str, Any]]
    blobs: bool = False


class Sample(BaseModel):
    """What the reference returns at one point."""

    results: list[ArgInfo]
    kept: list[str] = []  # the inputs that are in the blob
    blob: str = ""  # a safetensors file, in base64


class Samples(BaseModel):
    """The answer to a sampling, point by point."""

    samples: list[Sample]


class Problem(BaseModel):
    """A KernelBench problem: a file with `Model`, `get_inputs` and `get_init_inputs`."""

    path: str
    source: str
    fit: bool = False


class ProblemInfo(BaseModel):
    """What a problem's model takes and gives."""

    init: str  # its constructor's arguments, in Python
    axes: dict[str, tuple[int, int]]  # the constants that may vary: the least value that works, and the workload's
    inputs: dict[str, dict[str, Any]]  # as a spec's [args]
    drawn: list[str]  # the inputs that are plain random values
    weights: dict[str, ArgInfo]  # by their names in the model
    results: int
    notes: list[str] = []
