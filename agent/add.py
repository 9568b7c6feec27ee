"""Makes an op of a PyTorch function and its example inputs."""

import ast
import textwrap
from dataclasses import dataclass
from pathlib import Path

from agent.excerpt import defined, excerpt, used
from agent.infer import Inferred, infer, spec_text
from evaluator import Examples, InputError, LocalExecutor, Observed, Op, SpecTest, read_text

STEPS = (1, 2, 8, 128)  # if the function refuses awkward sizes, keep to multiples of these
RESERVED = {"run", "inputs"}  # what these names mean in a reference


@dataclass
class Added:
    op: Op
    notes: list[str]
    test: SpecTest | None
    problem: str | None  # why the spec failed its test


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


def reference_text(examples: Examples, found: Inferred, call: Observed) -> str:
    source, function = excerpt(examples.source, {examples.function}), examples.function
    if clash := RESERVED & {name for statement in ast.parse(source).body for name in defined(statement)} - {function}:
        raise InputError(f"{examples.path}: {function} uses `{min(clash)}`, a name that a reference needs; rename it")
    if function in (*RESERVED, *found.args):
        source += f"\n\n_{function} = {function}\ndel {function}\n"
        function = f"_{function}"
    if any("torch" in text for text in found.constants.values()) and "import torch\n" not in source:
        source += "\n\nimport torch\n"
    passed = [
        f"{arg.name}=" * (at >= call.by_position) + found.constants.get(arg.name, arg.name)
        for at, arg in enumerate(call.args)
    ]
    return f"{source}\n\ndef run({', '.join(found.args)}):\n    return {function}({', '.join(passed)})\n"


def description(examples: Examples) -> str:
    functions = [node for node in ast.parse(examples.source).body if isinstance(node, ast.FunctionDef)]
    said = [ast.get_docstring(node) for node in functions if node.name == examples.function]
    return textwrap.shorten(next(filter(None, said), f"{examples.function}, from {Path(examples.path).name}."), 600)


def make_op(name: str, examples: Examples, executor: LocalExecutor) -> Added:
    calls = executor.observe(examples).calls
    if not calls:
        raise InputError(f"`examples()` in {examples.path} returns none; return a list of argument tuples")
    if any(call.random for call in calls):
        raise InputError(
            f"{examples.function} is random: it draws numbers, or gives other results for the same inputs, so no "
            "kernel could be compared with it. Draw the numbers outside, and pass them in as a tensor"
        )
    found = infer(calls)
    reference, failed = reference_text(examples, found, calls[0]), []
    for text in dict.fromkeys(spec_text(found, description(examples), len(calls), step) for step in STEPS):
        op = Op(name=name, spec_text=text, reference=reference)
        try:
            _ = op.spec
        except InputError as error:
            raise InputError(f"{examples.function} can't be an op: {error}") from None
        try:
            test = executor.test_spec(op)
        except InputError as error:
            failed.append(Added(op, found.notes, None, str(error)))
            continue
        if test.shape_depends_on_values:
            raise InputError(
                f"the shape of {examples.function}'s result depends on the values of its inputs, which a spec can't "
                "say and a kernel can't allocate for. Return a mask or a padded tensor"
            )
        narrowed = ["It refused awkward sizes, so axes keep to `multiple_of`."] * bool(failed)
        return Added(op, found.notes + narrowed, test, None)
    return failed[0]
