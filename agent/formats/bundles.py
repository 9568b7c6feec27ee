"""A candidate's sources as they must be to run outside Kernelyard, whose loader supplies helpers and finds siblings."""

import ast
import itertools
from pathlib import PurePosixPath

from evaluator import RUNTIME

Sources = dict[str, str]
Import = ast.Import | ast.ImportFrom


def imports(path: str, text: str) -> list[Import]:
    try:
        return [node for node in ast.walk(ast.parse(text)) if isinstance(node, Import)] if path.endswith(".py") else []
    except (SyntaxError, ValueError, RecursionError):  # a failed iteration may be exported too
        return []


def modules(node: Import) -> list[str]:
    return [node.module] if isinstance(node, ast.ImportFrom) and node.module else [each.name for each in node.names]


def with_helpers(files: Sources) -> Sources:
    """Adds `launch` and `extension`, where they are imported and are not the candidate's own."""
    wanted = {name for path, text in files.items() for node in imports(path, text) for name in modules(node)}
    helpers = {}
    if "extension" in wanted and "extension.py" not in files:
        helpers = {
            f"_runtime/{name}": (RUNTIME / name).read_text("utf-8")
            for name in ("cache.py", "extension.py", "launch.py")
        }
        helpers["extension.py"] = (
            "from pathlib import Path\n\nfrom ._runtime.extension import Extension\n\n"
            "load = Extension(Path(__file__).parent, None).load\n"
        )
    if "launch" in wanted:
        helpers["launch.py"] = (RUNTIME / "launch.py").read_text("utf-8")
    return files | {path: text for path, text in helpers.items() if path not in files}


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
