"""The probes for limits. A candidate that fails one still passes; the promoted entry point guards against it."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from evaluator.judge.checks import Checks
from evaluator.shared.backward import COMPILED
from evaluator.shared.faults import Rejected, TooLarge
from evaluator.shared.training import USE
from evaluator.spec import cases
from evaluator.spec.cases import Case
from evaluator.spec.records import Limit


@dataclass
class Findings:
    """The limits that the probes found, and those that they could not test."""

    limits: list[Limit] = field(default_factory=list)
    unprobed: list[Limit] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def contiguous(checks: Checks) -> None:
    spec, gpu = checks.spec, checks.session.node.gpu
    for layout in ("transposed", "spaced", "padded"):
        for case in cases.layout_cases(spec, gpu):
            checks.answerable(case, layout)
    for case in cases.relaid_cases(spec, gpu):
        checks.answerable(case)
    for case in cases.unit_cases(spec):
        checks.answerable(case, "odd units")


def aligned(checks: Checks) -> None:
    for case in cases.layout_cases(checks.spec, checks.session.node.gpu):
        checks.answerable(case, "misaligned")


def nonempty(checks: Checks) -> None:
    for case in cases.empty_cases(checks.spec):
        checks.answerable(case)


def nondeterministic(checks: Checks) -> None:
    for point in checks.spec.points:
        if checks.varies(Case(point)):
            raise Rejected("wrong", f"two calls gave different bits ({checks.spec.label(point)})")


def no_graph(checks: Checks) -> None:
    for point in checks.spec.points:
        checks.case(Case(point))
        checks.case(Case(point), "graph")


def no_compile(checks: Checks) -> None:
    for case in cases.layout_cases(checks.spec, checks.session.node.gpu) if checks.oracle.op.training else ():
        checks.answerable(Case(case.point | {USE: COMPILED}))


def int32(checks: Checks, past: bool = True) -> None:
    vast = cases.vast_cases(checks.spec, past)
    if not vast:
        raise TooLarge
    for case in vast:
        checks.session.release_memory()
        if not checks.answerable(case, exact=False):
            raise TooLarge


def far_apart(checks: Checks) -> None:
    """A view of few elements can span 2**31 too. Only a kernel that takes strides ever sees one."""
    for layout in ("far rows", "far columns"):
        checks.session.release_memory()
        checks.answerable(Case(cases.small(checks.spec, cases.smallest(checks.spec))), layout)


ANYWHERE: dict[Limit, Callable[[Checks], None]] = {
    "contiguous": contiguous,
    "aligned": aligned,
    "nonempty": nonempty,
    "no_compile": no_compile,
}
ON_GPU: dict[Limit, Callable[[Checks], None]] = {
    "nondeterministic": nondeterministic,
    "no_graph": no_graph,
    "int32": int32,
}


def probe(checks: Checks) -> Findings:
    session, found = checks.session, Findings()
    broken = False
    for limit, attempt in (ANYWHERE | ON_GPU).items():
        if limit in ON_GPU and not session.node.gpu:
            found.unprobed.append(limit)
            continue
        if broken:
            session.restart()
        session.child.waited, broken = 0, False
        try:
            if limit == "int32" and not {"contiguous", "aligned"} & set(found.limits):
                far_apart(checks)
            attempt(checks)
        except (TooLarge, torch.OutOfMemoryError):
            found.unprobed.append(limit)
        except Rejected as failed:
            (found.unprobed if failed.status == "unchecked" else found.limits).append(limit)
            found.notes.append(f"{limit}: {failed.reason}")
            broken = limit != "nondeterministic"  # a stray write or a sticky CUDA error may have spoilt the process
    if "int32" in found.limits:
        session.restart()
        fails_sooner(checks, found)
    return found


def fails_sooner(checks: Checks, found: Findings) -> None:
    """The guard for int32 lets through everything under 2**31 elements, so that much must be right."""
    try:
        int32(checks, past=False)
    except (TooLarge, torch.OutOfMemoryError, Rejected) as failed:
        if isinstance(failed, Rejected) and failed.status != "unchecked":  # as when its own allocation finds no room
            raise
        found.notes.append("the card is too small to check inputs just under 2**31 elements")
