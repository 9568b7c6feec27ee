"""Builds, checks and times candidates. Importing this package does not import torch."""

from pathlib import Path

from evaluator.candidate import SUFFIXES as SOURCE_SUFFIXES
from evaluator.candidate import Candidate, candidate_from, read_candidate
from evaluator.cases import between, unlike
from evaluator.errors import InputError, MachineError, Unjudged
from evaluator.executor import Asking, Executor, LocalExecutor, glance, python_calling
from evaluator.files import read_text
from evaluator.op import MAX_BLOB_BYTES, Op, described, read_op
from evaluator.pool import local_cards, on_ray
from evaluator.profiling.report import Profile, Row
from evaluator.records import (
    BASELINE,
    LAUNCH_MICROSECONDS,
    PROTECTIONS,
    Compiled,
    Contest,
    Counters,
    Evaluation,
    Examples,
    Job,
    Limit,
    Machine,
    Objective,
    Observed,
    Problem,
    Race,
    Sample,
    Sampling,
    Seen,
    SpecTest,
    Standings,
    Status,
    Studied,
    Times,
    Timing,
)
from evaluator.runtime.cache import cache_folder
from evaluator.runtime.signature import Point, distance, nearest, value
from evaluator.spec import ITEM_BYTES, Spec, dtype_name, identifier
from evaluator.stats import MARGIN, Speedup, geometric_mean, is_faster, won

RUNTIME = Path(__file__).parent / "runtime"  # the helpers that promotion copies beside the kernels

__all__ = [
    "BASELINE",
    "ITEM_BYTES",
    "LAUNCH_MICROSECONDS",
    "MARGIN",
    "MAX_BLOB_BYTES",
    "PROTECTIONS",
    "RUNTIME",
    "SOURCE_SUFFIXES",
    "Asking",
    "Candidate",
    "Compiled",
    "Contest",
    "Counters",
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
    "Problem",
    "Profile",
    "Race",
    "Row",
    "Sample",
    "Sampling",
    "Seen",
    "Spec",
    "SpecTest",
    "Speedup",
    "Standings",
    "Status",
    "Studied",
    "Times",
    "Timing",
    "Unjudged",
    "between",
    "cache_folder",
    "candidate_from",
    "described",
    "distance",
    "dtype_name",
    "geometric_mean",
    "glance",
    "identifier",
    "is_faster",
    "local_cards",
    "nearest",
    "on_ray",
    "python_calling",
    "read_candidate",
    "read_op",
    "read_text",
    "unlike",
    "value",
    "won",
]
