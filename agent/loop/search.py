"""Keeps several turns of the loop under way, for the ops that have the most to gain, until a limit is reached."""

import contextlib
import dataclasses
import math
import queue
import threading
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from agent.history.record import Iteration
from agent.loop.limits import Budget, Limits
from agent.prompt.context import Context, Direction
from agent.prompt.direction import direct, since_win
from agent.prompt.standing import closeness, standing
from agent.proposers.activity import CURRENT, Activity, current
from agent.proposers.base import Proposal, Proposer
from agent.proposers.tuner import Tuner
from agent.vcs.repo import Blocked
from agent.workspace import Workspace
from evaluator import InputError, Op


class Pending(NamedTuple):
    """A proposal that is yet to be judged, and the file that keeps its reply meanwhile."""

    saved: Path | None
    proposal: Proposal


class Campaign(Protocol):
    """What a search needs of an op's campaign."""

    op: Op
    workspace: Workspace

    def context(self, language: str | None = None) -> Context: ...
    def time_baselines(self) -> bool: ...
    def waiting(self, language: str | None) -> list[Proposal]: ...
    def paid_for(self) -> list[Pending]: ...
    def keep(self, proposal: Proposal) -> Path | None: ...
    def ask(self, proposer: Proposer, context: Context) -> list[Pending]: ...
    def step(self, ask: Callable[[], Pending | None]) -> Iteration | None: ...
    def run(self, proposal: Proposal, saved: Path | None = None) -> Iteration: ...


@dataclass(eq=False)
class Task:
    """One turn of the loop, on a thread of its own."""

    campaign: Campaign
    direction: Direction
    activity: Activity
    asking: bool = True
    outcome: Iteration | BaseException | None = None  # None: its op is finished


