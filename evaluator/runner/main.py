"""The process that runs a candidate. It sees inputs and returns results; it never sees what is expected."""

import contextlib
import functools
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from evaluator.languages import LANGUAGES
from evaluator.languages.triton import is_own
from evaluator.runner import conduct, fences, interpreter, late_writer
from evaluator.runner.timed_calls import TimedCalls
from evaluator.runner.timer import CYCLES_A_MICROSECOND
from evaluator.runtime.load import load
from evaluator.runtime.prepared import Prepared
from evaluator.runtime.results import as_list
from evaluator.shared import backward, build_cache, fake_gpu
from evaluator.shared.faults import Rejected, blamed
from evaluator.shared.layouts import fill, laid_out
from evaluator.shared.mailbox import Opened, Slot
from evaluator.shared.messages import CANDIDATE, NO_LAUNCH, CallTime, TimedCall
from evaluator.spec.records import Machine

GATE_MICROSECONDS = 1500  # for the host to queue two calls


@dataclass
class Entrant:
    """An implementation that the runner has loaded: the candidate, a champion or a rival."""

    run: Callable[..., Any]
    folder: Path
    constants: dict[str, int]  # the arguments that it may prepare, with their places
    first_call: float | None = None  # microseconds

    def packed(self, args: Sequence[Any]) -> list[torch.Tensor]:
        """What its `prepare` makes of these weights, which is done now if it has not been."""
        if not isinstance(self.run, Prepared):
            return []
        weights = {name: args[at] for name, at in self.constants.items()}
        versions = {name: weight._version for name, weight in weights.items() if weight is not None}
        found = self.run.find([*weights.values()])
        if changed := [name for name, version in versions.items() if weights[name]._version != version]:
            raise Rejected("rule_broken", f"the input {changed[0]} was changed by prepare; pack a copy of it")
        return found.tensors if found else []


