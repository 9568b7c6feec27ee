"""A FlashInfer Trace or SOL-ExecBench solution as a candidate."""

import ast
import contextlib
import re
import shlex
from collections.abc import Callable
from pathlib import Path

from agent.formats.files import checked, read_json
from agent.formats.results import Result
from agent.formats.schema import Options, Solution
from agent.templating import render_template
from evaluator import SOURCE_SUFFIXES, Candidate, InputError, Op, candidate_from

LANGUAGES = ("triton", "cuda", "cuda_cpp", "cpp", "cutlass", "python", "pytorch", "cublas", "cudnn")
ADAPTER = "solution_adapter.py"


def read_solution(path: Path) -> Solution:
    solution = checked(Solution, read_json(path), str(path))
    if others := [name for name in solution.spec.languages if name not in LANGUAGES]:
        raise InputError(f"{path}: spec: the language {others[0]} can't be judged; Triton and CUDA can")
    return solution


def from_solution(solution: Solution, op: Op, results: Callable[[], list[Result]]) -> Candidate:
    """Its sources stay as they are. One that is not called as the reference is gets an adapter beside them."""
    files = {source.path.removeprefix("./"): source.content for source in solution.sources}
    file, _, function = solution.spec.entry_point.removeprefix("./").partition("::")
    function, options = function or "run", None if file.endswith(".py") else solution.spec.compile_options
    if len(files) < len(solution.sources) or ADAPTER in files:
        raise InputError("sources: two of them have the same path")
    if file not in files:
        raise InputError(f"spec.entry_point: {file} is not among the sources")
    files = {name: text for name, text in files.items() if name == file or not name.lower().endswith((".md", ".txt"))}
    passing = solution.spec.destination_passing_style
    if passing is None:
        passing = takes_destinations(files, file, function, op)
    flags = build_flags(options or Options(cuda_cflags=[], ld_flags=[]), "".join(files.values()))
    if not passing and not any(flags.values()):
        return candidate_from(files, f"{file}:{function}")
    candidate_from(files, f"{file}:{function}")  # the adapter quotes these names, so they are checked first
    original = {"entry_point": f"{file}::{function}", "destination_passing_style": passing}
    adapter = render_template(
        "solution_adapter.py.j2",
        original=original | ({"compile_options": as_written(options)} if options else {}),
        module=file.removesuffix(".py").replace("/", ".") if file.endswith(".py") else None,
        function=function,
        flags=flags,
        spec=op.spec,
        results=[each for each in results() if each.name not in op.spec.args] if passing else None,
    )
    return candidate_from(files | {ADAPTER: adapter}, f"{ADAPTER}:run")


def build_flags(options: Options, code: str) -> dict[str, list[str]]:
    """The arguments of `extension.load`. A machine without a GPU has no driver to link, so only its callers do."""
    calls_driver = re.search(r"\bcu[A-Z][a-z]", code)
    return {
        "cxx_flags": compiler_flags(options.cflags),
        "cuda_flags": compiler_flags(options.cuda_cflags),
        "link_flags": [shlex.quote(word) for word in options.ld_flags if word != "-lcuda" or calls_driver],
    }


def compiler_flags(words: list[str]) -> list[str]:
    """In the spelling that the build looks for. A standard before C++20 gives way to what PyTorch's headers need."""
    line = re.sub(r"(?<!\S)-I ", "-I", shlex.join(words))
    line = re.sub(r"(?<!\S)--?std[= ]", "-std=", line)
    return [shlex.quote(word) for word in shlex.split(line) if not re.fullmatch(r"-std=\w+\+\+1\w", word)]


def as_written(options: Options) -> dict[str, list[str]]:
    """For an export, whose reader splits the flags again."""
    return {name: list(map(shlex.quote, words)) for name, words in options.model_dump().items()}


def takes_destinations(files: dict[str, str], file: str, function: str, op: Op) -> bool:
    """Where the file does not say: today that means yes, and in 2025 it meant no. The source tells which."""
    if not file.endswith(".py"):
        code = "".join(text for name, text in files.items() if name.endswith(SOURCE_SUFFIXES))
        bound = re.search(rf'"{function}"\s*,\s*&?([\w:]+)', code)
        return "TVM_FFI_DLL_EXPORT" in code or bool(
            re.search(rf"\bvoid\s+{bound[1] if bound else function}\s*\(", code)
        )
    with contextlib.suppress(SyntaxError, ValueError, RecursionError):  # the evaluator will say where
        for node in ast.parse(files[file]).body:
            if isinstance(node, ast.FunctionDef) and node.name == function:
                required = len(node.args.posonlyargs + node.args.args) - len(node.args.defaults)
                returns = any(isinstance(each, ast.Return) and each.value for each in ast.walk(node))
                return required > len(op.spec.args) or not returns
    return False