class Search:
    """A run over one op or several. Iterate over it for the iterations.

    `why` then says what ended it, and `account` what it gained and cost.
    """

    def __init__(
        self,
        campaigns: Sequence[Campaign],
        proposer: Proposer,
        limits: Limits,
        parallel: int = 1,
        language: str | None = None,
        hint: str = "",
        shares: Mapping[str, float] | None = None,
    ) -> None:
        self.shares = shares or {}  # by op, its part of a model's time; without them all ops count alike
        self.campaigns, self.proposer, self.limits = campaigns, proposer, limits
        self.parallel, self.language, self.hint = parallel, language, hint
        self.account = Budget(limits, campaigns[0].workspace.settings.prices)
        self.tasks: list[Task] = []
        self.judging: Activity | None = None  # of a waiting candidate
        self.done: queue.Queue[Task] = queue.Queue()
        self.ready: dict[Campaign, list[Pending]] = {campaign: [] for campaign in campaigns}  # paid for, not yet judged
        self.contexts: dict[Campaign, Context] = {}
        self.without_win = Counter[Campaign]()
        self.finished: dict[Campaign, str] = {}
        self.broken: dict[str, InputError] = {}  # the ops that dropped out
        self.why = ""

    def __iter__(self) -> Generator[Iteration, None, None]:
        yield from self.judge_waiting()
        try:
            yield from self.take_turns()
        finally:
            self.account.unfinished += filter(None, (task.activity.tokens for task in self.tasks if task.asking))

    def in_flight(self) -> list[Activity]:
        return [each for each in (self.judging, *(task.activity for task in self.tasks)) if each]

    def take_turns(self) -> Iterator[Iteration]:
        failure: BaseException | None = None
        while True:
            while not failure and len(self.tasks) < self.parallel and self.start_task():
                pass
            if not (task := self.next_finished()):
                break
            if isinstance(task.outcome, Iteration):
                self.account.note(task.campaign.op, task.outcome)
                won = task.outcome.verdict == "WIN"
                self.without_win[task.campaign] = 0 if won else self.without_win[task.campaign] + 1
                yield task.outcome
            elif task.outcome is None:
                self.account.started -= 1
                self.finished.setdefault(task.campaign, "nothing is left to try")
            else:
                failure = failure or task.outcome  # the replies on their way are judged first
        if failure:
            raise failure
        self.why = self.ending()

    def judge_waiting(self) -> Iterator[Iteration]:
        """What is waiting comes first, and does not count; a reply that was paid for comes next, and does."""
        for place, campaign in enumerate(self.campaigns, 1):
            name = campaign.op.name + (f", op {place} of {len(self.campaigns)}" if len(self.campaigns) > 1 else "")
            with self.dropping_on_error(campaign):
                proposals = campaign.waiting(self.language) if self.account.seconds_left > 0 else []
                for number, proposal in enumerate(proposals, 1):
                    if self.account.seconds_left > 0:
                        with self.showing(f"{name}, candidate {number} of {len(proposals)}"):
                            self.account.note(campaign.op, iteration := campaign.run(proposal))
                        yield iteration
                self.ready[campaign] = campaign.paid_for()

    @contextlib.contextmanager
    def showing(self, name: str) -> Iterator[None]:
        self.judging = Activity(name)
        token = CURRENT.set(self.judging)
        try:
            yield
        finally:
            CURRENT.reset(token)
            self.judging = None

    def ending(self) -> str:
        alone = len(self.campaigns) == 1
        reasons = [why if alone else f"for {campaign.op.name}, {why}" for campaign, why in self.finished.items()]
        limit = self.account.exhausted(0) if len(self.finished) < len(self.campaigns) else None
        return "; ".join(filter(None, [limit, *reasons]))

    @contextlib.contextmanager
    def dropping_on_error(self, campaign: Campaign) -> Iterator[None]:
        """Among several ops, one whose own files are at fault drops out, and the run goes on."""
        try:
            yield
        except InputError as error:
            if len(self.campaigns) == 1 or isinstance(error, Blocked):
                raise
            self.ready[campaign], self.finished[campaign] = [], f"there was an error: {error}"
            self.broken[campaign.op.name] = error

    def next_finished(self) -> Task | None:
        """Once time is up, what is being judged is finished, and no reply is waited for."""
        while self.tasks and (self.account.seconds_left > 0 or not all(each.asking for each in self.tasks)):
            try:
                task = self.done.get(timeout=0.2)
            except queue.Empty:
                continue
            self.tasks.remove(task)
            self.contexts.pop(task.campaign, None)
            return task
        return None

    def start_task(self) -> bool:
        """False if no op should get another now."""
        if self.account.exhausted(sum(task.asking for task in self.tasks)):
            return False
        priorities = {}
        for campaign in (each for each in self.campaigns if each.op.name not in self.broken):
            with self.dropping_on_error(campaign):
                priorities[campaign] = self.priority(campaign)
        if max(priorities.values(), default=-1) < 0:
            return False
        campaign = max(priorities, key=priorities.__getitem__)
        with self.dropping_on_error(campaign):
            if not (isinstance(self.proposer, Tuner) or self.context(campaign).baselines) and campaign.time_baselines():
                del self.contexts[campaign]
            busy = tuple(task.direction for task in self.tasks if task.campaign is campaign)
            context = dataclasses.replace(self.context(campaign), hint=self.hint, busy=busy)
            self.account.started += 1
            activity = Activity(f"{campaign.op.name}, proposal {self.account.started}")
            self.tasks.append(task := Task(campaign, direct(context), activity))
            ready = self.ready[campaign].pop(0) if self.ready[campaign] else None
            threading.Thread(target=self.work, args=(task, context, ready), daemon=True).start()
        return True

    def context(self, campaign: Campaign) -> Context:
        if campaign not in self.contexts:
            self.contexts[campaign] = campaign.context(self.language)
        return self.contexts[campaign]

    def priority(self, campaign: Campaign) -> float:
        """What is left to gain, shared among the attempts since its last win. Negative if it should not run now."""
        if self.ready[campaign]:
            return math.inf
        context, limits, without_win = self.context(campaign), self.limits, self.without_win[campaign]
        busy, near = sum(task.campaign is campaign for task in self.tasks), closeness(standing(context))
        if limits.roofline is not None and near >= limits.roofline:
            self.finished[campaign] = f"its kernels have {near:.0%} of the speed that the roofline allows"
        elif limits.patience is not None and without_win >= limits.patience and not busy:
            self.finished[campaign] = f"{without_win} iterations in a row won nothing"
        impatient = limits.patience is not None and without_win + busy >= limits.patience
        if campaign in self.finished or impatient or (busy and isinstance(self.proposer, Tuner)):
            return -1
        return self.shares.get(campaign.op.name, 1) * (1.01 - near) / (1 + busy + len(since_win(context)))

    def work(self, task: Task, context: Context, ready: Pending | None) -> None:
        def ask() -> Pending | None:
            pending = ready or self.ask(task.campaign, context)
            task.asking, task.activity.doing = False, "waiting to be judged"
            return pending

        CURRENT.set(task.activity)
        try:
            with self.dropping_on_error(task.campaign):
                task.outcome = task.campaign.step(ask)
        except BaseException as error:  # raised again by the thread that iterates
            task.outcome = error
        task.asking = False
        self.done.put(task)

    def ask(self, campaign: Campaign, context: Context) -> Pending | None:
        """The proposer's first answer. Any others are judged next."""
        try:
            answers = campaign.ask(self.proposer, context)
        except Exception:
            self.account.unfinished += filter(None, [current().tokens])
            raise
        self.account.replies += [each.proposal.tokens for each in answers if each.proposal.tokens]
        self.ready[campaign] += answers[1:]
        return answers[0] if answers else None
