"""Builds, checks and times candidates. Importing this package does not import torch."""

from pathlib import Path

from evaluator.candidate import SUFFIXES as SOURCE_SUFFIXES
from evaluator.candidate import Candidate, candidate_from, read_candidate
from evaluator.cases import between
from evaluator.errors import InputError, MachineError
from evaluator.executor import Executor, LocalExecutor, glance, python_calling
from evaluator.files import read_text
from evaluator.op import Op, described, read_op
from evaluator.records import (
    BASELINE,
    PROTECTIONS,
    Contest,
    Evaluation,
    Examples,
    Job,
    Limit,
    Machine,
    Objective,
    Observed,
    Race,
    Seen,
    SpecTest,
    Standings,
    Status,
    Times,
    Timing,
)
from evaluator.runtime.cache import cache_folder
from evaluator.runtime.signature import Point, distance, nearest
from evaluator.spec import Spec, identifier
from evaluator.stats import MARGIN, Speedup, geometric_mean, is_faster, won

RUNTIME = Path(__file__).parent / "runtime"  # the helpers that promotion copies beside the kernels

__all__ = [
    "BASELINE",
    "MARGIN",
    "PROTECTIONS",
    "RUNTIME",
    "SOURCE_SUFFIXES",
    "Candidate",
    "Contest",
    "Evaluation",
    "Examples",
    "Executor",
    "InputError",
    "Job",
    "Limit",
    "LocalExecutor",
    "Machine",
    "MachineError",
    "Objective",
    "Observed",
    "Op",
    "Point",
    "Race",
    "Seen",
    "Spec",
    "SpecTest",
    "Speedup",
    "Standings",
    "Status",
    "Times",
    "Timing",
    "between",
    "cache_folder",
    "candidate_from",
    "described",
    "distance",
    "geometric_mean",
    "glance",
    "identifier",
    "is_faster",
    "nearest",
    "python_calling",
    "read_candidate",
    "read_op",
    "read_text",
    "won",
]
