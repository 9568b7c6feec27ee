"""Studies a KernelBench problem on tensors that have no memory: its arguments, and which of its sizes may vary."""

import ast
import inspect
import random
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from evaluator.shared.fake_gpu import OffTheGpu
from evaluator.spec.errors import InputError
from evaluator.spec.records import ArgInfo, Machine, Problem, ProblemInfo

SHARE = 1 / 16  # of the card for one run's tensors: the judge holds them in float64 too, and the runner several copies
Sizes = dict[str, int]


class Draws(TorchFunctionMode):
    """Notes the tensors that are plain random values, and the bounds of those that are integers."""

    def __init__(self) -> None:
        super().__init__()
        self.made: list[tuple[torch.Tensor, list[int] | None]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (torch.rand, torch.randn):
            self.made.append((result, None))
        elif func is torch.randint and len(args) == 3:
            self.made.append((result, list(args[:2])))
        return result


class Allocations(TorchDispatchMode):
    """A mode that adds up the bytes of all that is allocated."""

    total = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.total += 0 if func.is_view else sum(each.nbytes for each in tree_leaves(result) if torch.is_tensor(each))
        return result


@dataclass
class Loaded:
    """A problem's module and its model."""

    scope: dict[str, Any]
    model: torch.nn.Module

    def inputs(self, sizes: Sizes) -> list[Any]:
        before = {name: self.scope[name] for name in sizes}
        self.scope.update(sizes)
        try:
            return list(self.scope["get_inputs"]())
        finally:
            self.scope.update(before)

    def shapes(self, sizes: Sizes) -> list[tuple[int, ...]]:
        return [tuple(getattr(each, "shape", ())) for each in self.inputs(sizes)]

    def runs(self, sizes: Sizes) -> bool:
        try:
            return all(result.numel() for result in tree_leaves(self.model(*self.inputs(sizes))))
        except Exception:  # whatever the model raises, it does not take these sizes
            return False

    def peak(self, sizes: Sizes) -> int:
        with Allocations() as allocations:
            self.model(*self.inputs(sizes))
        return allocations.total + sum(weight.nbytes for weight in self.model.parameters())


def study(problem: Problem, machine: Machine) -> ProblemInfo:
    scope: dict[str, Any] = {"__name__": "problem"}
    try:
        with torch.device("meta"), OffTheGpu("meta"):
            exec(compile(problem.source, problem.path, "exec"), scope)
            init = list(scope["get_init_inputs"]())
            return studied(Loaded(scope, scope["Model"](*init)), repr(init), machine if problem.fit else None)
    except InputError as error:
        raise InputError(f"{problem.path}: {error}") from None
    except Exception as error:
        raise InputError(f"{problem.path} does not run without values: {type(error).__name__}: {error}") from None


def studied(problem: Loaded, init: str, machine: Machine | None) -> ProblemInfo:
    try:
        ast.literal_eval(init)
    except (ValueError, SyntaxError):
        raise InputError("get_init_inputs returns more than numbers, strings and tuples") from None
    with Draws() as draws:
        given = problem.inputs({})
    results = tree_leaves(problem.model(*given))
    least = least_sizes(problem)
    sizes, notes = {name: problem.scope[name] for name in least}, []
    if machine and (smaller := fitted(problem, sizes, least, machine.memory_bytes * SHARE)) != sizes:
        notes += [
            f"{name} was cut from {sizes[name]} to {n}, to fit." for name, n in smaller.items() if n < sizes[name]
        ]
        sizes = smaller
    names = list(inspect.signature(problem.model.forward).parameters)
    distinct = {name: problem.scope[name] for name in least}
    taken = {size for shape in problem.shapes({}) for size in shape}
    for name in distinct:
        while distinct[name] in taken:
            distinct[name] += 1
        taken.add(distinct[name])
    spelled = {size: name for name, size in distinct.items()}
    inputs, drawn = {}, []
    for name, arg, shape in zip(names, given, problem.shapes(distinct), strict=False):
        if not torch.is_tensor(arg):
            inputs[name] = {"type": type(arg).__name__, "values": [arg]}
            continue
        inputs[name] = {"shape": [spelled.get(size, size) for size in shape], "dtype": dtype_of(arg)}
        for bounds in (bounds for made, bounds in draws.made if made is arg and not arg._version):
            inputs[name] |= {"range": bounds} if bounds else {}
            drawn.append(name)
    weights = {
        name: ArgInfo(name=name, shape=list(weight.shape), dtype=dtype_of(weight))
        for name, weight in problem.model.named_parameters()
    }
    axes = {name: (least[name], sizes[name]) for name in least}
    return ProblemInfo(
        init=init, axes=axes, inputs=inputs, drawn=drawn, weights=weights, results=len(results), notes=notes
    )


def dtype_of(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def least_sizes(problem: Loaded) -> Sizes:
    """The constants that are dimensions of the inputs and may take any value, each with the least that works."""
    constants = [name for name in problem.scope["get_inputs"].__code__.co_names if type(problem.scope.get(name)) is int]
    least: Sizes = {}
    built_in = problem.scope["get_init_inputs"].__code__.co_names
    for name in (name for name in constants if name not in built_in and is_dimension(problem, name)):
        low, high = 1, problem.scope[name]
        while low < high:
            middle = (low + high) // 2
            low, high = (low, middle) if problem.runs(least | {name: middle}) else (middle + 1, high)
        rng, wider = random.Random(0), least | {name: low}
        nearby = ({each: size + rng.choice((0, 1, 2, 6, 31)) for each, size in wider.items()} for _ in range(8))
        if all(map(problem.runs, nearby)) and problem.runs({name: 2 * problem.scope[name] + 1}):
            least = wider
    return least


def is_dimension(problem: Loaded, name: str) -> bool:
    size = problem.scope[name]
    try:
        before, after = (sum(problem.shapes({name: each}), ()) for each in (size, size + 1))
    except Exception:  # whatever get_inputs raises, it needs this size
        return False
    changed = [(one, other) for one, other in zip(before, after, strict=False) if one != other]
    return len(before) == len(after) and set(changed) == {(size, size + 1)} and problem.runs({name: size + 1})


def fitted(problem: Loaded, sizes: Sizes, least: Sizes, room: float) -> Sizes:
    """Halve the longest axis until a run fits."""
    while problem.peak(sizes) > room and (long := [name for name in sizes if sizes[name] // 2 >= max(least[name], 2)]):
        name = max(long, key=sizes.__getitem__)
        sizes = sizes | {name: sizes[name] // 2}
    return sizes
