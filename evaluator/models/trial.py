"""Times a script's graphs without a library's ops, with them, and without each; and compares them with float32."""

import contextlib
import copy
import random
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from evaluator.judge.node import card_locked, describe
from evaluator.models.optimizers import OptimizerClock, synchronize
from evaluator.models.records import GraphTrial, Trial, TrialOrder, Variant
from evaluator.models.script import Step, run_script
from evaluator.runtime.backend import ALWAYS, WITHOUT, has_cuda_graphs, inductor, put_in
from evaluator.runtime.choosing import graph_key
from evaluator.runtime.dataflow import memory_of
from evaluator.runtime.graphs import EXAMPLE, needs_gradient, traces_of
from evaluator.runtime.host_time import operations
from evaluator.runtime.installed import Installed, installed
from evaluator.runtime.masks import drop_causal_masks
from evaluator.runtime.tracing import tensors_in
from evaluator.spec.stats import is_narrow, speedup, trimmed_mean

COMPILED, OPTIMIZED = "torch.compile", "all ops"  # no op's name has a dot or a space
TURNS, WARM_UPS, BURST_SECONDS = 20, 3, 0.02
MOST_SECONDS = 15  # for which turns are added on a GPU, until every interval is narrow
SMALL = 1024  # elements: a written input up to this size, such as a cache's length, is set back before every call
NARROW = (torch.bfloat16, torch.float16)


class InFloat32(TorchDispatchMode):
    """A mode in which nothing is rounded to 16 bits."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map(widened, (args, kwargs or {}))
        return func(*args, **kwargs)


def widened(item: Any) -> Any:
    if isinstance(item, torch.Tensor) and item.dtype in NARROW:
        return item.float()
    return torch.float32 if isinstance(item, torch.dtype) and item in NARROW else item


def twin(module: fx.GraphModule) -> fx.GraphModule:
    """A copy that keeps what tells Inductor which inputs stay at their addresses."""
    made = copy.deepcopy(module)
    for ours, theirs in zip(made.graph.nodes, module.graph.nodes, strict=True):
        if hasattr(theirs, "_dynamo_source"):
            ours._dynamo_source = theirs._dynamo_source
    made.meta = dict(module.meta)
    for name in ("_param_name_to_source", "_source_to_user_stacks"):
        setattr(made, name, getattr(module, name, None))
    return made


@dataclass
class Tried:
    """A graph's variants, and the first call of it. They are timed once the script has ended."""

    step: Step
    key: str
    eager: Callable[..., Any]
    variants: dict[str, Callable[..., Any]]
    places: Counter[str]
    seals: dict[str, str]
    written: list[int]  # of its inputs
    trains: bool
    operations: float | None
    calls: int = 0
    args: tuple[Any, ...] = ()
    before: dict[int, torch.Tensor] = field(default_factory=dict)
    modes: Callable[[], Any] = contextlib.nullcontext
    incoming: list[torch.Tensor] = field(default_factory=list)

    def __call__(self, *args: Any) -> Any:
        if not self.calls:
            self.args, self.before = tuple(map(as_leaf, args)), {at: args[at].clone() for at in self.written}
            self.modes = present_modes()
        self.calls += 1
        return self.eager(*args)

    @property
    def on_gpu(self) -> bool:
        return any(each.is_cuda for each in tensors_in(self.args))

    def set_back(self, most: float) -> None:
        if kept := [at for at, tensor in self.before.items() if tensor.numel() <= most]:
            torch._foreach_copy_([self.args[at] for at in kept], [self.before[at] for at in kept])

    def call(self, name: str, most: float = SMALL) -> Any:
        self.set_back(most)
        torch.compiler.cudagraph_mark_step_begin()
        return self.whole(self.variants[name], self.args)

    def whole(self, graph: Callable[..., Any], args: Any) -> Any:
        """In training, its results and then its inputs' gradients."""
        results = graph(*args)
        if not self.trains:
            return results
        live = [each for each in floats(results) if each.requires_grad]
        live = [each for each in live if not each.dim()] or live  # a loss, and not the logits beside it
        self.incoming = self.incoming or [torch.randn_like(each) for each in live]
        incoming = [given.to(each.dtype) for given, each in zip(self.incoming, live, strict=True)]
        leaves = [each for each in floats(args) if each.requires_grad]
        with torch.autocast(live[0].device.type, enabled=False):
            return results, torch.autograd.grad(live, leaves, incoming, materialize_grads=True)

    def seconds(self, name: str, calls: int) -> float:
        synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            self.call(name)
        synchronize()
        return (time.perf_counter() - start) / calls

    def host_share(self, name: str) -> float:
        synchronize()
        start = time.perf_counter()
        self.call(name)
        returned = time.perf_counter()
        synchronize()
        return (returned - start) / (time.perf_counter() - start)

    def exact(self) -> list[torch.Tensor] | None:
        self.set_back(float("inf"))
        with contextlib.suppress(torch.OutOfMemoryError, NotImplementedError):
            args = tree_map(lambda each: as_leaf(widened(each)), self.args)
            with InFloat32():
                return [each.detach() for each in floats(self.whole(self.eager, args))]
        return None

    def error(self, name: str, exact: list[torch.Tensor] | None) -> float | None:
        """The worst of its results', where the float32 run is finite."""
        errors = []
        for ours, right in zip(floats(self.call(name, float("inf"))), exact, strict=True) if exact else ():
            ours, known = ours.detach(), right.isfinite()
            difference, size = ((each.where(known, 0)).double().norm() for each in (ours - right, right))
            errors += [float((difference / size).nan_to_num(torch.inf))] if size else []
        return max(errors, default=None)

    def turns(self, best: str) -> dict[str, list[float]]:
        """A card at its power limit changes its clock from one burst to the next, by more than an op may gain."""
        times = {name: list[float]() for name in self.variants}
        end = time.monotonic() + (MOST_SECONDS if self.on_gpu else 0)
        burst = max(1, round(BURST_SECONDS / min(self.seconds(name, 1) for name in [*self.variants] * WARM_UPS)))
        while True:
            for _ in range(TURNS):
                for name in random.sample([*self.variants], len(self.variants)):
                    self.call(name)  # the first after another's may pay for the change
                    times[name].append(self.seconds(name, burst))
            gains = (speedup(each, times[best]) for each in times.values())
            if time.monotonic() > end or all(map(is_narrow, gains)):
                return times

    def timed(self) -> GraphTrial:
        best = OPTIMIZED if OPTIMIZED in self.variants else COMPILED
        with card_locked(print) if self.on_gpu else contextlib.nullcontext(), self.modes():
            exact = self.exact()
            errors = {name: self.error(name, exact) for name in self.variants}
            times = self.turns(best)
            host_share = statistics.median(self.host_share(best) for _ in range(TURNS)) if self.on_gpu else None
        found = {
            name: Variant(
                microseconds=trimmed_mean(each) * 1e6,
                error=errors[name],
                speedup=speedup(each, times[best]) if name != best else None,
            )
            for name, each in times.items()
        }
        given = [each for each in tensors_in(self.args) if not isinstance(each, torch.nn.Parameter) and each.dim()]
        return GraphTrial(
            key=self.key,
            step=self.step.name,
            inputs="x".join(map(str, given[0].shape)) if given else "",
            mode=self.step.mode,
            calls=self.calls,
            places=self.places,
            seals=self.seals,
            compiled=found[COMPILED],
            optimized=found[best],
            without={name: found.get(name, found[COMPILED]) for name in self.places},
            trains=self.trains,
            operations=self.operations,
            host_share=host_share,
        )


