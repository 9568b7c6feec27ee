"""Turns a judged proposal into its record."""

from agent.history.changes import change
from agent.history.record import Iteration
from agent.judging.baselines import measured, over_best
from agent.judging.decide import loses_in_eager
from agent.judging.jobs import Jobs
from agent.judging.knobs import config_of, family, spelled
from agent.loop.judge import Judged
from agent.loop.limits import cost
from agent.proposers.base import Proposal
from evaluator import Executor


def record(proposal: Proposal, judged: Judged, jobs: Jobs, executor: Executor) -> Iteration:
    """The record, but for what depends on its number."""
    op, history, decision, candidate, first = jobs.op, jobs.history, judged.decision, judged.candidate, judged.first
    parent = history.find(proposal.parent, proposal.parent_hash)
    raced = measured(op, executor, first.machine, first.timer) if first and decision.timings else None
    baselines, is_first = raced.times if raced else {}, not history.where(spec_hash=op.hash, has_baseline=True)
    return Iteration(
        **proposal.model_dump(include={"author", "predicted_gain", "prompt", "reply", "tokens", "purpose", "settles"}),
        op=op.name,
        iter=0,
        idea=proposal.idea + sweep_note(judged),
        cost=cost(proposal.tokens, jobs.settings.prices),
        parent=parent.iter if parent else None,
        parent_hash=parent.source_hash if parent else None,
        change=change(history.candidate(parent), candidate, parent.name) if parent else "",
        spec_hash=op.hash,
        reference=op.hashed_reference,
        arch=executor.machine().arch,
        objective=jobs.settings.objective,
        source_hash=candidate.hash if candidate else None,
        entry=candidate.entry if candidate else None,
        language=candidate.language if candidate else None,
        family=family(candidate) if candidate else None,
        verdict=decision.verdict,
        status=decision.status,
        reason=decision.reason,
        speedup=decision.speedup,
        over=decision.over,
        over_baseline=over_best(decision.timings, baselines),
        roofline=max((round(timing.roofline, 3) for timing in decision.timings), default=None),
        taken=decision.taken,
        limits=judged.clearance.limits if judged.clearance else [],
        flags=flags(judged),
        evaluation=first,
        confirmation=judged.confirmation,
        clearance=judged.clearance,
        sweep=judged.sweep,
        repeats=judged.repeats,
        counters=judged.counters,
        profiled=judged.profiled,
        baselines=baselines,
        generated=raced.generated if raced and is_first else "",
    )


def sweep_note(judged: Judged) -> str:
    if not judged.sweep or not judged.candidate:
        return ""
    return f" The best of {len(judged.sweep)} configurations was {spelled(config_of(judged.candidate))}."


def flags(judged: Judged) -> list[str]:
    if judged.first and judged.first.weak_spec and not judged.decision.timings:
        return [f"Nothing can be promoted under this spec: {judged.first.weak_spec}."]
    timings = judged.decision.timings
    longest = sorted((each for each in timings if each.candidate_times.training), key=lambda each: each.floor)[-1:]
    apart = [f"At {each.workload}: {each.candidate_times.apart}." for each in longest]
    return apart + (loses_in_eager(timings) if judged.decision.verdict == "WIN" else [])
