"""Makes an op of a PyTorch function and its example inputs."""

import ast
from pathlib import Path
from typing import Any

from agent.authoring.infer import Inferred, infer, spec_of
from agent.formats.drafts import Added, Draft, is_random, summary, tested
from agent.formats.excerpt import defined, excerpt, used
from evaluator import CallInfo, Examples, InputError, JudgeClient, read_text

STEPS = (1, 2, 8, 128)  # if the function refuses awkward sizes, keep to multiples of these
RESERVED = {"run", "inputs"}  # what these names mean in a reference


def read_examples(target: str, arguments: list[str]) -> Examples:
    path, _, function = target.rpartition("::")
    if not path:
        raise InputError(f"{target!r} names no function; write FILE.py::FUNCTION")
    source = read_text(Path(path), 10**6, "a Python file")
    try:
        names = {name for statement in ast.parse(source, path).body for name in defined(statement)}
        wanted = {function}.union(*(used(ast.parse(f"f({text})", "--example")) for text in arguments))
    except SyntaxError as error:
        raise InputError(f"{error.filename}:{error.lineno}: {error.msg}. Correct it") from None
    if function not in names:
        raise InputError(f"{path} defines no `{function}`")
    if not arguments and "examples" not in names:
        raise InputError(
            f"{function} needs example inputs: pass --example 'torch.randn(8, 128), 1e-6' once for each, "
            f"or define `examples()` in {path}, which returns a list of argument tuples"
        )
    source = excerpt(source, wanted | (set() if arguments else {"examples"}))
    return Examples(path=path, source=source, function=function, arguments=arguments)


def reference_text(examples: Examples, found: Inferred, call: CallInfo) -> str:
    source, function = excerpt(examples.source, {examples.function}), examples.function
    if clash := RESERVED & {name for statement in ast.parse(source).body for name in defined(statement)} - {function}:
        raise InputError(f"{examples.path}: {function} uses `{min(clash)}`, a name that a reference needs; rename it")
    if function in (*RESERVED, *found.args):
        source += f"\n\n_{function} = {function}\ndel {function}\n"
        function = f"_{function}"
    if any("torch" in text for text in found.constants.values()) and "import torch\n" not in source:
        source += "\n\nimport torch\n"
    passed = [
        (f"{arg.name}=" if at >= call.by_position else "") + found.constants.get(arg.name, arg.name)
        for at, arg in enumerate(call.args)
    ]
    return f"{source}\n\ndef run({', '.join(found.args)}):\n    return {function}({', '.join(passed)})\n"


def description(examples: Examples) -> str:
    functions = [node for node in ast.parse(examples.source).body if isinstance(node, ast.FunctionDef)]
    said = [ast.get_docstring(node) for node in functions if node.name == examples.function]
    return summary(next(filter(None, said), f"{examples.function}, from {Path(examples.path).name}."))


def make_op(name: str, examples: Examples, executor: JudgeClient) -> Added:
    calls = executor.observe(examples).calls
    if not calls:
        raise InputError(f"`examples()` in {examples.path} returns none; return a list of argument tuples")
    if any(call.random for call in calls):
        raise InputError(is_random(examples.function))
    found = infer(calls)
    reference = reference_text(examples, found, calls[0])
    return specified(name, found, [{} for _ in calls], description(examples), reference, executor)


def specified(
    name: str, found: Inferred, usages: list[dict[str, Any]], about: str, reference: str, executor: JudgeClient
) -> Added:
    """`usages` adds to each example's workload."""
    failed: list[Added] = []
    tried: list[dict[str, Any]] = []
    for step in STEPS:
        spec = spec_of(found, about, len(usages), step)
        spec["workloads"] = [workload | usage for workload, usage in zip(spec["workloads"], usages, strict=True)]
        if spec in tried:  # the examples leave no room for this step
            continue
        tried.append(spec)
        narrowed = ["It refused awkward sizes, so axes keep to `multiple_of`."] if failed else []
        if (added := tested(Draft(name, spec, reference, notes=found.notes + narrowed), executor)).test:
            return added
        failed.append(added)
    return failed[0]
