"""A workspace: its folders, its settings and its ops."""

import contextlib
import difflib
import os
import re
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from agent.identity import RECORD, as_recorded
from evaluator import (
    TRAINING,
    Candidate,
    InputError,
    Objective,
    Op,
    described,
    is_source_name,
    read_candidate,
    read_op,
    read_text,
)

LITTER = re.compile(r"(^|/)([.#]|__pycache__/)|(~|\.(orig|rej|bak|pyc))$")
Api = Literal["chat", "responses"]


class Prices(BaseModel):
    """What a model costs, for a million tokens."""

    model_config = ConfigDict(extra="forbid")

    input: float = Field(ge=0, allow_inf_nan=False)
    output: float = Field(ge=0, allow_inf_nan=False)
    cached: float | None = Field(default=None, ge=0, allow_inf_nan=False)  # by default, the price of any input


class Settings(BaseModel):
    """A workspace's settings: `[tool.agent]` in its pyproject.toml."""

    model_config = ConfigDict(extra="forbid")

    package: str = Field(default="kernels", pattern=r"^[A-Za-z_]\w*$")
    model: str | None = None
    base_url: str | None = None
    api: Api = "chat"
    model_command: str | None = None
    prices: Prices | None = None
    parallel: int | None = Field(default=None, ge=1, le=256)
    prompt_tokens: int = Field(default=32_000, ge=1000)
    sweep: int = Field(default=8, ge=0)
    request: dict[str, Any] = {}
    objective: Objective = "gpu"
    no_more_memory: bool = False  # a win for training may take no more memory than the champion
    target: str = Field(default="sm_90", pattern=r"^sm_\d{2,3}$")
    timeout: float = Field(default=60, gt=0, allow_inf_nan=False)
    memory_gb: float = Field(default=16, gt=0)


def present(folder: Path) -> list[str]:
    """The files in a folder, without what editors, file managers and Python leave beside them."""
    names = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    return sorted(name for name in names if not LITTER.search(name))


def text_of(path: Path) -> str | None:
    """For comparing a file with what was written there. None if there is no such file."""
    return path.read_text("utf-8", "replace") if path.is_file() else None


def has_gradients(spec: Path) -> bool:
    """A spec that can't be read has none. The commands that work on its op say what is wrong with it."""
    with contextlib.suppress(InputError, ValueError, RecursionError):
        text = read_text(spec, 10**6, "a spec")
        return "gradients" in text and bool(tomllib.loads(text).get("gradients"))
    return False


def stock(folder: str) -> Path:
    """The `ops` or `prompts` that come with the tool: inside the package in a wheel, beside it in a checkout."""
    packaged = Path(__file__).parent / f"stock_{folder}"
    return packaged if packaged.is_dir() else Path(__file__).parent.parent / folder


def stock_kernels() -> Path:
    installed = Path(__file__).parent.parent
    return installed / ("kernelyard" if stock("ops").name == "stock_ops" else "kernels")


@dataclass(frozen=True)
class Workspace:
    """A folder with ops, their history and their promoted kernels."""

    root: Path
    settings: Settings

    def op_names(self) -> list[str]:
        """An op that has `gradients` comes with a second, for training."""
        specs = {path.parent.name: path for path in self.root.glob("ops/*/spec.toml")}
        return sorted({*specs, *(name + TRAINING for name, path in specs.items() if has_gradients(path))})

    def folder_of(self, op: str) -> str:
        """Its folder in ops/."""
        return op if (self.root / "ops" / op / "spec.toml").exists() else op.removesuffix(TRAINING)

    def recorded_ops(self) -> list[str]:
        return sorted(
            path.name for path in self.root.glob("history/*/") if any(map(RECORD.fullmatch, os.listdir(path)))
        )

    def known(self, name: str, also: tuple[str, ...] = ()) -> str:
        if name not in (names := [*self.op_names(), *also]):
            close = difflib.get_close_matches(name.lower(), names, 1)
            hint = f"Did you mean {close[0]}? " if close else ""
            raise InputError(
                f"there is no op {name!r} in this workspace. {hint}`agent ops` lists them; "
                "a new one needs ops/NAME/spec.toml and reference.py"
            )
        return name

    def op(self, name: str) -> Op:
        op = read_op(self.root / "ops" / self.folder_of(self.known(name)))
        if op.spec.gradients and self.folder_of(twin := op.for_training.name) == twin:
            raise InputError(f"ops/{twin} has the name that {op.name} needs for its `gradients`. Rename it")
        return as_recorded(self.root, op if op.name == name else op.for_training)

    def starts(self, op: str) -> list[Candidate]:
        """Each file or folder in ops/<op>/start/. For training: those with a backward, and those in start_training/."""

        def within(folder: str) -> list[Candidate]:
            paths = sorted(self.root.glob(f"ops/{self.folder_of(op)}/{folder}/[!._]*"))
            return [read_candidate(path) for path in paths if path.is_dir() or path.suffix == ".py"]

        if self.folder_of(op) == op:
            return within("start")
        return [each for each in within("start") if each.mentions_backward] + within(f"start{TRAINING}")

    def op_files(self, op: Op) -> list[str]:
        """The files that make up an op, by their paths in the workspace. Its spec and its reference come first."""
        folders = ("start", f"start{TRAINING}")
        starts = [f"{each}/{name}" for each in folders for name in present(self.root / "ops" / op.folder / each)]
        names = ["spec.toml", "reference.py", "rivals.py", *(f"blobs/{name}" for name in op.blobs)]
        return [f"ops/{op.folder}/{name}" for name in [*names, *filter(is_source_name, starts)]]

    def kernels(self, op: str) -> Path:
        return self.root / "kernels" / op

    def is_promoted(self, op: str) -> bool:
        return (self.kernels(op) / "routes.json").exists()


def find_workspace(start: Path | None = None) -> Workspace:
    start = (start or Path.cwd()).resolve()
    for folder in [start, *start.parents]:
        if (path := folder / "pyproject.toml").is_file():
            try:
                tools = tomllib.loads(read_text(path, 10**6, "a pyproject.toml")).get("tool")
                if isinstance(tools, dict) and "agent" in tools:
                    return Workspace(folder, Settings.model_validate(tools["agent"]))
            except tomllib.TOMLDecodeError as error:
                raise InputError(f"{path} is not valid TOML: {error}. Correct it") from None
            except ValidationError as error:
                known = ", ".join(Settings.model_fields)
                raise InputError(f"{path}, [tool.agent]: {described(error)}. The settings are {known}") from None
    raise InputError(
        f"{start} is not in a workspace: no pyproject.toml here or above has [tool.agent]. "
        "Change into one, or make one with `agent init DIR`"
    )
