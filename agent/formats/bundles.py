"""A candidate's sources as they must be to run outside Kernelyard, whose loader supplies helpers and finds siblings."""

import ast
import itertools
from collections.abc import Sequence
from pathlib import PurePosixPath

from evaluator import RUNTIME, Candidate, may_define

Sources = dict[str, str]
Import = ast.Import | ast.ImportFrom

HELPERS = {
    "launch": "from ._runtime.launch import *\n",
    "extension": (
        "from pathlib import Path\n\nfrom ._runtime.extension import Extension\n\n"
        "load = Extension(Path(__file__).parent, None).load\n"
    ),
}


def imports(path: str, text: str) -> list[Import]:
    try:
        return [node for node in ast.walk(ast.parse(text)) if isinstance(node, Import)] if path.endswith(".py") else []
    except (SyntaxError, ValueError, RecursionError):  # a failed iteration may be exported too
        return []


def modules(node: Import) -> list[str]:
    return [node.module] if isinstance(node, ast.ImportFrom) and node.module else [each.name for each in node.names]


def from_runtime(name: str) -> Sources:
    """A module of the runtime, with those that it imports."""
    text = (RUNTIME / f"{name}.py").read_text("utf-8")
    needed = [node.module for node in imports(".py", text) if isinstance(node, ast.ImportFrom) and node.level]
    return {f"_runtime/{name}.py": text} | {path: it for each in needed for path, it in from_runtime(str(each)).items()}


def with_helpers(files: Sources) -> Sources:
    """Adds `launch` and `extension`, where they are imported and are not the candidate's own."""
    wanted = {name for path, text in files.items() for node in imports(path, text) for name in modules(node)}
    helpers: Sources = {}
    for name, text in HELPERS.items():
        if name in wanted and f"{name}.py" not in files:
            helpers |= from_runtime(name) | {f"{name}.py": text}
    return files | {path: text for path, text in helpers.items() if path not in files}


def equipped(candidate: Candidate, constants: Sequence[int]) -> Candidate:
    """With an entry that packs weights and sets Triton's allocator, if it relies on the loader for either."""
    makes_descriptors = any("make_tensor_descriptor" in text for text in candidate.files.values())
    prepares = constants and may_define(candidate.files[candidate.main], "prepare")
    if not candidate.main.endswith(".py") or not (makes_descriptors or prepares):
        return candidate
    main = PurePosixPath(candidate.main)
    entry = main.with_name(f"_equipped_{main.name}")
    text = (
        f"from {'.' * len(main.parts)}_runtime.equip import equipped\nfrom . import {main.stem} as module\n\n"
        f"run = equipped(module, {candidate.entry.partition(':')[2]!r}, {[*constants]}, {makes_descriptors})\n"
    )
    return Candidate(files=from_runtime("equip") | candidate.files | {str(entry): text}, entry=f"{entry}:run")


def as_package(files: Sources, main: str) -> Sources:
    """Makes the sources' imports of each other relative. A plain import looks beside the entry, then at the top."""
    paths = [PurePosixPath(path).with_suffix("").parts for path in files if path.endswith(".py")]
    homes = {
        parts[len(home)]: home
        for home in ((), PurePosixPath(main).parent.parts)
        for parts in paths
        if parts[: len(home)] == home and len(parts) > len(home)
    }
    return {path: relative(path, text, homes) for path, text in files.items()}


def relative(path: str, text: str, homes: dict[str, tuple[str, ...]]) -> str:
    def place(module: str) -> list[str] | None:
        parts = module.split(".")
        return [*homes[parts[0]], *parts] if parts[0] in homes else None

    def taking(parts: list[str], name: str | None) -> str:
        return f"from {dots}{'.'.join(parts[:-1])} import {parts[-1]}" + (f" as {name}" if name else "")

    def statements(each: ast.alias) -> list[str]:
        if not (parts := place(each.name)):
            return [f"import {ast.unparse(each)}"]
        if each.asname or "." not in each.name:
            return [taking(parts, each.asname)]
        top = each.name.partition(".")[0]  # `import a.b` loads b, and binds a
        return [taking(parts, top), taking([*homes[top], top], None)]

    dots, data = "." * (path.count("/") + 1), text.encode()
    starts = [0, 0, *itertools.accumulate(map(len, data.splitlines(keepends=True)))]  # by line, in bytes as ast counts
    for node in sorted(imports(path, text), key=lambda node: (node.lineno, node.col_offset), reverse=True):
        if isinstance(node, ast.Import) and any(map(place, modules(node))):
            new = "; ".join(line for each in node.names for line in statements(each))
        elif isinstance(node, ast.ImportFrom) and not node.level and (parts := place(node.module or "")):
            new = f"from {dots}{'.'.join(parts)} import {', '.join(map(ast.unparse, node.names))}"
        else:
            continue
        assert node.end_lineno and node.end_col_offset
        start, end = starts[node.lineno] + node.col_offset, starts[node.end_lineno] + node.end_col_offset
        data = data[:start] + new.encode() + data[end:]
    return data.decode()
