"""The backend of torch.compile: it puts a library's ops into each graph, and hands the graph to Inductor."""

import sys
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import fx

from .choosing import Choice, choose
from .dispatch import REFERENCE_ONLY, architecture
from .graphs import traces_of
from .installed import installed
from .masks import drop_causal_masks
from .rewriting import Rewriter

LIBRARY = Path(__file__).parent.parent
ALWAYS, WITHOUT = "kernelyard.always", "kernelyard.without"


def put_in(
    module: fx.GraphModule,
    library: Path,
    always: bool = False,
    without: Sequence[str] = (),
    afresh: bool = False,
    graphed: bool = False,
) -> Choice:
    """Changes the graph in place. One in which nothing is replaced stays just as it was."""
    every, parts = Choice(unmasked=drop_causal_masks(module)), traces_of(module)
    for part, trace in parts:
        choice = choose(
            trace, library, always=always, without=without, afresh=afresh, whole=parts[0][1], graphed=graphed
        )
        for match in choice.matches:
            match.guard()
        if choice.matches:
            Rewriter(part.graph, trace).replace(choice.matches)
            part.graph.lint()
            part.recompile()
        every.matches += choice.matches
        every.misses += choice.misses
    return every


def inductor(mode: str | None, options: dict[str, Any] | None) -> Any:
    """What torch.compile itself uses: it checks the options, and prepares for CUDA graphs."""
    return torch._TorchCompileInductorWrapper(mode, options, None)


def has_cuda_graphs(compiler: Any) -> bool:
    from torch._inductor import config

    return compiler.config.get("triton.cudagraphs", config.triton.cudagraphs)


def backend(
    module: fx.GraphModule, inputs: Sequence[Any], mode: str | None = None, options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    """`mode` and `options` are Inductor's, but for two: "kernelyard.without" lists ops to leave out, and
    "kernelyard.always" puts in every op that matches, whatever its times and the device.
    """
    options = dict(options or {})
    always, without = options.pop(ALWAYS, False), options.pop(WITHOUT, ())
    without = [without] if isinstance(without, str) else without
    if unknown := set(without) - {path.parent.name for path in LIBRARY.glob("*/routes.json")}:
        raise ValueError(f"{WITHOUT} names {min(unknown)!r}, which is no op of this library")
    compiler = inductor(mode, options)
    if not REFERENCE_ONLY and (always or any(getattr(each, "is_cuda", False) for each in inputs)):
        put_in(module, LIBRARY, always, without, graphed=has_cuda_graphs(compiler))
    return compiler(module, inputs)


def reset() -> None:
    """Dynamo calls this in a loop over its backends, to which importing Inductor would add one."""
    if trees := sys.modules.get("torch._inductor.cudagraph_trees"):
        trees.reset_cudagraph_trees()


backend.reset = reset  # type: ignore[attr-defined]


@dataclass
class Explanation:
    """What the backend would do with a model on one architecture. Print it."""

    arch: str | None
    graphs: int = 0
    replaced: Counter[str] = field(default_factory=Counter)  # how many places each op takes
    missed: Counter[tuple[str, str]] = field(default_factory=Counter)  # by op and reason
    unmasked: int = 0

    def __str__(self) -> str:
        lines = [f"On {self.arch or 'the CPU'}, in {self.graphs} graph{'s' * (self.graphs != 1)}:"]
        lines += [f"  {op} is put in at {places(count)}" for op, count in self.replaced.items()] or [
            "  nothing is put in"
        ]
        lines += [f"  a causal mask gives way to is_causal at {places(self.unmasked)}"] if self.unmasked else []
        lines += [f"  {op} is left out at {places(count)}: {why}" for (op, why), count in sorted(self.missed.items())]
        return "\n".join(lines)


def places(count: int) -> str:
    return "1 place" if count == 1 else f"{count} places"


def explain(model: Callable[..., Any], *args: Any, **kwargs: Any) -> Explanation:
    """Runs the model once, eagerly. Without a GPU it answers for the architecture that has the most kernels."""
    archs = Counter(arch for op in installed(LIBRARY) for arch in op.archs)
    found = Explanation(
        architecture(torch.device("cuda"))
        if torch.cuda.is_available()
        else max(archs, key=archs.__getitem__, default=None)
    )

    def look(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        found.graphs += 1
        found.unmasked += drop_causal_masks(module)
        for _, trace in (parts := traces_of(module)):
            choice = choose(
                trace, LIBRARY, found.arch, whole=parts[0][1], graphed=has_cuda_graphs(inductor(None, None))
            )
            found.replaced.update(match.op.name for match in choice.matches)
            found.missed.update(choice.misses)
        return module.forward

    with torch._dynamo.config.patch(recompile_limit=256):  # each explanation is a backend of its own
        torch.compile(getattr(model, "_orig_mod", model), backend=look, dynamic=False)(*args, **kwargs)
    return found
