"""Builds, checks and times candidates. Importing this package does not import torch."""

from pathlib import Path
from typing import TYPE_CHECKING

from evaluator import aliases
from evaluator.executors.base import Executor, JudgeClient
from evaluator.executors.choose import local_cards, on_ray
from evaluator.executors.local import LocalExecutor, detect_machine, needed_variables
from evaluator.executors.troubles import why_no_gpu
from evaluator.languages import LANGUAGES, OFFERED
from evaluator.models.records import Edits, GraphTrial, Left, OptimizerTime, Plan, Planned, PlanOrder, Trial, TrialOrder
from evaluator.profiling.report import Profile, Row
from evaluator.runtime import REQUIRES
from evaluator.runtime import VERSION as RUNTIME_VERSION
from evaluator.runtime.cache import cache_folder
from evaluator.runtime.routing import Router, serving
from evaluator.runtime.signature import Point, distance, nearest, value
from evaluator.shared.subprocesses import python_calling
from evaluator.spec.candidate import SUFFIXES as SOURCE_SUFFIXES
from evaluator.spec.candidate import Candidate, candidate_from, is_source_name, may_define, read_candidate
from evaluator.spec.cases import between, by_kind, distinct_points, kind_of
from evaluator.spec.errors import InputError, MachineError, Unjudged
from evaluator.spec.files import read_text
from evaluator.spec.op import MAX_BLOB_BYTES, TRAINING, Op, described, read_op
from evaluator.spec.parts import ITEM_BYTES, dtype_name, identifier
from evaluator.spec.records import (
    BASELINE,
    COPY,
    LAUNCH_MICROSECONDS,
    PROTECTIONS,
    ArgInfo,
    CallInfo,
    Compiled,
    Contest,
    Counters,
    Evaluation,
    Examples,
    Job,
    Limit,
    Machine,
    Objective,
    Problem,
    ProblemInfo,
    Race,
    RaceTimes,
    Sample,
    Sampling,
    SpecTest,
    Status,
    Times,
    Timing,
)
from evaluator.spec.schema import Spec
from evaluator.spec.stats import MARGIN, Speedup, geometric_mean, is_faster, won
from evaluator.spec.survey import survey_points

RUNTIME = Path(__file__).parent / "runtime"  # what promotion copies to kernels/_runtime/

__all__ = [
    "BASELINE",
    "COPY",
    "ITEM_BYTES",
    "LANGUAGES",
    "LAUNCH_MICROSECONDS",
    "MARGIN",
    "MAX_BLOB_BYTES",
    "OFFERED",
    "PROTECTIONS",
    "REQUIRES",
    "RUNTIME",
    "RUNTIME_VERSION",
    "SOURCE_SUFFIXES",
    "TRAINING",
    "ArgInfo",
    "CallInfo",
    "Candidate",
    "Compiled",
    "Contest",
    "Counters",
    "Edits",
    "Evaluation",
    "Examples",
    "Executor",
    "GraphTrial",
    "InputError",
    "Job",
    "JudgeClient",
    "Left",
    "Limit",
    "LocalExecutor",
    "Machine",
    "MachineError",
    "Objective",
    "Op",
    "OptimizerTime",
    "Plan",
    "PlanOrder",
    "Planned",
    "Point",
    "Problem",
    "ProblemInfo",
    "Profile",
    "Race",
    "RaceTimes",
    "Router",
    "Row",
    "Sample",
    "Sampling",
    "Spec",
    "SpecTest",
    "Speedup",
    "Status",
    "Times",
    "Timing",
    "Trial",
    "TrialOrder",
    "Unjudged",
    "between",
    "by_kind",
    "cache_folder",
    "candidate_from",
    "described",
    "detect_machine",
    "distance",
    "distinct_points",
    "dtype_name",
    "geometric_mean",
    "identifier",
    "is_faster",
    "is_source_name",
    "kind_of",
    "local_cards",
    "may_define",
    "nearest",
    "needed_variables",
    "on_ray",
    "python_calling",
    "read_candidate",
    "read_op",
    "read_text",
    "serving",
    "survey_points",
    "value",
    "why_no_gpu",
    "won",
]

if not TYPE_CHECKING:  # mypy would take any name for one of ours
    __getattr__ = aliases.forwarding(__name__)
    __all__ += aliases.former_names(__name__)
