"""An op on its way into a workspace: its spec as data, the test of it, and the files that are written."""

import base64
import re
import textwrap
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.items import Item

from agent.history.logbook import printable
from evaluator import InputError, JudgeClient, Op, SpecTest

LIBRARY = {"matmul", "convolution"}
SELECTING = re.compile(r"softmax|logsumexp|topk|attention")
TABLES = ("axes", "dtypes", "args")


@dataclass
class Draft:
    """An op that is not yet tested or written, with its spec as data."""

    name: str
    spec: dict[str, Any]
    reference: str
    blobs: dict[str, bytes] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    unjudged: list[str] = field(default_factory=list)  # why it can't be judged yet

    @property
    def op(self) -> Op:
        why = {"unjudged": "; ".join(self.unjudged)} if self.unjudged else {}
        blobs = {name: base64.b64encode(data).decode() for name, data in self.blobs.items()}
        return Op(name=self.name, spec_text=spec_toml(why | self.spec), reference=self.reference, blobs=blobs)


@dataclass
class Added:
    """A draft as an op, with the outcome of its spec's test."""

    op: Op
    notes: list[str]
    test: SpecTest | None
    problem: str | None  # why the spec failed its test
    unjudged: str = ""


def op_name(text: str) -> str:
    """Whatever a file calls its op, the folder's name is plain."""
    name = re.sub(r"[^a-z0-9_]+", "_", text.lower()).lstrip("_")[:120]
    return name if name[:1].isalpha() else f"op_{name}"


def summary(text: str) -> str:
    return textwrap.shorten(text, 600)


def inline(item: Any) -> Item:
    """A value that is written on one line, with its text made printable."""
    if isinstance(item, dict):
        table = tomlkit.inline_table()
        table.update({printable(key): inline(each) for key, each in item.items()})
        return table
    if isinstance(item, list | tuple):
        array = tomlkit.array()
        array.extend(map(inline, item))
        return array
    return tomlkit.item(printable(item) if isinstance(item, str) else item)


def toml(item: Any) -> str:
    return inline(item).as_string()


def key_text(key: str) -> str:
    return tomlkit.key(printable(key)).as_string()


def spec_toml(spec: dict[str, Any]) -> str:
    head = {key: item for key, item in spec.items() if key not in (*TABLES, "workloads") and item not in ("", None)}
    sections = [("", head), *((f"[{name}]", spec[name]) for name in TABLES if spec.get(name))]
    sections += [("[[workloads]]", workload) for workload in spec["workloads"]]
    texts = [
        "\n".join([title, *(f"{key_text(key)} = {toml(each)}" for key, each in table.items())]).strip()
        for title, table in sections
    ]
    return "\n\n".join(filter(None, dict.fromkeys(texts))) + "\n"


def tested(draft: Draft, executor: JudgeClient, libraries: bool = True) -> Added:
    """Raises for what can never be an op. Without `libraries`, no library call is allowed to its candidates."""
    if draft.unjudged:
        return Added(draft.op, draft.notes, None, None, "; ".join(draft.unjudged))
    op = draft.op
    try:
        _ = op.spec
    except InputError as error:
        raise InputError(f"{draft.name} can't be an op: {error}") from None
    try:
        test = executor.test_spec(op)
    except InputError as error:
        return Added(op, draft.notes, None, str(error))
    if test.random:
        raise InputError(is_random(draft.name))
    if test.shape_depends_on_values:
        raise InputError(
            f"the shape of {draft.name}'s result depends on the values of its inputs, which a spec can't "
            "say and a kernel can't allocate for. Return a mask or a padded tensor"
        )
    notes = adapt(draft, set(test.operations), libraries)
    return Added(draft.op, draft.notes + notes, test, None)


def is_random(name: str) -> str:
    return (
        f"{name} is random: it draws numbers, or gives other results for the same inputs, so no "
        "kernel could be compared with it. Draw the numbers outside, and pass them in as a tensor"
    )


def adapt(draft: Draft, operations: set[str], libraries: bool) -> list[str]:
    """Fit the rules to what the reference was seen to do."""
    notes, floats = [], [arg for arg in draft.spec["args"].values() if "float" in arg.get("dtype", "")]
    attends = "matmul" in operations and any(map(SELECTING.search, operations))
    if libraries and operations & LIBRARY and operations - LIBRARY:
        draft.spec["allow"] = sorted(operations & LIBRARY)
        notes.append(f"Candidates may leave {' and '.join(draft.spec['allow'])} to PyTorch.")
    if "convolution" in operations and any(arg["dtype"] == "float32" for arg in floats):
        draft.spec["tf32"] = True
        notes.append("TF32 is enough, since PyTorch's own float32 convolutions use it by default.")
    if attends or any("attention" in name for name in operations):
        for arg in floats:
            arg["finite"] = True
        notes.append("Inputs are finite: the reference spreads a NaN through masked terms that a kernel would skip.")
    return notes


def write(op: Op, folder: Path) -> None:
    """The spec comes last: it makes the folder an op."""
    (folder / "blobs" if op.blobs else folder).mkdir(parents=True, exist_ok=True)
    for name, text in op.blobs.items():
        (folder / "blobs" / name).write_bytes(base64.b64decode(text))
    (folder / "reference.py").write_text(op.reference, encoding="utf-8")
    (folder / "spec.toml").write_text(op.spec_text, encoding="utf-8")
