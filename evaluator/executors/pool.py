"""An executor over several cards of one type. A job runs whole on one card, and again on another if that is lost."""

import contextlib
import queue
import re
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from evaluator.executors.base import JudgeClient
from evaluator.spec.errors import InputError, Lost, MachineError
from evaluator.spec.records import Job, Machine

ATTEMPTS = 3
PATIENCE_SECONDS = 300  # for a worker to come, when none is left
KILLED = re.compile(r"the process ended on signal (9|15) ")


class Worker(Protocol):
    """One card's evaluator, here or on another machine."""

    def send(self, what: str, about: Any) -> Any: ...

    def close(self) -> None: ...


Start = Callable[[], Worker]  # returns at once; the worker's first answer takes the time


class WorkerGroup:
    """Workers that take one question at a time. One that is lost is replaced, if another can be started."""

    def __init__(self, say: Callable[[str], None], fits: Callable[[Machine], bool] = lambda machine: True) -> None:
        self.say, self.fits = say, fits
        self.free: queue.Queue[tuple[Worker, Start]] = queue.Queue()
        self.started: list[Worker] = []
        self.size, self.closed = 0, False
        self.counting = threading.Lock()

    def enlist(self, worker: Worker, start: Start) -> None:
        with self.counting:
            self.size += 1
        self.free.put((worker, start))

    def recruit(self, start: Start) -> None:
        """In the background, since a cluster may have no room until a node comes back."""

        def join() -> None:
            with contextlib.suppress(MachineError):
                self.started.append(worker := start())
                if self.fits(Machine.model_validate(worker.send("machine", None))):
                    self.enlist(worker, start)

        if not self.closed:
            threading.Thread(target=join, daemon=True).start()

    def take(self) -> tuple[Worker, Start]:
        vacant = 0
        while vacant < PATIENCE_SECONDS and not self.closed:
            with contextlib.suppress(queue.Empty):
                return self.free.get(timeout=1)
            vacant = 0 if self.size else vacant + 1
        raise MachineError(f"every worker is lost, and none has come back in {PATIENCE_SECONDS} s")

    def ask(self, *questions: tuple[str, Any], attempts: int = ATTEMPTS) -> Any:
        """All go to one worker. Returns the answer to the last."""
        while True:
            worker, start = self.take()
            try:
                answers = [worker.send(*question) for question in questions]
            except Lost as lost:
                with self.counting:
                    self.size -= 1
                worker.close()
                self.recruit(start)
                if not (attempts := attempts - 1) or self.closed:
                    raise
                self.say(f"a worker was lost, so its job goes to another: {str(lost)[:120]}")
                continue
            except BaseException:
                self.free.put((worker, start))
                raise
            self.free.put((worker, start))
            return answers[-1]

    def close(self) -> None:
        self.closed = True
        for worker in self.started:
            worker.close()


def card_name(machine: Machine) -> str:
    return machine.gpu or "no GPU"


class Pool(JudgeClient):
    """An executor over several cards.

    Of differing cards it uses those whose name holds `gpu`, or else the commonest. `builders` compile for them.
    """

    def __init__(
        self,
        cards: Sequence[Start],
        builders: Sequence[Start] = (),
        say: Callable[[str], None] = lambda text: None,
        gpu: str | None = None,
    ) -> None:
        self.judges, self.builders = WorkerGroup(say, lambda machine: self.is_ours(machine)), WorkerGroup(say)
        self.judges.started = [start() for start in cards]
        for start in builders:
            self.builders.recruit(start)
        try:
            self.choose(list(zip(self.judges.started, cards, strict=True)), gpu, say)
        except BaseException:
            self.close()
            raise

    def choose(self, started: list[tuple[Worker, Start]], gpu: str | None, say: Callable[[str], None]) -> None:
        found, failure = [], None
        for worker, start in started:
            try:
                found.append((Machine.model_validate(worker.send("machine", None)), worker, start))
            except MachineError as error:
                say(f"a card is left out: {(failure := error)}")
        names = Counter(card_name(machine) for machine, *_ in found)
        wanted = [name for name, _ in names.most_common() if (gpu or "").lower() in name.lower()]
        if not wanted:
            raise (
                failure
                if failure and not names
                else InputError(f"no card is named {gpu!r}; there are {', '.join(names)}")
            )
        self.known = next(machine for machine, *_ in found if card_name(machine) == wanted[0])
        for machine, worker, start in found:
            if self.is_ours(machine):
                self.judges.enlist(worker, start)
            else:
                worker.close()
        self.cards = self.judges.size
        if self.cards < len(found):
            say(f"using {self.cards} of {len(found)} cards: {wanted[0]}, all alike. --gpu names another type")

    def is_ours(self, machine: Machine) -> bool:
        return self.known is not None and (machine.gpu, machine.versions) == (self.known.gpu, self.known.versions)

    def prepare(self, job: Job) -> None:
        """Nobody knows yet which card will get it."""

    def send(self, what: str, about: Any) -> Any:
        if what != "evaluate":
            return self.judges.ask((what, about))
        questions = [(what, about)]
        with contextlib.suppress(MachineError):  # the card's machine can build it too
            if self.builders.size:
                order = {"job": about, "machine": self.machine().model_dump()}
                questions.insert(0, ("receive", self.builders.ask(("build", order), attempts=1)))
        answer = self.judges.ask(*questions)
        # A node that is going down kills a candidate's process before we hear of it.
        return self.judges.ask(*questions) if KILLED.match(answer["reason"]) else answer

    def close(self) -> None:
        self.judges.close()
        self.builders.close()
