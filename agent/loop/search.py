"""The loop: keep several proposals in flight, for the ops that have the most to gain, until a limit is reached."""

import contextlib
import dataclasses
import math
import queue
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from agent.history.record import Iteration
from agent.loop.limits import Budget, Limits
from agent.prompt.context import Context, Direction
from agent.prompt.direction import direct, since_win
from agent.prompt.standing import closeness, standing
from agent.proposers.base import Proposal, Proposer
from agent.proposers.tuner import Tuner
from agent.workspace import Workspace
from evaluator import InputError, Op


class Campaign(Protocol):
    op: Op
    workspace: Workspace

    def context(self, language: str | None = None) -> Context: ...
    def time_baselines(self) -> bool: ...
    def waiting(self, language: str | None) -> list[Proposal]: ...
    def paid_for(self) -> list[tuple[Path | None, Proposal]]: ...
    def keep(self, proposal: Proposal) -> Path | None: ...
    def run(self, proposal: Proposal, saved: Path | None = None) -> Iteration: ...


@dataclass(eq=False)
class Task:
    """One proposal, from the question to its iteration, on a thread of its own."""

    campaign: Campaign
    direction: Direction
    asking: bool = True
    outcome: Iteration | BaseException | None = None  # None: its op is finished


class Search:
    """Iterate over it for the iterations. `why` then says what ended it, and `account` what it gained and cost."""

    def __init__(
        self,
        campaigns: Sequence[Campaign],
        proposer: Proposer,
        limits: Limits,
        parallel: int = 1,
        language: str | None = None,
        hint: str = "",
    ) -> None:
        self.campaigns, self.proposer, self.limits = campaigns, proposer, limits
        self.parallel, self.language, self.hint = parallel, language, hint
        self.account = Budget(limits, campaigns[0].workspace.settings.prices)
        self.flights: list[Task] = []
        self.landed: queue.Queue[Task] = queue.Queue()
        self.ready: dict[Campaign, list[tuple[Path | None, Proposal]]] = {}  # paid for, and not yet judged
        self.contexts: dict[Campaign, Context] = {}
        self.without_win = Counter[Campaign]()
        self.finished: dict[Campaign, str] = {}
        self.broken: dict[str, InputError] = {}  # the ops that dropped out
        self.why = ""

    def __iter__(self) -> Iterator[Iteration]:
        """What is waiting comes first, and does not count; a reply that was paid for comes next, and does."""
        for campaign in self.campaigns:
            self.ready[campaign] = []
            with self.sparing_the_others(campaign):
                for proposal in campaign.waiting(self.language):
                    if self.account.seconds_left > 0:
                        self.account.note(campaign.op, iteration := campaign.run(proposal))
                        yield iteration
                self.ready[campaign] = campaign.paid_for()
        failure: BaseException | None = None
        while True:
            while not failure and len(self.flights) < self.parallel and self.take_off():
                pass
            if not (task := self.next_landing()):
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
        alone = len(self.campaigns) == 1
        each = "; ".join(why if alone else f"for {campaign.op.name}, {why}" for campaign, why in self.finished.items())
        self.why = (
            each
            if len(self.finished) == len(self.campaigns)
            else "; ".join(filter(None, [self.account.exhausted(0), each]))
        )

    @contextlib.contextmanager
    def sparing_the_others(self, campaign: Campaign) -> Iterator[None]:
        """Among several ops, one whose own files are at fault drops out, and the run goes on."""
        try:
            yield
        except InputError as error:
            if len(self.campaigns) == 1:
                raise
            self.ready[campaign], self.finished[campaign] = [], f"there was an error: {error}"
            self.broken[campaign.op.name] = error

    def next_landing(self) -> Task | None:
        """Once time is up, what is being judged is finished, and no reply is waited for."""
        while self.flights and (self.account.seconds_left > 0 or not all(each.asking for each in self.flights)):
            try:
                task = self.landed.get(timeout=0.2)
            except queue.Empty:
                continue
            self.flights.remove(task)
            self.contexts.pop(task.campaign, None)
            return task
        return None

    def take_off(self) -> bool:
        if self.account.exhausted(sum(task.asking for task in self.flights)):
            return False
        campaign = max(self.campaigns, key=self.claim)
        if self.claim(campaign) < 0:
            return False
        with self.sparing_the_others(campaign):
            if not (isinstance(self.proposer, Tuner) or self.context(campaign).baselines) and campaign.time_baselines():
                del self.contexts[campaign]
        if campaign in self.finished and not self.ready[campaign]:
            return True
        busy = tuple(task.direction for task in self.flights if task.campaign is campaign)
        context = dataclasses.replace(self.context(campaign), hint=self.hint, busy=busy)
        self.flights.append(task := Task(campaign, direct(context)))
        self.account.started += 1
        ready = self.ready[campaign].pop(0) if self.ready[campaign] else None
        threading.Thread(target=self.fly, args=(task, context, ready), daemon=True).start()
        return True

    def context(self, campaign: Campaign) -> Context:
        if campaign not in self.contexts:
            self.contexts[campaign] = campaign.context(self.language)
        return self.contexts[campaign]

    def claim(self, campaign: Campaign) -> float:
        """What is left to gain, shared among the attempts since its last win. Negative if it should not run now."""
        if self.ready[campaign]:
            return math.inf
        context, limits = self.context(campaign), self.limits
        busy, near = sum(task.campaign is campaign for task in self.flights), closeness(standing(context))
        if limits.roofline is not None and near >= limits.roofline:
            self.finished[campaign] = f"its kernels have {near:.0%} of the speed that the roofline allows"
        elif limits.patience is not None and self.without_win[campaign] >= limits.patience and not busy:
            self.finished[campaign] = f"{self.without_win[campaign]} iterations in a row won nothing"
        impatient = limits.patience is not None and self.without_win[campaign] + busy >= limits.patience
        if campaign in self.finished or impatient or (busy and isinstance(self.proposer, Tuner)):
            return -1
        return (1.01 - near) / (1 + busy + len(since_win(context)))

    def fly(self, task: Task, context: Context, ready: tuple[Path | None, Proposal] | None) -> None:
        campaign = task.campaign
        try:
            if not ready:
                proposals = self.proposer.propose(context)
                self.account.replies += [each.tokens for each in proposals if each.tokens]
                kept = [(campaign.keep(each), each) for each in proposals]
                ready = kept[0] if kept else None
                self.ready[campaign] += kept[1:]
            task.asking = False
            with self.sparing_the_others(campaign):
                task.outcome = campaign.run(ready[1], ready[0]) if ready else None
        except BaseException as error:  # raised again by the thread that iterates
            task.asking, task.outcome = False, error
        self.landed.put(task)
