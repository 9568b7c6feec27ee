"""The records of whole steps, which `agent optimize` ends with. docs/history.md describes the format."""

import secrets
from datetime import UTC, datetime

from pydantic import BaseModel, Field

from agent.history.store import read_stored
from agent.workspace import Workspace
from evaluator import GraphTrial, Machine, OptimizerTime

FORMAT = 1
FOLDER = "history/_steps"  # no op's name begins with an underscore


class LeftOut(BaseModel):
    """An op that the backend keeps out of one graph, for as long as this promotion of it stands."""

    graph: str
    op: str
    seal: str
    reason: str


class StepRecord(BaseModel):
    """A script's graphs, timed with the ops that stay in them."""

    format: int = FORMAT
    time: str = Field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="microseconds"))
    token: str = Field(default_factory=lambda: secrets.token_hex(3))
    script: str  # its file's name alone: its folder and its arguments may be private
    machine: Machine
    graphs: list[GraphTrial]
    left_out: list[LeftOut] = []
    misses: list[str] = []
    optimizer: OptimizerTime | None = None

    @property
    def name(self) -> str:
        """Sorts by time."""
        return f"{''.join(filter(str.isdigit, self.time))[:20]}-{self.token}"

    @property
    def compiled(self) -> float:
        """Microseconds, for all of the script's calls."""
        return sum(each.calls * each.compiled.microseconds for each in self.graphs)

    @property
    def optimized(self) -> float:
        return sum(each.calls * each.optimized.microseconds for each in self.graphs)


def read_steps(workspace: Workspace) -> list[StepRecord]:
    """Oldest first."""
    paths = sorted((workspace.root / FOLDER).glob("step-*[0-9a-f].json"))
    return [read_stored(path, StepRecord, FORMAT) for path in paths]