def as_leaf(item: Any) -> Any:
    """An input that another graph has computed is cut off from that."""
    return item.detach().requires_grad_() if isinstance(item, torch.Tensor) and item.grad_fn else item


def floats(results: Any) -> list[torch.Tensor]:
    return [each for each in tensors_in(results) if each.is_floating_point()]


def present_modes() -> Callable[[], Any]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    grad, inference, casts, dtype = (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled(device),
        torch.get_autocast_dtype(device),
    )

    @contextlib.contextmanager
    def modes() -> Iterator[None]:
        with torch.inference_mode(inference), torch.set_grad_enabled(grad), torch.autocast(device, dtype, casts):
            yield

    return modes


def main() -> None:
    given, out, *argv = sys.argv[1:]
    order, target = TrialOrder.model_validate_json(Path(given).read_bytes()), Path(out).absolute()
    graphs, misses = list[Tried](), Counter[tuple[str, str]]()

    def backend(step: Step, module: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        drop_causal_masks(unmasked := twin(module))
        if not (traces := traces_of(unmasked)) or not (trace := traces[0][1]).calls:
            return module.forward
        examples = [node.meta.get(EXAMPLE) for node in trace.nodes]
        trains = any(map(needs_gradient, trace.nodes[-1].all_input_nodes))
        key, step.mode = graph_key(trace), order.mode or step.mode
        options = {name: item for name, item in step.options.items() if name not in (ALWAYS, WITHOUT)}
        out = [*order.without, *order.left_out.get(key, ())]

        def compiled(without: list[str] | None) -> tuple[Any, Any]:
            made = twin(module)
            choice = without is not None and put_in(made, Path(order.library), order.always, without, afresh=True)
            is_same = choice and not choice.matches and not choice.unmasked
            return choice, None if is_same else inductor(step.mode, options)(made, inputs)

        variants = {COMPILED: compiled(None)[1]}
        choice, variants[OPTIMIZED] = compiled(out)
        misses.update(choice.misses)
        places = Counter(match.op.name for match in choice.matches)
        variants |= {name: compiled([*out, name])[1] for name in places}
        seals = {match.op.name: match.op.seal for match in choice.matches if isinstance(match.op, Installed)}
        written = [
            at
            for at, each in enumerate(examples[: len(inputs)])
            if isinstance(each, torch.Tensor) and trace.writes[memory_of(each)]
        ]
        variants = {name: each for name, each in variants.items() if each}
        counted = operations(trace) if trains and not has_cuda_graphs(inductor(step.mode, options)) else None
        graphs.append(tried := Tried(step, key, module.forward, variants, places, seals, written, trains, counted))
        return tried

    with (clock := OptimizerClock()).running():
        run_script(argv, backend)
    found = [graph.timed() for graph in graphs if graph.calls]
    reasons = [f"{op}: {why}" for op, why in sorted(misses) if not any(op in each.places for each in found)]
    dropped = {op.name: op.seal for op in installed(Path(order.library)) if op.name in order.without}
    trial = Trial(machine=describe("sm_90"), graphs=found, misses=reasons, dropped=dropped, optimizer=clock.found)
    target.write_text(trial.model_dump_json(), "utf-8")
