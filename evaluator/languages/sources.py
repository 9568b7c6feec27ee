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


def python_of(files: Mapping[str, str]) -> list[Mentions]:
    return [mentions(text) for name, text in files.items() if name.endswith(".py")]
