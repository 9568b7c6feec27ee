"""A candidate's faults, and how exceptions and compilers' logs become short messages with a file and a line."""

import contextlib
import re
import traceback
from collections.abc import Iterator
from pathlib import Path

import torch
from triton.compiler.errors import CompilationError
from triton.runtime.errors import InterpreterError, OutOfResources, PTXASError

from evaluator.runtime.launch import CompileError, NoToolkit
from evaluator.spec.records import Status

MAX_REASON = 2000
WANTS_GPU = re.compile(r"cuda|nvidia|\bgpu\b|active drivers?|SimpleNamespace", re.IGNORECASE)
BUILD_FAILED = re.compile(r"Error building extension|ninja exited with status")
MISSING_HEADER = re.compile(r"^(/\S+?):[\d:]+ fatal error: (\S+): No such file", re.MULTILINE)
KEEPS_BINARY = re.compile(r"(=|return) *[\w.]+(\[.+\]|\.warmup|\.run)\(")  # without a GPU, a launch returns None


class Rejected(Exception):
    """The evaluation ends with this status."""

    def __init__(self, status: Status, reason: str) -> None:
        self.status = status
        self.reason = reason if len(reason) <= MAX_REASON else reason[:MAX_REASON] + " ..."
        super().__init__(self.reason)


class TooLarge(Exception):
    """The card can't hold a case. That is nobody's fault."""


def own_frames(error: BaseException | None, folder: Path) -> list[traceback.FrameSummary]:
    frames = traceback.extract_tb(error.__traceback__) if error else traceback.extract_stack()
    return [frame for frame in frames if frame.filename.startswith(str(folder))]


def place(error: BaseException | None, folder: Path) -> str:
    """`file:line: ` of the candidate's innermost frame, in an exception or else in the present stack."""
    frames = own_frames(error, folder)
    return f"{Path(frames[-1].filename).relative_to(folder)}:{frames[-1].lineno}: " if frames else ""


def compiler_lines(log: str) -> str:
    """The first few errors of a C++ or CUDA compiler, each with the line of source that follows it."""
    lines = [line.rstrip() for line in log.splitlines()]
    at = [n for n, line in enumerate(lines) if re.search(r"\b(error|fatal)\b.*:|undefined (ref|symbol)", line)]
    at = [n for n in at if not lines[n].startswith(("Error building", "["))][:4]
    kept = sorted({*at, *(n + 1 for n in at if lines[n + 1 : n + 2] and lines[n + 1].startswith(" "))})
    text = "\n".join(lines[n][:300] for n in kept) or log[-600:]
    return re.sub(r"^(\S+)\((\d+)\):", r"\1:\2:", text, flags=re.MULTILINE)


def triton_message(error: BaseException, folder: Path) -> str:
    """Triton counts lines from a function's `def`, and nests an error in each caller. Find the candidate's own line."""
    where, message = "", ""
    cause: BaseException | None = error
    while cause:
        text = cause.error_message if isinstance(cause, CompilationError) else f"{type(cause).__name__}: {cause}"
        message = text or message
        if isinstance(cause, CompilationError) and cause.src and hasattr(cause.node, "lineno"):
            for path in folder.rglob("*.py"):
                before, found, _ = path.read_text("utf-8").partition(cause.src.strip())
                if found:
                    line = cause.src.splitlines()[cause.node.lineno - 1].strip()
                    where = f"{path.relative_to(folder)}:{before.count(chr(10)) + cause.node.lineno}: {{}}\n    {line}"
        cause = cause.__cause__
    return where.replace("{}", message, 1) if where else place(error, folder) + message


def rejection(error: BaseException, folder: Path, loading: bool = False) -> Rejected:
    said = f"{type(error).__name__}: {str(error).strip()}".split("\nCUDA kernel errors")[0].split("\nSearch for")[0]
    if isinstance(error, NoToolkit):
        return Rejected("unchecked", str(error))
    if (lack := MISSING_HEADER.search(said)) and not lack[1].startswith(str(folder)):
        return Rejected("unchecked", f"this machine lacks {lack[2]}, which {lack[1]} includes; install its package")
    if isinstance(error, torch.OutOfMemoryError):
        return Rejected("unchecked", f"{place(error, folder)}the GPU ran out of memory")
    if isinstance(error, InterpreterError):
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        return Rejected("unchecked", f"Triton's interpreter can't run this: {place(cause, folder)}{cause!r}")
    if isinstance(error, SyntaxError):
        text = f"{error.filename}:{error.lineno}: {error.msg}\n    {(error.text or '').strip()}"
    elif isinstance(error, CompilationError):
        text = triton_message(error, folder)
    elif isinstance(error, CompileError) or BUILD_FAILED.search(said):
        text = compiler_lines(str(error))
    elif loading or isinstance(error, OutOfResources | PTXASError) or "PassManager::run failed" in said:
        text = place(error, folder) + said
    else:
        return Rejected("crashed", (place(error, folder) + said).replace(f"{folder}/", ""))
    return Rejected("compile_error", text.replace(f"{folder}/", ""))


def wants_gpu(error: BaseException, folder: Path) -> bool:
    if isinstance(error, SyntaxError | CompileError | NameError | InterpreterError):
        return False
    if isinstance(error, ImportError):
        return bool(re.search(r"lib(cuda|nv)\w*\.so", str(error)))
    if "NoneType" in str(error) and any(KEEPS_BINARY.search(path.read_text("utf-8")) for path in folder.rglob("*.py")):
        return True
    lines = [frame.line or "" for frame in own_frames(error, folder)[-1:]]
    return any(WANTS_GPU.search(text) for text in [str(error), *lines])


@contextlib.contextmanager
def blamed(folder: Path, gpu: bool = True, loading: bool = False) -> Iterator[None]:
    """Whatever is raised inside is the fault of the candidate in `folder`, unless it only lacks a GPU."""
    try:
        yield
    except Rejected:
        raise
    except BaseException as error:
        found = rejection(error, folder, loading)
        if not gpu and not BUILD_FAILED.search(str(error)) and wants_gpu(error, folder):
            found = Rejected("unchecked", f"the candidate needs a GPU to run: {found.reason}")
        raise found from error
