"""KernelBench: a problem as an op, a `ModelNew` as a candidate, and a candidate as a `ModelNew`."""

import ast
import math
import re
from pathlib import Path
from typing import Any

from agent.formats.bundles import as_package, equipped, with_helpers
from agent.formats.drafts import Added, Draft, op_name, summary, tested
from agent.formats.excerpt import excerpt
from agent.judging.knobs import constants, literal
from agent.templating import render_template
from evaluator import Candidate, InputError, JudgeClient, Op, Problem, candidate_from, read_text

IS_PROBLEM = re.compile(r"^def get_init_inputs\b", re.MULTILINE)
IS_MODEL_NEW = re.compile(r"^class ModelNew\b", re.MULTILINE)
ORIGINAL = "model_new.py"


def problem_name(path: Path) -> str:
    level = path.resolve().parent.name
    return op_name(f"{level}_{path.stem}" if re.fullmatch(r"level\d+", level, re.IGNORECASE) else path.stem).rstrip("_")


def add_problem(name: str, path: Path, executor: JudgeClient, fit: bool = False) -> Added:
    source = read_text(path, 10**6, "a problem")
    try:
        body = ast.parse(source).body
    except SyntaxError as error:
        raise InputError(f"{path}:{error.lineno}: {error.msg}. Correct it") from None
    study = executor.study(Problem(path=str(path), source=source, fit=fit))
    weights: dict[str, str] = {}
    for place in study.weights:
        plain = op_name(place) if not place.isidentifier() else place
        weights[plain + ("_weight" if plain in {*study.inputs, *study.axes, *weights} else "")] = place
    args = study.inputs | {
        name: study.weights[place].model_dump(include={"shape", "dtype"}) for name, place in weights.items()
    }
    built = [name for name, arg in study.inputs.items() if "shape" in arg and name not in study.drawn]
    for each in built:
        args[each] |= {"as_built": True} if "float" in args[each]["dtype"] else {}
    said = [ast.get_docstring(node) or "" for node in body if isinstance(node, ast.ClassDef) and node.name == "Model"]
    spec = {
        "description": summary("".join(said).split("\n\n")[0] or path.stem),
        "returns": [f"output{at}" for at in range(study.results)] if study.results > 1 else None,
        "axes": {name: {"min": least} for name, (least, _) in study.axes.items()},
        "args": args,
        "workloads": [{name: size for name, (_, size) in study.axes.items()}],
    }
    kept = excerpt(source, {"torch", "Model", *(["get_inputs"] if built else [])})
    reference = render_template(
        "problem_reference.py.j2",
        source=re.sub(r"(?m)^def get_inputs\(\)", f"def get_inputs({', '.join(study.axes)})", kept).strip(),
        init=study.init,
        weights=weights,
        given=list(study.inputs),
        built=built,
        axes=list(study.axes),
    )
    return tested(Draft(name, spec, reference, notes=study.notes), executor)


def provenance(op: Op) -> dict[str, Any]:
    """The constructor's arguments and the weights' names, which the reference of such an op keeps."""
    found = {name: literal(node) for name, node in constants(op.baseline).items() if name in ("INIT", "WEIGHTS")}
    if not isinstance(found.get("WEIGHTS"), dict) or found.get("INIT") is None:
        raise InputError(f"{op.name} was not added from a KernelBench problem, so no ModelNew goes with it")
    given = [name for name in op.spec.args if name not in found["WEIGHTS"]]
    sizes = [math.prod(op.spec.shape(name, op.spec.points[0])) for name in found["WEIGHTS"]]
    return {"init": repr(found["INIT"]), "weights": found["WEIGHTS"], "given": given, "sizes": sizes}


def from_model_new(source: str, op: Op) -> Candidate:
    return candidate_from({ORIGINAL: source, "kernel.py": render_template("model_new_adapter.py.j2", **provenance(op))})


def to_model_new(candidate: Candidate, op: Op) -> str:
    """One file, as KernelBench wants it."""
    if op.spec.canonical:
        raise InputError(
            f"{op.name}'s results are compared through `canonical`, and KernelBench compares them as they are, so it "
            "could fail a right kernel. Remove the key, and export a kernel that passes without it"
        )
    if ORIGINAL in candidate.files:
        return candidate.files[ORIGINAL]
    if candidate.form.built_on_load:
        raise InputError("an extension has no one-file form; export it with --format flashinfer")
    candidate = equipped(candidate, [*op.spec.constants.values()])
    files = as_package(with_helpers(candidate.files), candidate.main)
    return render_template(
        "model_new.py.j2",
        **provenance(op),
        model=excerpt(op.reference, {"Model"}).strip(),
        files={name: ascii(text) for name, text in files.items()},
        source=files[candidate.main].strip() if len(files) == 1 else None,
        module=candidate.main.removesuffix(".py").replace("/", "."),
        function=candidate.entry.partition(":")[2],
    )
