"""An op as it travels: the text of its spec and of its reference."""

import ast
import base64
import contextlib
import functools
import hashlib
import itertools
import tomllib
from pathlib import Path

from pydantic import BaseModel, ConfigDict, ValidationError

from evaluator.spec.candidate import Candidate
from evaluator.spec.errors import InputError, Unjudged
from evaluator.spec.files import read_text
from evaluator.spec.parts import identifier
from evaluator.spec.schema import Spec

MAX_SPEC_BYTES = 256_000
TRAINING = "_training"  # after an op's name: the op that is its forward and its backward
MAX_BLOB_BYTES = 32 * 2**20  # of all an op's recorded inputs, which travel with each job


class Op(BaseModel):
    """A function to make fast: its spec and its reference, as text."""

    model_config = ConfigDict(frozen=True)

    name: str
    spec_text: str
    reference: str
    blobs: dict[str, str] = {}  # the files of recorded inputs by name, in base64
    earlier_reference: str = ""  # the same code in the words that stored hashes were made from
    training: bool = False  # its candidates are judged and timed with their backward

    @property
    def spec(self) -> Spec:
        return parse_spec(self.spec_text, self.training)

    @property
    def folder(self) -> str:
        """Its folder in ops/."""
        return self.name.removesuffix(TRAINING) if self.training else self.name

    @property
    def for_training(self) -> "Op":
        """The same spec and reference, with a history and routes of its own."""
        return self.model_copy(update={"name": self.folder + TRAINING, "training": True})

    @property
    def is_sought(self) -> bool:
        """Plans and `--all` leave out the inference of an op that is for training only."""
        return self.training or not self.spec.training.get("only")

    @property
    def hashed_reference(self) -> str:
        is_same = self.earlier_reference and code_of(self.earlier_reference) == code_of(self.reference)
        return self.earlier_reference if is_same else self.reference

    @property
    def hash(self) -> str:
        """Changes with anything that bears on a verdict, and not with comments, the description or counts of calls.

        What a spec says of training leaves the champions of inference as they are.
        """
        unrelated = {"description", "training", *(() if self.training else ["gradients"])}
        meaning = self.spec.model_dump(exclude=unrelated, exclude_defaults=True)
        for workload, key in itertools.product(meaning["workloads"], {"calls", "made_up"} & self.spec.usage_keys):
            workload.pop(key, None)
        blobs = "".join(digest(text) for _, text in sorted(self.blobs.items()))
        return hashlib.sha256(f"{meaning!r}\n{self.hashed_reference}{blobs}".encode()).hexdigest()[:12]

    @property
    def baseline(self) -> Candidate:
        """What the entry point runs where no kernel has won."""
        return Candidate(files={"reference.py": self.reference}, entry=f"reference.py:{self.spec.baseline}")


@functools.lru_cache(maxsize=256)
def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


@functools.lru_cache(maxsize=256)
def code_of(source: str) -> str:
    """What is left of Python without its comments, docstrings and layout."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return source
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node) is not None:
            del node.body[0]
    return ast.dump(tree)


def described(error: ValidationError) -> str:
    """The first complaint, with its place. A misspelt key explains the rest; of a union's, the deepest says most."""
    problems = sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    first = [problem for problem in problems if problem["loc"][:2] == problems[0]["loc"][:2]]
    problem = max(first, key=lambda problem: len(problem["loc"]))
    parts = [str(part) for part in problem["loc"] if str(part).isidentifier() and part not in ("Axis", "int", "str")]
    message = "unknown key" if problem["type"] == "extra_forbidden" else problem["msg"].removeprefix("Value error, ")
    return f"{'.'.join(parts)}: {message}" if parts else message


@functools.lru_cache(maxsize=256)
def parse_spec(text: str, training: bool = False) -> Spec:
    try:
        table = tomllib.loads(text)
        spec = Spec.model_validate(table)
        replaced = {key: item for key, item in spec.training.items() if key != "only"}
        return Spec.model_validate(table | replaced) if training else spec
    except ValidationError as error:
        raise InputError(described(error)) from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"not valid TOML: {error}") from None


def read_blobs(folder: Path, spec: Spec, *more: Spec) -> dict[str, str]:
    places = (place for each in (spec, *more) for recorded in each.recorded.values() for place in recorded.values())
    names = sorted({place.partition(":")[0] for place in places})
    try:
        if sum((folder / name).stat().st_size for name in names) > MAX_BLOB_BYTES:
            raise InputError(f"{folder} is too large: recorded inputs may have {MAX_BLOB_BYTES:,} bytes at most")
        return {name: base64.b64encode((folder / name).read_bytes()).decode() for name in names}
    except OSError as error:
        raise InputError(f"can't read {error.filename}, which a workload names: {error.strerror}") from None


def read_op(folder: Path) -> Op:
    spec_path, reference_path = folder / "spec.toml", folder / "reference.py"
    op = Op(
        name=folder.name,
        spec_text=read_text(spec_path, MAX_SPEC_BYTES, "a spec"),
        reference=read_text(reference_path, MAX_SPEC_BYTES, "a reference"),
    )
    with contextlib.suppress(ValueError, RecursionError):  # which is reported below
        if why := "unjudged" in op.spec_text and tomllib.loads(op.spec_text).get("unjudged"):
            raise Unjudged(op.name, str(why))
    try:
        identifier(op.name)
        spec = op.spec
        specs = [spec, op.for_training.spec] if spec.gradients else [spec]
    except (InputError, ValueError) as error:
        raise InputError(f"{spec_path}: {error}. Correct it; docs/ops.md has the format") from None
    try:
        tree = ast.parse(op.reference)
    except SyntaxError as error:
        raise InputError(f"{reference_path}:{error.lineno}: {error.msg}. Correct the reference") from None
    except (MemoryError, RecursionError):
        raise InputError(f"{reference_path} is nested too deeply for Python. Simplify it") from None
    functions = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}
    for name in ("run", spec.baseline):
        if name not in functions:
            raise InputError(f"{reference_path} has no function `{name}`. Add `def {name}({', '.join(spec.args)})`")
        taken = [arg.arg for arg in (*functions[name].args.posonlyargs, *functions[name].args.args)]
        if taken[: len(spec.args)] != list(spec.args) and not functions[name].args.vararg:
            raise InputError(
                f"{reference_path}: `{name}` takes ({', '.join(taken)}), but the spec's [args] are "
                f"({', '.join(spec.args)}). Make them agree, in order"
            )
    if spec.canonical and spec.canonical not in functions:
        raise InputError(f"{reference_path} has no function `{spec.canonical}`, which the spec names as `canonical`")
    return op.model_copy(update={"blobs": read_blobs(folder / "blobs", *specs)})