class Runner:
    """A runner's process. Each public method answers one of the judge's messages."""

    def __init__(self, shared_memory: int | None = None) -> None:
        self.gpu = shared_memory is None
        self.device = torch.device("cuda", 0) if self.gpu else torch.device("cpu")
        self.mailbox = Opened(shared_memory)
        self.entrants: dict[str, Entrant] = {}
        self.snapshot: conduct.Snapshot | None = None
        self.own: set[str] = set()  # names of the kernels that the entrants brought along
        self.launches = 0  # in the interpreter
        self.on_indices = False  # whether the candidate has had PyTorch work on index tensors
        self.inputs: dict[str, fences.Fenced] = {}
        self.results: dict[str, torch.Tensor] = {}

    def start(self, machine: dict[str, Any], compile_cache: str | None = None) -> None:
        if compile_cache:
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ["HOME"] = compile_cache
        build_cache.use(Path(compile_cache or Path.cwd()) / "triton")
        if not self.gpu:
            fake_gpu.fake_gpu_queries(Machine.model_validate(machine))
            interpreter.install(self.count_launch)
            return
        torch.cuda.set_stream(
            torch.cuda.Stream()
        )  # on the default stream, a launch that ignores the caller's would pass
        for language in LANGUAGES.values():
            language.report_kernels(self.own.add)
        self.timed = TimedCalls(self.mailbox)
        self.streams = [torch.cuda.Stream(), torch.cuda.Stream()]
        if not compile_cache:  # rivals' host times are taken before CUPTI attaches, which slows every launch
            self.rehearse()

    def rehearse(self) -> None:
        """CUDA loads each of PyTorch's kernels at its first launch. Do that now, while the candidate is being built."""
        self.timer()
        for dtype in (torch.bfloat16, torch.float16, torch.float32):
            with conduct.Watch(Path.cwd(), [], self.device).watching():
                values = torch.zeros(3, 3, dtype=dtype, device=self.device)
            fences.first_breach([fences.placed("", values, layout) for layout in ("dense", "transposed")])

    def timer(self) -> str | None:
        return self.timed.timer.name if self.gpu else None

    def count_launch(self, kernel: Any) -> None:
        self.launches += is_own(kernel)

    def open_mailbox(self, handle: str, size: int) -> None:
        self.mailbox.open(handle, size)

    def load(self, name: str, folder: str, entry: str, out: str, constants: dict[str, int]) -> None:
        if name == CANDIDATE:
            self.snapshot = conduct.Snapshot()
        build_cache.LayeredCache.layers.insert(
            len(build_cache.LayeredCache.layers) if name == CANDIDATE else 0, Path(out)
        )
        with blamed(Path(folder), self.gpu, loading=True):
            run = load(Path(folder), entry, Path(out), [*constants.values()])
        self.entrants[name] = Entrant(run, Path(folder), constants)
        self.settle()

    def settle(self) -> None:
        """Ends every turn: the judge reads the mailbox next."""
        if self.snapshot:
            self.snapshot.check()
        if self.gpu:
            torch.cuda.synchronize()

    def invoke(self, name: str, *args: Any) -> Any:
        entrant, start = self.entrants[name], time.perf_counter()
        with blamed(entrant.folder, self.gpu):
            result = entrant.run(*args)
        entrant.first_call = entrant.first_call or (time.perf_counter() - start) * 1e6
        return result

    def call(
        self,
        args: dict[str, Any],
        results: dict[str, Slot],
        earlier: dict[str, Slot],
        returns: list[str],
        allowed: list[str],
        how: str,
        written: Sequence[str] = (),
    ) -> int:
        """One watched call. `how` is a layout or "inference", for new inputs; "again" and "graph" keep the last ones.

        Sends back the results, the inputs as they are now, and the last call's results as they are now.
        Returns the number of launches in the interpreter so far.
        """
        slots = {name: arg for name, arg in args.items() if isinstance(arg, dict)}
        kept, candidate = self.results if earlier else {}, self.entrants[CANDIDATE]
        inference = torch.inference_mode if how == "inference" else contextlib.nullcontext
        if how not in ("again", "graph"):
            self.inputs, self.results = {}, {}
            for name, slot in slots.items():
                with contextlib.nullcontext() if name in candidate.constants else inference():
                    self.inputs[name] = fences.placed(name, self.mailbox[slot], how, slot["strides"])
        tensors = {name: each.tensor for name, each in self.inputs.items()}
        values = [tensors.get(name, arg) for name, arg in args.items()]
        # Integer vectors are indices only where no result is such a vector: else they may be the op's very data.
        outputs = [*results.values(), *(slots[name] for name in written)]
        has_other_data = all(
            getattr(torch, each["dtype"]) not in conduct.INDICES or len(each["shape"]) > 1 for each in outputs
        )
        watch = conduct.Watch(candidate.folder, allowed, self.device, has_other_data)
        if how == "graph":
            returned = self.replay(values, slots, returns)
        else:
            self.refill(slots if how == "again" else {})
            with blamed(candidate.folder, self.gpu):
                packed = candidate.packed(values)
            with conduct.only_reading(packed), inference(), watch.watching():
                returned = as_list(self.invoke(CANDIDATE, *values), returns)
        self.settle()
        self.on_indices |= watch.on_indices
        if watch.arithmetic:
            raise Rejected("rule_broken", watch.arithmetic + ("" if self.gpu or self.launches else NO_LAUNCH))
        returned = conduct.without_lent_memory(returned, returns, tensors)
        conduct.check_results(returned, returns, tensors, results | slots)
        if breach := fences.first_breach([*self.inputs.values(), *watch.allocations]):
            raise Rejected("rule_broken", breach)
        self.results = {name: result for name, result in zip(returns, returned, strict=True) if name not in tensors}
        for sent, places in [(self.results, results), (tensors, slots), (kept, earlier)]:
            for name, slot in places.items():
                self.mailbox[slot].copy_(sent[name].detach())
        if how in ("spaced", "padded") and (
            spoilt := [name for name, each in self.inputs.items() if each.wrote_between()]
        ):
            raise Rejected("rule_broken", f"a kernel wrote between the elements of {spoilt[0]}")
        self.settle()
        return self.launches

    def refill(self, slots: dict[str, Slot]) -> None:
        """New values in the same tensors, as another kernel would leave them: with no sign that PyTorch can see.

        A constant weight is promised to change only with such a sign.
        """
        for name, slot in slots.items():
            tensor = self.inputs[name].tensor
            fill(tensor if name in self.entrants[CANDIDATE].constants else tensor.data, self.mailbox[slot])

    def replay(self, values: list[Any], slots: dict[str, Slot], returns: list[str]) -> list[Any]:
        graph = torch.cuda.CUDAGraph()
        with blamed(self.entrants[CANDIDATE].folder):
            graph.capture_begin()
            returned = as_list(self.invoke(CANDIDATE, *values), returns)
            graph.capture_end()
            for _ in range(2):  # the second replay shows state that the first left behind
                for result in returned:
                    result.zero_()
                self.refill(slots)
                graph.replay()
            torch.cuda.synchronize()
        return returned

    def copies(self, args: dict[str, Any]) -> dict[str, Any]:
        return {
            name: laid_out(self.mailbox[arg], arg["strides"]) if isinstance(arg, dict) else arg
            for name, arg in args.items()
        }

    def has_backward(self, args: dict[str, Any], wanted: list[str], returns: list[str]) -> bool:
        """One that refuses inputs which require a gradient has none."""
        given = self.copies(args)
        for name in (name for name in wanted if given[name] is not None):
            given[name].requires_grad_()
        with contextlib.suppress(Rejected):
            return backward.has_own_backward(as_list(self.invoke(CANDIDATE, *given.values()), returns))
        return False

    def call_behind_writer(self, args: dict[str, Any], results: dict[str, Slot], returns: list[str]) -> None:
        candidate = self.entrants[CANDIDATE]
        on_time = candidate.constants if isinstance(candidate.run, Prepared) else ()
        with blamed(candidate.folder):
            given, returned = late_writer.call_behind_writer(candidate.run, self.copies(args), on_time)
        found = given | dict(zip(returns, as_list(returned, returns), strict=True))
        for name, slot in results.items():
            self.mailbox[slot].copy_(found[name])
        self.settle()

    def call_at_once(self, calls: list[dict[str, Any]], returns: list[str], delay: float) -> None:
        """Each call is queued on a stream of its own while the GPU spins, so that they start together."""
        given, candidate = [self.copies(call["args"]) for call in calls], self.entrants[CANDIDATE]
        given = [args | {name: given[0][name] for name in candidate.constants} for args in given]
        with blamed(candidate.folder):
            candidate.packed([*given[0].values()])
        torch.cuda._sleep(GATE_MICROSECONDS * CYCLES_A_MICROSECOND)
        results = []
        for turn, (stream, args) in enumerate(zip(self.streams, given, strict=True)):
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                torch.cuda._sleep(1 + int(turn * delay * CYCLES_A_MICROSECOND))
                returned = as_list(self.invoke(CANDIDATE, *args.values()), returns)
            results.append(args | dict(zip(returns, returned, strict=True)))
        self.settle()
        for call, found in zip(calls, results, strict=True):
            for name, slot in call["results"].items():
                self.mailbox[slot].copy_(found[name])
        self.settle()

    def stage(self, key: str, **stage: Any) -> None:
        self.timed.stage(key, **stage)
        self.settle()

    def unstage(self) -> None:
        self.inputs, self.results = {}, {}
        self.timed.clear()

    def warm(self, name: str, keys: list[str]) -> float | None:
        """Returns the time of this entrant's very first call."""
        for key in keys:
            self.timed.warm(key, name, functools.partial(self.invoke, name), self.entrants[name].run)
        self.settle()
        return self.entrants[name].first_call

    def prepared_bytes(self, key: str) -> int:
        packed = self.entrants[CANDIDATE].packed(self.timed.stages[key].draw(0))
        return sum(each.untyped_storage().nbytes() for each in packed)

    def training(self, key: str, name: str) -> dict[str, float]:
        with blamed(self.entrants[name].folder):
            found = self.timed.training(key, name, self.entrants[name].run)
        self.settle()
        return found

    def time_host(self, calls: list[list[Any]]) -> list[float]:
        with blamed(self.entrants.get(CANDIDATE, next(iter(self.entrants.values()))).folder):
            times = self.timed.on_host(list(map(TimedCall._make, calls)))
        self.settle()
        return times

    def time_by_clock(self, key: str, name: str) -> list[float]:
        """The microseconds of two calls, each until the GPU has finished it."""
        times = []
        for draw in range(2):
            args = self.timed.stages[key].draw(draw)
            self.settle()
            start = time.perf_counter()
            self.invoke(name, *args)
            torch.cuda.synchronize()
            times.append((time.perf_counter() - start) * 1e6)
        return times

    def time_gpu(self, calls: list[list[Any]], strict: bool, all_named: bool) -> list[CallTime]:
        ordered = list(map(TimedCall._make, calls))
        spans = self.timed.on_gpu(ordered)
        self.settle()
        ours = [span for span, call in zip(spans, ordered, strict=True) if call.entrant == CANDIDATE]
        if any(span.escaped for span in ours):
            raise Rejected(
                "rule_broken", "work ran on another stream, unordered with the caller's; use the current stream"
            )
        for name in {name for span in ours for name in span.names} if strict else ():
            if conduct.foreign(name, self.own, all_named) and not (self.on_indices and conduct.works_out_indices(name)):
                raise Rejected("rule_broken", f"the library kernel {name[:120]} ran for it. {conduct.ADVICE}")
        if self.timed.timer.name == "cupti" and any(not span.names for span in ours):
            raise Rejected("rule_broken", "a timed call launched nothing, so its result can't be of its inputs")
        return [
            CallTime(span.microseconds, len(span.names), [*zip(span.names[:8], span.lengths, strict=False)])
            for span in spans
        ]

    def fetch(self, key: str, draw: int, slots: dict[str, Slot]) -> None:
        self.timed.fetch(key, draw, slots)
        self.settle()

    def generated(self) -> list[str]:
        """An entrant that generates code keeps it in a list on its `run`."""
        return [text for entrant in self.entrants.values() for text in getattr(entrant.run, "generated", [])]

    def empty_cache(self) -> None:
        self.inputs, self.results = {}, {}
        torch.cuda.empty_cache()
