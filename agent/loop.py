"""The loop: propose, judge, decide, log, commit, promote."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from agent import logbook, promote
from agent.baselines import baseline_times, over_best
from agent.changes import change
from agent.commit import Committer
from agent.context import gather
from agent.decide import Decision, confirmed, contended, decide, loses_in_eager
from agent.history import History
from agent.inbox import Inbox
from agent.jobs import Jobs, in_turn, replay
from agent.knobs import family, frozen, spelled
from agent.proposers import tuner
from agent.proposers.base import Proposal, Proposer
from agent.record import Iteration, Swept
from agent.routes import Kernel, Routes, all_routes, current_routes
from agent.workspace import Workspace
from evaluator import Candidate, Evaluation, Executor, Op, is_faster


@dataclass
class Judged:
    decision: Decision
    candidate: Candidate | None = None
    evaluations: list[Evaluation] = field(default_factory=list)  # the first, the confirmation, the clearance
    sweep: list[Swept] = field(default_factory=list)


class Campaign:
    def __init__(self, workspace: Workspace, op: Op, executor: Executor, say: Callable[[str], None]) -> None:
        self.workspace, self.op, self.executor, self.say = workspace, op, executor, say
        self.history, self.committer = History(workspace, op.name), Committer(workspace.root)
        self.inbox = Inbox(self.committer.state, op.name)
        with self.committer.locked():
            promote.refuse_to_overwrite_edits(self.workspace, self.op.name)

    def iterate(self, proposer: Proposer, count: int, language: str | None = None) -> Iterator[Iteration]:
        """What is waiting comes first, and does not count; a reply that was paid for comes next, and does."""
        for proposal in self.waiting(language):
            yield self.run(proposal)
        with self.committer.locked():
            queue: list[tuple[Path | None, Proposal]] = [*self.inbox.abandoned()]
        for _ in range(count):
            if not queue:
                self.say("proposing")
                context = gather(self.workspace, self.op, self.history, self.executor.machine(), language)
                proposals = proposer.propose(context)
                with self.committer.locked():
                    queue = [(self.inbox.save(each) if each.reply is not None else None, each) for each in proposals]
            if not queue:
                return
            saved, proposal = queue.pop(0)
            yield self.run(proposal, saved)

    def waiting(self, language: str | None) -> list[Proposal]:
        """For a GPU: champions of an earlier spec, starting candidates, and what was logged without a GPU."""
        machine = self.executor.machine()
        if not machine.gpu:
            return []
        iterations, promoted = self.history.all(), all_routes(self.workspace, self.op.name).get(machine.arch)
        here = [each for each in iterations if each.gpu and each.arch == machine.arch]
        again = [each for each in iterations if promoted and each.name in promoted.kernels]
        timed_once = {each.source_hash for each in iterations if each.gpu}
        again += [each for each in iterations if each.verdict == "UNTIMED" and each.source_hash not in timed_once]
        proposals = [
            Proposal(
                **each.model_dump(include={"author", "idea", "predicted_gain"}),
                candidate=self.history.candidate(each),
                parent=each.iter,
            )
            for each in again
        ]
        if not any(each.spec_hash == self.op.hash and each.verdict == "WIN" for each in here):
            proposals += [
                tuner.starting(each) for each in self.workspace.starts(self.op.name) if tuner.speaks(each, language)
            ]
        judged = {each.source_hash for each in here if each.spec_hash == self.op.hash}
        unjudged: dict[str, Proposal] = {}
        for each in proposals:
            if each.candidate and each.candidate.hash not in judged:
                unjudged.setdefault(each.candidate.hash, each)
        return list(unjudged.values())

    def run(self, proposal: Proposal, saved: Path | None = None) -> Iteration:
        while True:
            jobs = self.jobs()
            judged = self.judge(proposal, jobs)
            iteration = self.describe(proposal, judged)
            with self.committer.locked():
                if judged.decision.verdict == "WIN" and self.jobs().routes != jobs.routes:
                    self.say("another command has promoted a kernel meanwhile; judging against that")
                    continue
                self.land(iteration, judged, jobs, saved)
            return iteration

    def jobs(self) -> Jobs:
        routes = current_routes(self.workspace, self.op, self.executor.machine().arch)
        return Jobs(self.op, routes, self.history, self.workspace.settings)

    def judge(self, proposal: Proposal, jobs: Jobs) -> Judged:
        candidate, sweep = proposal.candidate, []
        if candidate is None:
            return Judged(Decision("FAILED", "compile_error", f"No candidate: {proposal.problem}"))
        if proposal.sweep:
            tries = [jobs.first(frozen(candidate, config), check=False) for config in proposal.sweep]
            for config, found in zip(proposal.sweep, in_turn(self.executor, tries), strict=True):
                sweep.append(Swept(config=config, status=found.status, reason=found.reason, speedups=found.speedups))
                self.say(f"swept {len(sweep)} of {len(tries)}: {spelled(config)}")
            candidate = frozen(candidate, tuner.best(sweep).config)  # and measured afresh: the best of many was lucky
        evaluations = [first := self.executor.evaluate(jobs.first(candidate))]
        if workloads := contended(first):
            self.say("confirming")
            evaluations.append(second := self.executor.evaluate(jobs.second(candidate, workloads)))
            if confirmed(first, second):
                self.say("clearing for promotion")
                evaluations.append(self.executor.evaluate(jobs.clearance(candidate)))
        return Judged(decide(*evaluations), candidate, evaluations, sweep)

    def describe(self, proposal: Proposal, judged: Judged) -> Iteration:
        """The record, but for what depends on its number."""
        decision, candidate = judged.decision, judged.candidate
        parent = self.history.get(proposal.parent) if proposal.parent else None
        first, second, clearance, *_ = [*judged.evaluations, None, None, None]
        baselines = baseline_times(self.op, self.executor, first) if first and decision.timings else {}
        chosen = (
            f" The best of {len(judged.sweep)} configurations was {spelled(tuner.best(judged.sweep).config)}."
            if judged.sweep
            else ""
        )
        flags = loses_in_eager(decision.timings) if decision.verdict == "WIN" else []
        if first and first.weak_spec and not decision.timings:
            flags.append(f"Nothing can be promoted under this spec: {first.weak_spec}.")
        return Iteration(
            **proposal.model_dump(include={"author", "predicted_gain", "parent", "prompt", "reply", "tokens"}),
            evaluation=first,
            confirmation=second,
            clearance=clearance,
            op=self.op.name,
            iter=0,
            verdict=decision.verdict,
            status=decision.status,
            reason=decision.reason,
            idea=proposal.idea + chosen,
            change=change(self.history.candidate(parent), candidate, parent.name) if parent else "",
            spec_hash=self.op.hash,
            arch=self.executor.machine().arch,
            source_hash=candidate.hash if candidate else None,
            entry=candidate.entry if candidate else None,
            language=candidate.language if candidate else None,
            family=family(candidate) if candidate else None,
            objective=self.workspace.settings.objective,
            speedup=decision.speedup,
            over=decision.over,
            over_baseline=over_best(decision.timings, baselines),
            roofline=max((round(timing.roofline, 3) for timing in decision.timings), default=None),
            taken=decision.taken,
            limits=clearance.limits if clearance else [],
            flags=flags,
            baselines=baselines,
            sweep=judged.sweep,
        )

    def land(self, iteration: Iteration, judged: Judged, jobs: Jobs, saved: Path | None) -> None:
        iteration.iter = self.history.next_number()
        if iteration.verdict == "FAILED" and judged.evaluations:
            path = f"candidates/{self.op.name}/{iteration.folder}"
            iteration.reason += "\n" + replay(
                self.op.name, path, judged.evaluations[-1].seed, sanitize=bool(iteration.clearance)
            )
        kernels: dict[str, str | None] = {}
        if iteration.verdict == "WIN" and judged.candidate:
            promote.refuse_to_overwrite_edits(self.workspace, self.op.name)
            iteration.routes = rerouted(jobs, iteration)
            archs = all_routes(self.workspace, self.op.name) | {iteration.arch: iteration.routes}
            kernels = promote.promotion(self.workspace, self.op, archs, {iteration.folder: judged.candidate})
        files = self.history.files(iteration, judged.candidate, kernels)
        self.committer.commit(files, logbook.commit_message(iteration), [saved] if saved else [])
        if saved:
            self.inbox.release(saved)


def rerouted(jobs: Jobs, win: Iteration) -> Routes:
    """It takes the workloads that it won, and the half-way points beside them where it is not the slower."""
    assert win.confirmation and win.clearance and win.entry and win.source_hash
    spec, speedups = jobs.op.spec, win.confirmation.speedups
    lost = [spec.label(point) for point in spec.points if spec.label(point) not in win.taken]
    borders = jobs.beside(lost)
    halves = [half for half in jobs.beside(win.taken) if spec.label(half) in speedups]
    ours = [
        half
        for half in halves
        if (is_faster(speedups[spec.label(half)]) if half in borders else speedups[spec.label(half)].high >= 1)
    ]
    guards = [*win.clearance.limits, *win.clearance.unprobed]
    kernel = Kernel(iter=win.iter, folder=win.folder, entry=win.entry, source_hash=win.source_hash, guards=guards)
    taken = [point for point in spec.points if spec.label(point) in win.taken] + ours
    routes = jobs.routes.taken(spec, kernel, taken, [half for half in halves if half not in ours])
    return routes.model_copy(update={"dense_results": win.clearance.dense_results})
