"""Makes one call of a forward and its backward, so that gradients are judged and timed as results are."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from evaluator.runtime.halves import Halves, Hollow
from evaluator.runtime.results import as_list, restrided
from evaluator.shared.inputs import Tensors

GRAD = ".grad"  # after a result's name, the incoming gradient; after an argument's, the one that is computed
USUAL, COMPILED = "", "with its forward and backward apart, as under torch.compile"
FORWARD, SAVING = "the forward alone", "what it saves"  # in a use's place, to measure those
NO_GRADIENT = "its results need no gradient, though its inputs do; call the kernels in a torch.autograd.Function"


@dataclass(frozen=True)
class Use:
    """One way in which a model may use an op's backward."""

    wanted: Sequence[str]  # the arguments that require a gradient
    given: Sequence[str]  # the results whose gradient comes in
    twice: bool = False
    interleaved: bool = False
    compiled: bool = False


def uses(wanted: Sequence[str], given: Sequence[str]) -> dict[str, Use]:
    """By the words that a message has for each."""

    def but(names: Sequence[str], name: str) -> list[str]:
        return [each for each in names if each != name]

    found = {USUAL: Use(wanted, given)}
    found |= {f"only {name} requires grad": Use([name], given) for name in wanted if len(wanted) > 1}
    found |= {f"{name} does not require grad": Use(but(wanted, name), given) for name in wanted if len(wanted) > 2}
    found |= {f"no gradient comes in for {name}": Use(wanted, but(given, name)) for name in given if len(given) > 1}
    found["in a second backward with retain_graph"] = Use(wanted, given, twice=True)
    found["with another forward before its backward"] = Use(wanted, given, interleaved=True)
    return found | {COMPILED: Use(wanted, given, compiled=True)}


def has_own_backward(results: Sequence[Any]) -> bool:
    """Not so if autograd has only followed PyTorch's views and copies."""
    unseen, seen = [getattr(each, "grad_fn", None) for each in results], set()
    while unseen:
        if (node := unseen.pop()) is not None and node not in seen:
            seen.add(node)
            unseen += [each for each, _ in node.next_functions]
    return any(isinstance(node, torch.autograd.function.BackwardCFunction) for node in seen)


def others(leaves: Tensors) -> Tensors:
    return {name: torch.full_like(each, 0.5).requires_grad_() for name, each in leaves.items()}


class WithBackward:
    """Takes an op's arguments, the incoming gradients and a use. Returns its results, and its arguments' gradients."""

    def __init__(
        self,
        run: Callable[..., Any],
        args: list[str],
        returns: list[str],
        wanted: list[str],
        given: list[str],
        is_kernel: bool = False,
    ) -> None:
        self.is_kernel = is_kernel
        self.run, self.args, self.returns, self.wanted, self.given = run, args, returns, wanted, given
        self.uses, self.generated = uses(wanted, given), getattr(run, "generated", [])

    def tracked(self, values: Sequence[Any]) -> dict[str, Any]:
        """The op's own arguments, of which those that the use wants require a gradient."""
        named, use = dict(zip(self.args, values, strict=False)), self.uses[values[-1]]
        return named | {name: named[name].detach().requires_grad_() for name in use.wanted if named[name] is not None}

    def forward(self, named: dict[str, Any]) -> list[torch.Tensor]:
        with torch.enable_grad():
            results = as_list(self.run(*named.values()), self.returns)
        if len(results) != len(self.returns) or not all(map(torch.is_tensor, results)):
            raise TypeError(f"run must return {len(self.returns)} tensors: {', '.join(self.returns)}")
        return results

    def graph(self, values: Sequence[Any], copies: bool) -> tuple[Any, ...]:
        """With `copies`, it alone holds the inputs and results that it has saved, so that they count as its memory."""
        named = self.tracked([*values[:-1], USUAL])
        with torch.enable_grad():
            named |= {name: named[name].clone() for name in self.wanted if copies and named[name] is not None}
            # In PyTorch 2.11 an autograd.Function's own grad_fn does not keep what it has saved.
            return tuple(each.view_as(each).grad_fn for each in self.forward(named))

    def __call__(self, *values: Any) -> tuple[Any, ...]:
        if values[-1] in (FORWARD, SAVING):
            return self.graph(values, copies=values[-1] == SAVING)
        use, named = self.uses[values[-1]], self.tracked(values)
        leaves = {name: named[name] for name in use.wanted if named[name] is not None}
        incoming = dict(zip(self.given, values[len(self.args) : -1], strict=True))
        way = self.in_halves if use.compiled and self.is_kernel else self.by_autograd
        results, grads = way(use, named, leaves, incoming)
        found = {name: grad for name, grad in zip(leaves, grads, strict=False) if grad is not None}
        absent = values[len(self.args)].new_zeros  # for an optional tensor that is not passed
        return *(each.detach() for each in results), *(
            found[name] if name in found else absent(()) if named[name] is None else torch.zeros_like(named[name])
            for name in self.wanted
        )

    def by_autograd(self, use: Use, named: dict[str, Any], leaves: Tensors, incoming: Tensors) -> tuple[Any, Any]:
        results = dict(zip(self.returns, self.forward(named), strict=True))
        live = [name for name in use.given if results[name].requires_grad]
        if not live and leaves and use is self.uses[USUAL]:
            raise TypeError(NO_GRADIENT)
        if use.interleaved:
            self.forward(named | others(leaves))
        grads: Sequence[Any] = ()
        for retain in ([True, False] if use.twice else [False]) if live else []:
            with torch.autograd.set_multithreading_enabled(False):  # so that it runs where the call is watched
                outputs, given = ([each[name] for name in live] for each in (results, incoming))
                grads = torch.autograd.grad(outputs, [*leaves.values()], given, retain, allow_unused=True)
        return results.values(), grads

    def in_halves(self, use: Use, named: dict[str, Any], leaves: Tensors, incoming: Tensors) -> tuple[Any, Any]:
        """Twice, since one graph serves every backward of a size."""
        args = [Hollow.of(each) if torch.is_tensor(each) else each for each in named.values()]
        halves = Halves(
            self.run, self.returns, args, list(map(self.args.index, leaves)), incoming[self.given[0]].device
        )
        given = tuple(map(self.returns.index, incoming))
        grads = [restrided(each, halves.outputs[at].strides) for at, each in zip(given, incoming.values(), strict=True)]
        for values in (named | others(leaves), named):
            inputs = [
                restrided(each.detach(), like.strides)
                for each, like in zip(values.values(), args, strict=True)
                if isinstance(like, Hollow)
            ]
            outputs = halves.forward(inputs)
            found = [*grads, *halves.backward([[*inputs, *outputs][at] for at in halves.kept], given, grads)]
        return outputs[: len(self.returns)], [
            None if at is None else found[at] for at in halves.sketch_backward(given)[0]
        ]
