"""JSON and JSON Lines as people save them, with errors that name the file, the place and the cause."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError, model_validator

from evaluator import InputError, read_text

MAX_BYTES = 10**8


class Lenient(BaseModel):
    """A model whose keys may be in any letter case.

    Unknown keys, and null where there is a default, are passed over.
    """

    @model_validator(mode="before")
    @classmethod
    def plain_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        lowered = {str(key).strip().lower(): item for key, item in data.items()}
        required = {name for name, field in cls.model_fields.items() if field.is_required()}
        return cls.renamed({key: item for key, item in lowered.items() if item is not None or key in required})

    @classmethod
    def renamed(cls, data: dict[str, Any]) -> Any:
        """For older and related forms."""
        return data


Model = TypeVar("Model", bound=BaseModel)


def parsed(text: str, path: Path, line: int = 1) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}:{line + error.lineno - 1}:{error.colno}: not valid JSON: {error.msg}") from None
    except (RecursionError, ValueError):
        raise InputError(f"{path}:{line}: not usable JSON: it is nested too deeply, or a number is too long") from None


def checked(model: type[Model], data: Any, place: str) -> Model:
    try:
        return model.model_validate(data)
    except ValidationError as error:
        problem = max(error.errors(), key=lambda each: len(each["loc"]))
        where = ".".join(map(str, problem["loc"]))
        cause = "is missing" if problem["type"] == "missing" else problem["msg"].removeprefix("Value error, ")
        raise InputError(f"{place}: {where + ': ' if where else ''}{cause}") from None


def read_json(path: Path) -> Any:
    return parsed(read_text(path, MAX_BYTES, "a JSON file"), path)


def read_lines(path: Path) -> Iterator[tuple[str, Any]]:
    """Each line's place and value."""
    for number, line in enumerate(read_text(path, MAX_BYTES, "a JSON Lines file").split("\n"), 1):
        if line.strip():
            yield f"{path}:{number}", parsed(line, path, number)


def has_key(data: Any, key: str) -> bool:
    return isinstance(data, dict) and any(name.strip().lower() == key for name in data)


def found_in(folder: Path, suffix: str) -> list[Path]:
    """At any depth, but in no hidden folder."""
    paths = (path for path in folder.rglob("*") if path.suffix.lower() == suffix and path.is_file())
    return sorted(path for path in paths if not any(part[0] == "." for part in path.relative_to(folder).parts))
