"""The judge's conversation with the runner of one job, which is started anew if a probe kills it."""

import contextlib
from dataclasses import dataclass
from typing import Any

import torch

from evaluator.judge.child import Child
from evaluator.judge.node import Node
from evaluator.shared.faults import Rejected, TooLarge
from evaluator.shared.inputs import Tensors, arguments
from evaluator.shared.messages import CANDIDATE
from evaluator.spec.candidate import Candidate
from evaluator.spec.cases import Case
from evaluator.spec.errors import MachineError
from evaluator.spec.records import BASELINE
from evaluator.spec.schema import Spec


@dataclass
class Outcome:
    """What one call left, as views of the mailbox that are good until the next call."""

    results: Tensors  # with the arguments that are written in place
    inputs: Tensors
    earlier: Tensors


class Session:
    """The judge's handle on the runner of one job."""

    def __init__(
        self, node: Node, seconds: float, memory_gb: float, compiling: bool = False, spec: Spec | None = None
    ) -> None:
        self.constants = spec.constants if spec else {}
        self.node, self.seconds, self.memory_gb, self.compiling = node, seconds, memory_gb, compiling
        self.mailbox = node.mailbox
        self.entrants: dict[str, Candidate] = {}
        self.launches = 0
        self.begin()

    def begin(self) -> None:
        """Returns at once: the runner makes its CUDA context while the candidate is being built."""
        node = self.node
        cache = [node.compile_cache()] if self.compiling else []
        self.child = Child(node.forks, "runner", self.seconds, self.memory_gb, cache, self.mailbox.descriptors)
        self.child.tell("start", machine=node.machine.model_dump(), compile_cache=str(cache[0]) if cache else None)
        self.ready = False
        self.opened: list[Any] | None = None

    def await_start(self) -> None:
        """A protection under which this system's GPU can't be used is given up, and the record shows that."""
        while not self.ready:
            try:
                self.child.answer(patience=300)
                if self.mailbox.gpu:
                    self.mailbox.lay_out([])
                    self.share_mailbox()
                self.ready = self.node.proven = True
            except (Rejected, MachineError, TooLarge) as error:
                self.child.end()
                if self.node.proven or isinstance(error, TooLarge) or not self.node.forks.wanted:
                    raise MachineError(f"a runner did not start: {error or 'the GPU has no memory free'}") from None
                self.node.forks.wanted.pop(0)
                self.begin()

    def load(self, name: str, entrant: Candidate) -> None:
        self.await_start()
        build = self.node.builds.of(entrant)
        places: dict[str, Any] = {"folder": str(build.sources), "entry": entrant.entry, "out": str(build.out)}
        self.child.ask("load", name=name, **places, constants={} if name == BASELINE else self.constants)
        self.entrants[name] = entrant

    def restart(self) -> None:
        self.child.end(wait=True)
        self.begin()
        self.load(CANDIDATE, self.entrants[CANDIDATE])

    def end(self) -> None:
        self.child.end()

    def vacate(self) -> None:
        """Leaves the card to another process, such as the sanitizer."""
        self.child.end(wait=True)
        self.node.free_memory()

    def share_mailbox(self) -> None:
        if self.mailbox.address and self.mailbox.address != self.opened:
            handle, size = self.opened = self.mailbox.address
            self.child.ask("open_mailbox", patience=120, handle=handle, size=size)
            self.mailbox.trim()

    def slots(self, *groups: Tensors) -> list[dict[str, Any]]:
        """Room in the mailbox for each group of tensors."""
        laid = iter(self.mailbox.lay_out([tensor for group in groups for tensor in group.values()]))
        self.share_mailbox()
        return [{name: next(laid) for name in group} for group in groups]

    def ask(self, what: str, **arguments: Any) -> Any:
        if self.mailbox.gpu:
            torch.cuda.synchronize()
            if torch.cuda.memory_reserved() > self.node.machine.memory_bytes / 2:
                torch.cuda.empty_cache()  # what float64 has left in this process's cache, the runner can't have
        return self.child.ask(what, **arguments)

    def views(self, slots: dict[str, Any]) -> Tensors:
        return {name: self.mailbox[slot] for name, slot in slots.items()}

    def call(
        self, spec: Spec, case: Case, tensors: Tensors, like: Tensors, how: str = "dense", recall: bool = False
    ) -> Outcome:
        """`like` gives the shapes of the results. With `recall`, the last call's results come back too."""
        fresh = {name: tensor for name, tensor in like.items() if name not in tensors}
        inputs, results, earlier = self.slots(tensors, fresh, fresh if recall else {})
        args = self.filled(spec, case, tensors, inputs)
        rules = {"returns": spec.returns, "allowed": spec.allow, "written": [name for name in like if name in tensors]}
        self.launches = self.ask("call", args=args, results=results, earlier=earlier, how=how, **rules)
        now = self.views(inputs)
        return Outcome(
            self.views(results) | {name: now[name] for name in like if name in now}, now, self.views(earlier)
        )

    def call_at_once(self, spec: Spec, case: Case, calls: list[tuple[Tensors, Tensors]], delay: float) -> list[Tensors]:
        """Each call, of its inputs and the shapes of its results, on a stream of its own."""
        groups = self.slots(*(group for call in calls for group in call))
        sent = []
        for (tensors, _), inputs, results in zip(calls, groups[::2], groups[1::2], strict=True):
            sent.append({"args": self.filled(spec, case, tensors, inputs), "results": results})
        self.ask("call_at_once", calls=sent, returns=spec.returns, delay=delay)
        return list(map(self.views, groups[1::2]))

    def call_behind_writer(self, spec: Spec, case: Case, tensors: Tensors, like: Tensors) -> Tensors:
        """A call that starts while another kernel has yet to write its inputs."""
        inputs, results = self.slots(tensors, like)
        args = self.filled(spec, case, tensors, inputs)
        self.ask("call_behind_writer", args=args, results=results, returns=spec.returns)
        return self.views(results)

    def has_backward(self, spec: Spec, case: Case, tensors: Tensors) -> bool:
        args = self.filled(spec, case, tensors, *self.slots(tensors))
        return self.ask("has_backward", args=args, wanted=spec.gradients, returns=spec.returns)

    def filled(self, spec: Spec, case: Case, tensors: Tensors, slots: dict[str, Any]) -> dict[str, Any]:
        """A call's arguments by name, with its tensors in these slots."""
        for name, slot in slots.items():
            self.mailbox[slot].copy_(tensors[name])
            slot["strides"] = None if tensors[name].is_contiguous() else tensors[name].stride()
        return dict(zip(spec.args, arguments(spec, case, slots), strict=True))

    def release_memory(self) -> None:
        if self.mailbox.gpu:
            torch.cuda.empty_cache()
            with contextlib.suppress(Rejected):
                self.ask("empty_cache")
