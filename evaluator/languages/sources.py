"""What a Python source imports, calls and quotes. Its comments and docstrings say nothing of what it is."""

import ast
import functools
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass
class Mentions:
    """The modules that a source imports, the functions that it calls, and its strings."""

    imports: set[str] = field(default_factory=set)
    imported_names: set[str] = field(default_factory=set)  # in full, as `os.path.join`, however they are reached
    calls: set[str] = field(default_factory=set)
    strings: list[str] = field(default_factory=list)


@functools.lru_cache(maxsize=256)
def mentions(source: str) -> Mentions:
    found = Mentions()
    try:
        with warnings.catch_warnings(action="ignore"):
            nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError, RecursionError, MemoryError):  # its builder will say what is wrong
        return found
    found.imported_names = imported_names(nodes)
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    for node in nodes:
        if isinstance(node, ast.Import):
            found.imports |= {each.name for each in node.names}
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            found.imports.add(node.module)
        elif isinstance(node, ast.Call):
            found.calls.add(getattr(node.func, "attr", None) or getattr(node.func, "id", ""))
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in docstrings:
            found.strings.append(node.value)
    return found


def imported_names(nodes: list[ast.AST]) -> set[str]:
    """What import statements name, and the attributes that are read from it."""
    names: set[str] = set()
    bound: dict[str, str] = {}  # what each variable stands for
    for node in nodes:
        if isinstance(node, ast.Import):
            names |= {each.name for each in node.names}
            bound |= {each.asname: each.name for each in node.names if each.asname}
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names |= {f"{node.module}.{each.name}" for each in node.names}
            bound |= {each.asname or each.name: f"{node.module}.{each.name}" for each in node.names}
    bound |= {package: package for name in names if (package := name.partition(".")[0]) not in bound}
    for node in nodes:
        attributes: list[str] = []
        while isinstance(node, ast.Attribute):
            attributes.insert(0, node.attr)
            node = node.value
        if isinstance(node, ast.Name) and node.id in bound:
            names.add(".".join([bound[node.id], *attributes]))
    return names


def python_of(files: Mapping[str, str]) -> list[Mentions]:
    return [mentions(text) for name, text in files.items() if name.endswith(".py")]
