"""From a FlashInfer Trace or SOL-ExecBench definition, and its workloads, to the draft of an op."""

import ast
import re
from dataclasses import dataclass, field
from typing import Any

from agent.formats.blobs import Blobs, Unavailable
from agent.formats.drafts import Draft, summary
from agent.formats.excerpt import defined
from agent.formats.schema import Definition, Workload
from agent.templating import render_template
from evaluator import ITEM_BYTES, InputError, value

NAME = re.compile(r"[A-Za-z_]\w*")
ENDS_AT = re.compile(r"(\w+) *== *(\w+)\[-1\](?:\.item\(\))?")
DERIVED = re.compile(r"(\w+) *== *(\w+ *(?:[-+*]|//) *\d+|\d+ *\* *\w+)")
BUILDS_INPUTS = re.compile(r"^def inputs\([^)]*\bdevice\b", re.MULTILINE)  # as an op that was exported does
# What the integers of FlashInfer's paged caches index, which its definitions say only in words.
RANGES = {
    "kv_indices": (0, "num_pages"),
    "block_table": (0, "num_pages"),
    "kv_last_page_len": (1, "page_size + 1"),
    "positions": (0, "max_seq_len"),
}


@dataclass
class Axes:
    """A definition's axes, sorted by how a spec says them."""

    fixed: dict[str, int]
    free: dict[str, dict[str, int]]
    derived: dict[str, str]  # expressions in the others
    offsets: dict[str, str] = field(default_factory=dict)  # tensors that rise from 0 to an axis
    rules: list[str] = field(default_factory=list)

    def spelled(self, expression: str | int) -> str | int:
        """In terms of the fixed and free axes."""
        text = str(expression).strip()
        if text.isdecimal():
            return int(text)
        for _ in self.derived:
            text = NAME.sub(lambda name: f"({self.derived[name[0]]})" if name[0] in self.derived else name[0], text)
        return ast.unparse(ast.parse(text, mode="eval"))


def axes_of(definition: Definition) -> Axes:
    given = definition.axes
    dims = {dim for tensor in definition.inputs.values() for dim in tensor.shape or []}
    axes = Axes(
        fixed={name: axis.value or 0 for name, axis in given.items() if axis.type == "const"},
        free={name: {"min": 1} for name, axis in given.items() if axis.type == "var"},
        derived={
            name: re.sub("/+", "//", axis.expression or "") for name, axis in given.items() if axis.type == "expr"
        },
    )
    for constraint in map(str.strip, definition.constraints):
        ends, derived = ENDS_AT.fullmatch(constraint), DERIVED.fullmatch(constraint)
        if ends and ends[1] in given and ends[2] in definition.inputs:
            axes.offsets[ends[2]] = ends[1]
        elif derived and derived[1] in axes.free and dims & axes.free.keys() & set(NAME.findall(derived[2])):
            axes.derived[derived[1]] = derived[2]
            del axes.free[derived[1]]
        elif set(NAME.findall(constraint)) <= {*given, "and", "or", "not"}:
            axes.rules.append(constraint)
    used = {name for dim in dims for name in NAME.findall(str(axes.spelled(dim)))} | definition.inputs.keys()
    axes.free = {name: axis for name, axis in axes.free.items() if name in used}
    for tensor in axes.offsets:
        for dim in axes.free.keys() & set(definition.inputs[tensor].shape or []):
            axes.free[dim] = {"min": 2}
    return axes


def argument(definition: Definition, name: str, axes: Axes) -> dict[str, Any]:
    tensor = definition.inputs[name]
    if tensor.shape is None:
        return {"type": "float" if "float" in tensor.dtype else "bool" if tensor.dtype == "bool" else "int"}
    arg: dict[str, Any] = {"shape": [axes.spelled(dim) for dim in tensor.shape], "dtype": tensor.dtype}
    if name in RANGES and NAME.findall(RANGES[name][1])[0] in definition.axes:
        arg["range"] = list(RANGES[name])
    if tensor.shape[:1] == ["num_pages"] and "num_kv_indices" in axes.free:
        arg["reads"] = "num_kv_indices"
    return arg


def obstacles(definition: Definition, args: dict[str, Any], axes: Axes) -> list[str]:
    found = []
    if definition.op_type == "sampling":
        found.append("it is a sampling op, whose random result can't be compared element by element")
    for name, tensor in (definition.inputs | definition.outputs).items():
        if tensor.dtype not in ITEM_BYTES:
            found.append(f"{name} has the 4-bit type {tensor.dtype}, which the evaluator can't draw or compare")
    found += [f"its result {name} is no tensor" for name, out in definition.outputs.items() if out.shape is None]
    built = definition.custom_inputs_entrypoint or BUILDS_INPUTS.search(definition.reference)
    for name, arg in args.items() if not built and not found else ():
        if "int" in arg.get("dtype", "") and "range" not in arg and name not in axes.offsets:
            found.append(f"the definition does not say which integers {name} may hold, so it needs a `range`")
    return found


