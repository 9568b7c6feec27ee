"""One op's campaign: judge a proposal, log it, commit it, promote it."""

from collections.abc import Callable, Iterator
from pathlib import Path

from agent.history.changes import change
from agent.history.pages import commit_message
from agent.history.record import Iteration
from agent.history.routes import Kernel, Routes
from agent.history.store import History
from agent.judging.baselines import measured, over_best
from agent.judging.decide import Decision, loses_in_eager
from agent.judging.jobs import Jobs, replay
from agent.judging.knobs import config_of, family, spelled
from agent.library import promote
from agent.library.registrations import clash
from agent.library.routes import all_routes, current_routes
from agent.loop.gather import gather
from agent.loop.judge import Judged, judge, repeated, seen
from agent.loop.limits import Limits, cost
from agent.loop.search import Search
from agent.loop.waiting import contenders
from agent.prompt import context
from agent.prompt.context import Context
from agent.prompt.direction import direct, to_profile
from agent.proposers import tuner
from agent.proposers.base import Proposal, Proposer
from agent.vcs.commit import Committer
from agent.vcs.inbox import Inbox
from agent.workspace import Workspace
from evaluator import Executor, Op, is_faster


class Campaign:
    def __init__(self, workspace: Workspace, op: Op, executor: Executor, say: Callable[[str], None]) -> None:
        self.workspace, self.op, self.executor, self.say = workspace, op, executor, say
        self.history, self.committer = History(workspace, op.name), Committer(workspace.root)
        self.inbox = Inbox(self.committer.state, op.name)
        with self.committer.locked():
            promote.refuse_to_overwrite_edits(self.workspace, self.op.name)

    def iterate(self, proposer: Proposer, count: int, language: str | None = None) -> Iterator[Iteration]:
        """One proposal at a time. `Search` has the other limits, and runs several."""
        return iter(Search([self], proposer, Limits(iters=count), language=language))

    def context(self, language: str | None = None) -> Context:
        return gather(self.workspace, self.op, self.history, self.executor.machine(), language)

    def paid_for(self) -> list[tuple[Path | None, Proposal]]:
        with self.committer.locked():
            return [(path, Proposal.model_validate_json(text)) for path, text in self.inbox.abandoned()]

    def keep(self, proposal: Proposal) -> Path | None:
        """From here on, a reply survives the command."""
        if proposal.reply is None:
            return None
        with self.committer.lock():  # whatever state git is in
            return self.inbox.save(proposal.model_dump_json())

    def time_baselines(self) -> bool:
        """So that even the first prompt has their times, and torch.compile's code. False without a GPU."""
        machine = self.executor.machine()
        return bool(machine.gpu and measured(self.op, self.executor, machine))

    def waiting(self, language: str | None) -> list[Proposal]:
        """For a GPU: champions from a merge or an earlier spec, what was logged without a GPU, and starts."""
        machine = self.executor.machine()
        if not machine.gpu:
            return []
        iterations, promoted = self.history.entries(), all_routes(self.workspace, self.op.name).get(machine.arch)
        folders = {kernel.folder for kernel in promoted.kernels.values()} if promoted else set()
        here = [each for each in iterations if each.gpu and each.arch == machine.arch]
        again = [each for each in iterations if each.rerouted and each.folder in folders]
        timed_once = {each.source_hash for each in iterations if each.gpu}
        timed_once |= {each.parent_hash for each in iterations if each.gpu and each.swept}  # under other knobs
        again += [each for each in iterations if each.verdict == "UNTIMED" and each.source_hash not in timed_once]
        proposals = [
            Proposal(
                **each.model_dump(include={"author", "idea", "predicted_gain"}),
                candidate=self.history.candidate(each),
                parent=each.iter,
                parent_hash=each.source_hash,
                tune=each.verdict == "UNTIMED" and self.history.whole(each).reply is not None,
            )
            for each in again
        ]
        if not any(each.spec_hash == self.op.hash and each.verdict == "WIN" for each in here):
            proposals += [
                tuner.starting(each) for each in self.workspace.starts(self.op.name) if context.speaks(each, language)
            ]
        judged = {each.source_hash for each in here if each.spec_hash == self.op.hash}
        unjudged: dict[str, Proposal] = {}
        for each in proposals:
            if each.candidate and each.candidate.hash not in judged:
                unjudged.setdefault(each.candidate.hash, each)
        return contenders(self.history, machine.arch) + list(unjudged.values())

    def run(self, proposal: Proposal, saved: Path | None = None) -> Iteration:
        while True:
            jobs = self.jobs()
            judged = self.judge(proposal, jobs)
            iteration = self.describe(proposal, judged)
            with self.committer.locked():
                if judged.decision.verdict == "WIN" and (self.jobs().routes != jobs.routes or self.clash(judged)):
                    self.say("another command has promoted a kernel meanwhile; judging against that")
                    continue
                self.land(iteration, judged, jobs, saved)
            return iteration

    def answer(self, proposal: Proposal) -> Iteration:
        """For a proposal from outside, which is taken for the answer to the present prompt."""
        return self.run(proposal.answering(context := self.context(), direct(context)))

    def jobs(self) -> Jobs:
        routes = current_routes(self.workspace, self.op, self.executor.machine().arch)
        return Jobs(self.op, routes, self.history, self.workspace.settings)

    def judge(self, proposal: Proposal, jobs: Jobs) -> Judged:
        if earlier := seen(proposal, self.history, self.executor.machine(), jobs):
            return repeated(proposal, earlier)
        judged = judge(proposal, jobs, self.executor, self.say)
        if judged.decision.verdict == "WIN" and (reason := self.clash(judged)):
            judged.decision = Decision("FAILED", "rule_broken", reason)
        if judged.decision.verdict in ("FLAT", "LOST") and (stalled := to_profile(self.context())):
            champion, point = stalled
            source = self.history.candidate(champion)
            assert source
            found = self.executor.evaluate(jobs.job(source, [point], check=False, counters=True))
            judged.counters, judged.profiled = found.counters, champion.name
        return judged

    def clash(self, judged: Judged) -> str | None:
        return clash(self.workspace, judged.candidate) if judged.candidate else None

    def describe(self, proposal: Proposal, judged: Judged) -> Iteration:
        """The record, but for what depends on its number."""
        decision, candidate = judged.decision, judged.candidate
        parent = self.history.get(proposal.parent, proposal.parent_hash or "") if proposal.parent else None
        first, second, clearance, *_ = [*judged.evaluations, None, None, None]
        race_times = (
            measured(self.op, self.executor, first.machine, first.timer) if first and decision.timings else None
        )
        baselines, prices = race_times.times if race_times else {}, self.workspace.settings.prices
        is_first = not self.history.where(spec_hash=self.op.hash, has_baseline=True)
        chosen = (
            f" The best of {len(judged.sweep)} configurations was {spelled(config_of(candidate))}."
            if judged.sweep and candidate
            else ""
        )
        flags = loses_in_eager(decision.timings) if decision.verdict == "WIN" else []
        if first and first.weak_spec and not decision.timings:
            flags.append(f"Nothing can be promoted under this spec: {first.weak_spec}.")
        return Iteration(
            **proposal.model_dump(
                include={"author", "predicted_gain", "parent", "prompt", "reply", "tokens", "purpose", "settles"}
            ),
            cost=cost(proposal.tokens, prices),
            repeats=judged.repeats,
            parent_hash=parent.source_hash if parent else None,
            counters=judged.counters,
            profiled=judged.profiled,
            generated=race_times.generated if race_times and is_first else "",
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
        self.history.enter(iteration, reroutes=iteration.verdict == "WIN")
        if judged.evaluations and judged.evaluations[-1].rejected:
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
        self.committer.commit(files, commit_message(iteration), [saved] if saved else [])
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
