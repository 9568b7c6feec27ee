"""An iteration's record. docs/history.md describes the format."""

from datetime import UTC, datetime
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from agent.routes import Routes
from evaluator import Evaluation, Limit, Speedup, Status, Times

FORMAT = 1
Verdict = Literal["WIN", "FLAT", "LOST", "FAILED", "UNTIMED", "REVERTED"]


class Tokens(BaseModel):
    input: int | None = None
    output: int | None = None


class Swept(BaseModel):
    """One configuration of a sweep."""

    config: dict[str, Any]
    status: Status
    reason: str = ""
    speedups: dict[str, Speedup] = {}  # over the champion, by workload


class Iteration(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="constants")

    format: int = FORMAT
    op: str
    iter: int
    verdict: Verdict
    status: Status
    reason: str
    author: str
    idea: str = ""
    predicted_gain: float | None = None
    parent: int | None = None
    change: str = ""
    time: str = Field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))

    spec_hash: str
    arch: str
    source_hash: str | None = None  # None where there is no candidate: a reply without code, or a revert
    entry: str | None = None
    language: str | None = None
    family: str | None = None  # shared by all configurations of one source
    objective: str = "gpu"

    speedup: Speedup | None = None  # over the champions: on the workloads taken, or else on all
    over: list[str] = []
    over_baseline: tuple[str, float] | None = None  # the best baseline, and the speed-up over it
    roofline: float | None = None
    taken: list[str] = []
    limits: list[Limit] = []
    flags: list[str] = []

    evaluation: Evaluation | None = None
    confirmation: Evaluation | None = None  # the second measurement
    clearance: Evaluation | None = None  # the thorough checks, probes and sanitizers before a promotion
    baselines: dict[str, dict[str, Times]] = {}  # by workload, then by baseline; timed once and cached
    sweep: list[Swept] = []
    routes: Routes | None = None  # as this iteration left them, if it changed them
    restores: int | None = None

    prompt: str | None = None
    reply: str | None = None
    tokens: Tokens | None = None

    @property
    def name(self) -> str:
        return f"iter-{self.iter}"

    @property
    def folder(self) -> str:
        """Under candidates/<op>/; also the record's own name."""
        return f"{self.iter:04}-{self.source_hash or ''.join(filter(str.isdigit, self.time))[:14]}"

    @property
    def gpu(self) -> str | None:
        return self.evaluation.machine.gpu if self.evaluation else None
