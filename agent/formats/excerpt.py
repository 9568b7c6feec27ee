"""The part of a Python file that a function needs, so that a reference carries no script around it."""

import ast


def defined(statement: ast.stmt) -> set[str]:
    """The module's names that a statement binds or changes."""
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return {statement.name}
    if isinstance(statement, ast.If) and "__name__" in used(statement.test):
        return set()
    names = set()
    for node in ast.walk(statement):
        if isinstance(node, ast.alias):
            names.add((node.asname or node.name).partition(".")[0])
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.Name | ast.Subscript | ast.Attribute) and isinstance(node.ctx, ast.Store):
            names |= used(node) - {"torch"} if not isinstance(node, ast.Name) else {node.id}
    return names


def used(tree: ast.AST) -> set[str]:
    """The names that it reads, but for a function's own arguments and variables."""
    names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    if not isinstance(tree, ast.FunctionDef):
        return names
    own = {node.arg for node in ast.walk(tree.args) if isinstance(node, ast.arg)}
    own |= {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    own -= {name for node in ast.walk(tree) if isinstance(node, ast.Global) for name in node.names}
    return names - own | used(tree.args)


def excerpt(source: str, wanted: set[str]) -> str:
    """The top-level statements that these names depend on, as they were written."""
    body, lines = ast.parse(source).body, source.split("\n")
    wanted = wanted | {"*", "annotations"}
    while True:
        kept = [statement for statement in body if defined(statement) & wanted]
        if (needed := wanted.union(*map(used, kept))) == wanted:
            break
        wanted = needed
    text, end, was_block = "", 0, False
    for statement in kept:
        first = min(node.lineno for node in [statement, *getattr(statement, "decorator_list", [])])
        is_block = isinstance(statement, ast.FunctionDef | ast.ClassDef)
        if first > end:  # statements may share a line
            text += "\n\n" if is_block or was_block else ("\n" if first > end + 1 else "")
            text += "\n".join(lines[first - 1 : statement.end_lineno]) + "\n"
        end, was_block = statement.end_lineno or first, is_block
    return text.lstrip("\n")
