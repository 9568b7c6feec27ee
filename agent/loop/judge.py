"""The evaluations that one proposal gets: its sweep, its measurement, the confirmation and the clearance."""

from collections.abc import Callable
from dataclasses import dataclass, field

from agent.history.index import order
from agent.history.record import Entry, Swept, releases
from agent.history.store import History
from agent.judging.decide import Decision, confirmed, contended, decide
from agent.judging.jobs import Jobs, in_turn
from agent.judging.knobs import Config, config_of, family, frozen, spelled
from agent.prompt.context import Context
from agent.prompt.direction import to_profile
from agent.proposers import tuner
from agent.proposers.base import Proposal
from evaluator import Candidate, Counters, Evaluation, Executor, Machine

PROMISING = 0.75  # of a champion's speed on some workload: knobs seldom make up more


@dataclass
class Judged:
    """A proposal's verdict, with the candidate that got it and all the evaluations behind it."""

    decision: Decision
    candidate: Candidate | None = None
    evaluations: list[Evaluation] = field(default_factory=list)  # as far as it got, in order
    sweep: list[Swept] = field(default_factory=list)
    repeats: int | None = None
    counters: Counters | None = None
    profiled: str | None = None

    @property
    def first(self) -> Evaluation | None:
        return self.evaluations[0] if self.evaluations else None

    @property
    def confirmation(self) -> Evaluation | None:
        return self.evaluations[1] if len(self.evaluations) > 1 else None

    @property
    def clearance(self) -> Evaluation | None:
        return self.evaluations[2] if len(self.evaluations) > 2 else None


def earlier_verdict(proposal: Proposal, history: History, machine: Machine, jobs: Jobs) -> Entry | None:
    """The iteration that has already answered for this source here. A revert or a demotion reopens every question."""
    if not proposal.candidate or proposal.sweep or proposal.again:
        return None
    here = (machine.gpu, machine.arch, releases(machine), jobs.op.hash, jobs.settings.objective)
    source, kin = proposal.candidate.hash, family(proposal.candidate) if proposal.tune else ""
    same = history.where(source_hash=source) + history.where(swept=True, family=kin)
    reopening = history.where(verdict="REVERTED") + history.where(verdict="DEMOTED")
    for each in sorted(same + reopening, key=lambda each: order(each.file), reverse=True):
        if each.verdict in ("REVERTED", "DEMOTED"):
            break
        settled = not each.repeats and each.status not in ("timeout", "unchecked")
        if settled and (each.gpu, each.arch, each.tools, each.spec_hash, each.objective) == here:
            return each
    return None


def repeated(proposal: Proposal, earlier: Entry) -> Judged:
    reason = f"The same source as {earlier.name}, so it was not evaluated again."
    if earlier.verdict == "FAILED":
        reason += f" {earlier.reason}"
    verdict = "FLAT" if earlier.verdict == "WIN" else earlier.verdict
    return Judged(Decision(verdict, earlier.status, reason), proposal.candidate, repeats=earlier.iter)


def judge(proposal: Proposal, jobs: Jobs, executor: Executor, say: Callable[[str], None]) -> Judged:
    def row(config: Config, found: Evaluation) -> Swept:
        return Swept(config=config, status=found.status, reason=found.reason, speedups=found.speedups)

    def swept(candidate: Candidate, configs: list[Config]) -> list[Swept]:
        rows, tries = [], [jobs.configuration(frozen(candidate, config)) for config in configs]
        for config, found in zip(configs, in_turn(executor, tries), strict=True):
            rows.append(row(config, found))
            say(f"swept {len(rows)} of {len(tries)}: {spelled(config)}")
        return rows

    candidate, sweep = proposal.candidate, []
    if candidate is None:
        return Judged(Decision("FAILED", "compile_error", f"No candidate: {proposal.problem}"))
    if proposal.sweep:
        sweep = swept(candidate, proposal.sweep)
        candidate = frozen(candidate, tuner.best(sweep).config)  # and measured afresh: the best of many was lucky
    first = executor.evaluate(jobs.first(candidate))
    if proposal.tune and not sweep and any(each.ratio >= PROMISING for each in first.speedups.values()):
        own, most = config_of(candidate), jobs.settings.sweep
        others = [config for config in tuner.grid(candidate, most) if config != own][: max(most - 1, 0)]
        sweep = [row(own, first), *swept(candidate, others)] if others else []
        if sweep and (best := tuner.best(sweep).config) != own:
            tuned = executor.evaluate(jobs.first(frozen(candidate, best)))
            if tuned.status == "passed":  # a sweep checks little, and other knobs may be wrong on other sizes
                candidate, first = frozen(candidate, best), tuned
    evaluations, no_more_memory = [first], jobs.settings.no_more_memory
    if workloads := contended(first, no_more_memory):
        say("confirming")
        evaluations.append(second := executor.evaluate(jobs.second(candidate, workloads)))
        if confirmed(first, second, no_more_memory):
            say("clearing for promotion")
            evaluations.append(executor.evaluate(jobs.clearance(candidate)))
    return Judged(decide(*evaluations, no_more_memory=no_more_memory), candidate, evaluations, sweep)


def read_counters(context: Context, jobs: Jobs, executor: Executor) -> tuple[Counters | None, str | None]:
    """When progress is about to stall: Nsight Compute's counters for a champion, and its name."""
    if not (stalled := to_profile(context)):
        return None, None
    champion, point = stalled
    return executor.evaluate(jobs.counters(context.sources[champion.iter], point)).counters, champion.name
