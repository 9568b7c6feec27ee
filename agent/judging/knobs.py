"""Knobs: a candidate lists their values in `KNOBS = {...}`, and sets each as a constant of the same name."""

import ast
from typing import Any

from evaluator import Candidate

Config = dict[str, Any]


def constants(candidate: Candidate) -> dict[str, ast.expr]:
    """The right-hand sides of the main file's top-level assignments."""
    try:
        body = ast.parse(candidate.files[candidate.main]).body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return {}
    single = [node for node in body if isinstance(node, ast.Assign) and len(node.targets) == 1]
    pairs = [(node.targets[0], node.value) for node in single]
    pairs += [(node.target, node.value) for node in body if isinstance(node, ast.AnnAssign) and node.value]
    return {target.id: value for target, value in pairs if isinstance(target, ast.Name)}


def literal(node: ast.expr | None) -> Any:
    try:
        return ast.literal_eval(node) if node else None
    except (ValueError, TypeError):
        return None


def knobs(candidate: Candidate) -> dict[str, list[Any]]:
    """A knob that has no constant, or no plain values, is passed over."""
    found = constants(candidate)
    declared = literal(found.get("KNOBS"))
    return {
        name: list(dict.fromkeys(values))
        for name, values in (declared.items() if isinstance(declared, dict) else ())
        if isinstance(values, list | tuple) and values and all(isinstance(each, int | float | str) for each in values)
        if isinstance(literal(found.get(name)), int | float | str)
    }


def config_of(candidate: Candidate) -> Config:
    found = constants(candidate)
    return {name: literal(found[name]) for name in knobs(candidate)}


def frozen(candidate: Candidate, config: Config) -> Candidate:
    """The same source with these values written into it."""
    found = constants(candidate)
    lines = candidate.files[candidate.main].encode().splitlines(keepends=True)  # the parser counts columns in bytes
    for name in sorted(config, key=lambda name: (found[name].lineno, found[name].col_offset), reverse=True):
        node = found[name]
        if literal(node) != config[name]:
            text = repr(config[name]).replace("'", '"') if str(config[name]).isidentifier() else repr(config[name])
            first, last = node.lineno - 1, (node.end_lineno or node.lineno) - 1
            lines[first : last + 1] = [
                lines[first][: node.col_offset] + text.encode() + lines[last][node.end_col_offset :]
            ]
    return Candidate(files=candidate.files | {candidate.main: b"".join(lines).decode()}, entry=candidate.entry)


def family(candidate: Candidate) -> str:
    """The same for all configurations of one source."""
    return frozen(candidate, {name: values[0] for name, values in knobs(candidate).items()}).hash


def spelled(config: Config) -> str:
    return " ".join(f"{name}={value!r}" for name, value in config.items())
