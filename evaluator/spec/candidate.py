"""A candidate: source files and the function to call."""

import hashlib
import os
import re
import symtable
import warnings
from pathlib import Path, PurePosixPath

from pydantic import BaseModel, ConfigDict

from evaluator.languages import Language, language_of
from evaluator.languages.sources import mentions
from evaluator.spec.errors import InputError
from evaluator.spec.files import read_text

MAX_CANDIDATE_BYTES = 500_000
MAX_CANDIDATE_FILES = 32
SUFFIXES = (".py", ".cu", ".cuh", ".cpp", ".cc", ".cxx", ".h", ".hpp")
NAMES_CUDA = re.compile(r"""["']([\w.-]+\.(?:cu|cuh|h|hpp))["']""")
DEFINES_RUN = re.compile(r"^(def run\b|run *[=:]|from .* import .*\brun\b)", re.MULTILINE)
OWN_BACKWARD = re.compile(r"autograd\.Function|register_autograd|autograd import .*Function")
BINDS_UNSEEN = re.compile(r"import\s*\*|\b(globals|locals|vars|exec|setattr|__getattr__|__dict__|sys\.modules)\b")


class Candidate(BaseModel):
    """One implementation of an op: source files, and the function to call."""

    model_config = ConfigDict(frozen=True)

    files: dict[str, str]
    entry: str  # file:function

    @property
    def hash(self) -> str:
        return hashlib.sha256(ascii((sorted(self.files.items()), self.entry)).encode()).hexdigest()[:12]

    @property
    def main(self) -> str:
        return self.entry.partition(":")[0]

    @property
    def form(self) -> Language:
        return language_of(self.files, self.main)

    @property
    def language(self) -> str:
        return self.form.name

    @property
    def mentions_backward(self) -> bool:
        return any(map(OWN_BACKWARD.search, self.files.values()))

    def missing_entry(self, args: list[str]) -> str | None:
        """What to do, if it surely lacks the function to call. In any doubt it is for its build to find out."""
        function = self.entry.partition(":")[2]
        if not self.main.endswith(".py"):
            is_named = any(re.search(rf"\b{re.escape(function)}\b", text) for text in self.files.values())
            return None if is_named else f'it binds no function `{function}`. Bind yours as `m.def("{function}", ...)`'
        if may_define(self.files.get(self.main, ""), function):
            return None
        return f"it defines no function `{function}`. Name the one to call `{function}({', '.join(args)})`"

    def write(self, folder: Path) -> None:
        for name, text in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text, encoding="utf-8")


def may_define(source: str, name: str) -> bool:
    try:
        with warnings.catch_warnings(action="ignore"):
            module = symtable.symtable(source, "candidate", "exec")
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return True
    return name in module.get_identifiers() or bool(BINDS_UNSEEN.search(source))


def is_source_name(name: str) -> bool:
    plain = len(name) < 200 and all(re.fullmatch(r"\w[\w.+-]*", part, re.ASCII) for part in name.split("/"))
    return plain and name.endswith(SUFFIXES)


def candidate_from(files: dict[str, str], entry: str | None = None) -> Candidate:
    """`entry` is file:function; by default the `run` of the main file."""
    if len(files) > MAX_CANDIDATE_FILES:
        raise InputError(f"a candidate may have {MAX_CANDIDATE_FILES} files at most, not {len(files)}")
    if sum(len(text.encode(errors="replace")) for text in files.values()) > MAX_CANDIDATE_BYTES:
        raise InputError(f"a candidate may have {MAX_CANDIDATE_BYTES:,} bytes at most")
    for name, text in files.items():
        if not is_source_name(name) or any(str(up) in files for up in PurePosixPath(name).parents):
            raise InputError(
                f"{name!r} is no name for a source file: use a plain one that ends in {', '.join(SUFFIXES)}"
            )
        if re.search("[\0\ud800-\udfff]", text):
            raise InputError(f"{name} holds characters that are not text")
    files = {
        name: re.sub("\r\n?", "\n", text.lstrip("\ufeff")) for name, text in files.items()
    }  # as they are read back
    return Candidate(files=dict(sorted(files.items())), entry=entry or f"{main_file(files)}:run")


def main_file(files: dict[str, str]) -> str:
    python = [name for name in files if name.endswith(".py")]
    runners = [name for name in python if DEFINES_RUN.search(files[name])]
    bindings = [name for name, text in files.items() if name.endswith((".cpp", ".cu")) and "PYBIND11_MODULE" in text]
    choices = runners or bindings or python
    usual = [name for name in ("kernel.py", "main.py", "main.cpp") if name in choices]
    if len(choices) == 1 or usual:
        return (usual or choices)[0]
    if choices:
        raise InputError(f"can't tell which of {', '.join(choices)} to call: name the one with `run` kernel.py")
    raise InputError("the candidate has nothing to call: it needs a .py file that defines `run`, or a main.cpp")


def named_sources(path: Path) -> list[str]:
    text = read_text(path, MAX_CANDIDATE_BYTES, "a candidate")
    if path.suffix.lower() == ".py":
        text = " ".join(f'"{each}"' for each in mentions(text).strings)
    return NAMES_CUDA.findall(text)


def read_candidate(path: Path) -> Candidate:
    """A folder of sources, or one file. A launcher brings along the CUDA files that it names, and their headers."""
    if path.is_dir():
        found = (file for file in path.rglob("*") if file.suffix in SUFFIXES and file.is_file())
        visible = (file for file in found if not any(part[0] == "." for part in file.relative_to(path).parts))
        paths = {file.relative_to(path).as_posix(): file for _, file in zip(range(1000), visible, strict=False)}
        if len(paths) > MAX_CANDIDATE_FILES:
            raise InputError(f"{path}: a candidate may have {MAX_CANDIDATE_FILES} files at most")
    else:
        paths = {"kernel.py" if path.suffix.lower() == ".py" else path.name: path}
        unread = [path]
        while unread and len(paths) <= MAX_CANDIDATE_FILES:
            for name in named_sources(unread.pop()):
                if name not in paths and os.path.isfile(path.parent / name):
                    paths[name] = path.parent / name
                    unread.append(paths[name])
    files = {name: read_text(file, MAX_CANDIDATE_BYTES, "a candidate") for name, file in paths.items()}
    try:
        return candidate_from(files)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