def workload_table(draft: Draft, axes: Axes, place: str, workload: Workload, blobs: Blobs) -> dict[str, Any]:
    if missing := axes.free.keys() - workload.axes.keys():
        raise InputError(f"{place}: axes: {min(missing)} has no value")
    if strays := workload.inputs.keys() - draft.spec["args"].keys():
        raise InputError(f"{place}: inputs: the definition has no input {min(strays)}")
    table: dict[str, Any] = {name: workload.axes[name] for name in axes.free}
    sizes = axes.fixed | table
    for name, size in workload.axes.items():
        if name in axes.fixed | axes.derived and (wanted := value(axes.spelled(name), sizes)) != size:
            raise InputError(f"{place}: axes: {name} is {size}, but the definition makes it {wanted}")
    for name, arg in draft.spec["args"].items():
        given = workload.inputs.get(name)
        if "type" in arg and given and given.value is not None:
            table[name] = {"int": int, "float": float, "bool": bool}[arg["type"]](given.value)
        elif "type" in arg and name not in axes.free:
            raise Unavailable(f"a workload gives no value for the scalar {name}")
        elif given and given.type == "safetensors":
            shape = [value(dim, sizes) for dim in arg["shape"]]
            table.setdefault("recorded", {})[name] = blobs.take(given, shape, place)
    return table


def add_workloads(draft: Draft, axes: Axes, workloads: list[tuple[str, Workload]], blobs: Blobs) -> None:
    """Workloads of the same sizes and scalars are one, which is called that many times."""
    tables: dict[str, dict[str, Any]] = {}
    for place, workload in workloads:
        if 0 in workload.axes.values():
            draft.notes.append(f"{place} is empty, and is left out.")
            continue
        try:
            table = workload_table(draft, axes, place, workload, blobs)
        except Unavailable as why:
            draft.unjudged.append(str(why))
            return
        if (first := tables.setdefault(repr(table | {"recorded": None}), table)) is not table:
            first["calls"] = first.get("calls", 1) + 1
    draft.spec["workloads"] = list(tables.values())
    named = {place.partition(":")[0] for table in tables.values() for place in table.get("recorded", {}).values()}
    draft.blobs = {name: data for name, data in blobs.files.items() if name in named}
    if not tables:
        draft.unjudged.append("it has no workloads")
    if any(workload.tolerance for _, workload in workloads):
        draft.notes.append("The workloads' tolerances are not used: the allowance is derived from the reference.")


def reference_text(definition: Definition, axes: Axes, place: str) -> str:
    source = definition.reference.replace("\r\n", "\n").strip("\n")
    try:
        body = ast.parse(source).body
    except (SyntaxError, ValueError) as error:
        raise InputError(f"{place}: reference: {error}") from None
    runs = [node for node in body if isinstance(node, ast.FunctionDef) and node.name == "run"]
    names, custom = {name for statement in body for name in defined(statement)}, definition.custom_inputs_entrypoint
    if not runs or (custom and custom not in names):
        raise InputError(f"{place}: reference: it defines no function `{custom if runs else 'run'}`")
    if "inputs" in names and custom != "inputs" and not BUILDS_INPUTS.search(source):
        raise InputError(f"{place}: reference: it defines `inputs`, a name that an op needs; rename it")
    offsets = {
        name: (axes.spelled((definition.inputs[name].shape or [1])[0]), axes.spelled(end))
        for name, end in axes.offsets.items()
    }
    return render_template(
        "defined_reference.py.j2",
        source=source,
        args=list(definition.inputs),
        tensors=[name for name, tensor in definition.inputs.items() if tensor.shape is not None],
        wrap=[arg.arg for arg in runs[-1].args.args][: len(definition.inputs)] != list(definition.inputs),
        custom=custom,
        derived={name: axes.spelled(name) for name in axes.derived},
        offsets=offsets,
        sizes=list(dict.fromkeys(NAME.findall(repr([*offsets.values()])))),
    )


def draft_of(
    name: str, definition: Definition, place: str, workloads: list[tuple[str, Workload]], blobs: Blobs
) -> Draft:
    try:
        axes = axes_of(definition)
        args = {name: argument(definition, name, axes) for name in definition.inputs}
        rules = [rule for rule in map(axes.spelled, axes.rules) if axes.free.keys() & set(NAME.findall(str(rule)))]
        spec: dict[str, Any] = {"description": summary(definition.description), "returns": list(definition.outputs)}
        spec |= {"constraints": rules or None, "axes": axes.fixed | axes.free, "args": args, "workloads": []}
        draft = Draft(name, spec, reference_text(definition, axes, place), unjudged=obstacles(definition, args, axes))
        add_workloads(draft, axes, workloads, blobs)
    except (SyntaxError, ValueError, NameError, ArithmeticError) as error:
        raise InputError(f"{place}: an axis or a constraint is no expression in the axes: {error}") from None
    return draft
