"""Finds the definitions and problems in a file or a folder, each with whatever lies beside it."""

import functools
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from agent.formats import kernelbench
from agent.formats.blobs import Blobs
from agent.formats.definitions import draft_of
from agent.formats.drafts import Added, op_name, tested
from agent.formats.files import checked, found_in, has_key, read_json, read_lines
from agent.formats.schema import Definition, Input, Line, Workload
from evaluator import Examples, InputError, JudgeClient, read_text

Workloads = list[tuple[str, Workload]]  # each with its file and line


@dataclass
class Source:
    """A file that an op can be made of, and the function that makes it."""

    path: Path
    name: str
    add: Callable[[str, JudgeClient], Added]


def sources(target: Path, fit: bool = False) -> list[Source]:
    if not target.exists():
        raise InputError(f"{target} does not exist; give FILE.py::FUNCTION, a definition, a problem or a data set")
    if target.is_file() and target.suffix.lower() != ".py":
        return [definition_source(target)]
    inner = next((each for each in target.glob("*") if each.name.lower() == "definitions" and each.is_dir()), None)
    definitions = [path for path in found_in(inner or target, ".json") if inner or is_definition(path)]
    scripts = [target] if target.is_file() else [] if definitions else found_in(target, ".py")
    problems = [path for path in scripts if kernelbench.IS_PROBLEM.search(read_text(path, 10**7, "a problem"))]
    if not definitions and not problems:
        raise InputError(
            f"{target} holds no definition and no KernelBench problem. For a function, write FILE.py::FUNCTION"
        )
    found = [definition_source(path) for path in definitions]
    return found + [Source(path, kernelbench.problem_name(path), adding_problem(path, fit)) for path in problems]


def adding_problem(path: Path, fit: bool) -> Callable[[str, JudgeClient], Added]:
    return lambda name, executor: kernelbench.add_problem(name, path, executor, fit)


def is_definition(path: Path) -> bool:
    try:
        return path.stem.lower() == "definition" or has_key(read_json(path), "reference")
    except InputError:
        return "definitions" in (folder.name.lower() for folder in path.parents)


def definition_source(path: Path) -> Source:
    """A file that can't be read is still listed, so that it is reported in its turn."""
    try:
        name = checked(Definition, read_json(path), str(path)).name
    except InputError:
        name = path.stem
    return Source(path, op_name(name), functools.partial(add_definition, path))


def add_definition(path: Path, name: str, executor: JudgeClient) -> Added:
    definition = checked(Definition, read_json(path), str(path))
    above = path.absolute().parents
    root = next((folder.parent for folder in above if folder.name.lower() == "definitions"), None)
    workloads = workloads_of(definition, path, root)
    if definition.custom_inputs_entrypoint:
        fill_in_scalars(definition, path, workloads, executor)
    draft = draft_of(name, definition, str(path), workloads, Blobs([root or path.parent, Path.cwd()]))
    return tested(draft, executor, libraries="gemm" not in definition.op_type)


def workloads_of(definition: Definition, path: Path, root: Path | None) -> Workloads:
    """From the data set's workloads folder, or from the JSON Lines files beside the definition."""
    names = {definition.name.lower(), path.stem.lower()}
    folders = [each for each in root.iterdir() if each.name.lower() == "workloads"] if root else []
    files = [file for folder in folders for file in found_in(folder, ".jsonl")]
    files += sorted(file for file in path.parent.iterdir() if file.suffix.lower() == ".jsonl")
    own = [file for file in files if file.stem.lower() in names | {"workload", "workloads"}]
    lines = [(place, checked(Line, data, place)) for file in own for place, data in read_lines(file)]
    for file in files if not own else ():
        if json.dumps(definition.name) in read_text(file, 10**8, "a JSON Lines file"):
            lines += [(place, checked(Line, data, place)) for place, data in read_lines(file)]
    return [(place, line.workload) for place, line in lines if (line.definition or definition.name).lower() in names]


def fill_in_scalars(definition: Definition, path: Path, workloads: Workloads, executor: JudgeClient) -> None:
    """SOL-ExecBench's custom inputs include the scalars, which a spec must hold."""
    scalars = [name for name, tensor in definition.inputs.items() if tensor.shape is None]
    for _, workload in workloads if scalars else ():
        sizes = {name: axis.value for name, axis in definition.axes.items() if axis.type == "const"} | workload.axes
        lines = [definition.reference, "import torch", f"_sizes = {sizes}"]
        lines += [
            f"_sizes[{name!r}] = int(eval({axis.expression!r}, {{}}, _sizes))"
            for name, axis in definition.axes.items()
            if axis.type == "expr"
        ]
        lines += [f"_made = {definition.custom_inputs_entrypoint}(_sizes, torch.device('cpu'))"]
        lines += [f"def _scalars({', '.join(scalars)}): pass"]
        given = ", ".join(f"_made[{name!r}]" for name in scalars)
        examples = Examples(path=str(path), source="\n".join(lines), function="_scalars", arguments=[given])
        for seen in executor.observe(examples).calls[0].args:
            workload.inputs[seen.name] = Input(type="scalar", value=seen.number or 0)
