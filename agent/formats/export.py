"""Ops, their kernels and their measurements as a FlashInfer Trace data set."""

import base64
import json
import re
import uuid
from collections.abc import Iterator
from typing import Any

from agent.formats.bundles import as_package, equipped, with_helpers
from agent.formats.solutions import ADAPTER
from agent.history.record import Iteration
from agent.judging.knobs import constants, literal
from evaluator import BASELINE, Candidate, InputError, JudgeClient, Op, Point, Sample, Sampling, Spec

DTYPES = ("float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "int64", "int32", "int16", "int8", "bool")
SCALARS = {"int": "int64", "float": "float32", "bool": "bool"}
Files = dict[str, bytes]


class Inexpressible(InputError):
    """The format has no way to describe an op."""


def as_json(data: Any, indent: int | None = 2) -> bytes:
    return json.dumps(data, indent=indent).encode() + b"\n"


def check_expressible(op: Op) -> None:
    """The format has no way to say these, so its tools would call or judge the kernel otherwise than Kernelyard did."""
    spec = op.spec
    causes = [f"{name} is a string" for name, arg in spec.scalars.items() if arg.type == "str"]
    causes += [f"a workload leaves out {name}" for name in spec.optional if not all(at[name] for at in spec.points)]
    causes += ["a workload has `strides`"] if spec.layouts else []
    causes += ["its results are compared through `canonical`"] if spec.canonical else []
    if causes:
        raise Inexpressible(
            f"{op.name} can't be exported: {' and '.join(causes)}, which FlashInfer Trace and SOL-ExecBench can't "
            "say. Export a copy of the op without that"
        )


def variants(op: Op) -> dict[str, list[Point]]:
    """A definition has one dtype and one rank for each tensor, so the workloads may need several."""
    found: dict[str, list[Point]] = {}
    for point in op.spec.points:
        ranks = [f"{len(point[name])}d" for name, axis in op.spec.free.items() if axis.rank]
        found.setdefault("_".join([op.name, *(point[name] for name in op.spec.dtypes), *ranks]), []).append(point)
    return found if len(found) > 1 else {op.name: op.spec.points}


class Described:
    """One definition: its axes, each with its size at every workload, and its tensors in terms of them."""

    def __init__(self, spec: Spec, points: list[Point], samples: list[Sample]) -> None:
        self.axes: dict[str, list[int]] = {}
        self.varying: set[str] = set()
        self.constraints: list[str] = []
        self.inputs: dict[str, dict[str, Any]] = {}
        for name, arg in spec.args.items():
            if arg.shape is None:
                self.inputs[name] = {"shape": None, "dtype": SCALARS[arg.type or ""]}
                continue
            dims = [each for dim in arg.shape for each in dimensions(spec, dim, points[0])]
            sizes = zip(*(spec.shape(name, point) for point in points), strict=True)
            for (dim, varies), column in zip(dims, sizes, strict=True):
                self.axes[dim] = list(column)
                self.varying |= {dim} if varies else set()
            for dim in (dim for dim in arg.shape if isinstance(dim, str) and dim not in spec.axes):
                self.constraints.append(f"{dimensions(spec, dim, points[0])[0][0]} == {dim}")
            self.inputs[name] = {"shape": [dim for dim, _ in dims], "dtype": spec.dtype(name, points[0])}
            self.inputs[name] |= {"optional": True} if arg.optional else {}
        self.outputs = {}
        for seen in zip(*(sample.results for sample in samples), strict=True):
            name = seen[0].name + ("_out" if seen[0].name in spec.args else "")
            shapes = [each.shape or [] for each in seen]
            same = [each["shape"] for each in self.inputs.values() if self.sizes(each["shape"]) == shapes]
            columns = enumerate(zip(*shapes, strict=True))
            shape = same[0] if same else [self.axis_for(list(column), f"{name}_{at}") for at, column in columns]
            self.outputs[name] = {"shape": shape, "dtype": seen[0].dtype}

    def sizes(self, dims: list[str] | None) -> list[list[int]]:
        return [list(row) for row in zip(*(self.axes[dim] for dim in dims or []), strict=True)]

    def axis_for(self, column: list[int], name: str) -> str:
        found = next((axis for axis, sizes in self.axes.items() if sizes == column), name)
        self.axes[found] = column
        self.varying |= {found} if len(set(column)) > 1 else set()
        return found


def dimensions(spec: Spec, dim: str | int, point: Point) -> list[tuple[str, bool]]:
    """A name for each dimension that an entry of a shape stands for, and whether it varies."""
    if dim in spec.free and spec.free[str(dim)].rank:
        return [(f"{dim}_{at}", True) for at in range(len(point[str(dim)]))]
    name = str(dim)
    for sign, word in {"//": "div", "*": "times", "+": "plus", "-": "minus"}.items():
        name = name.replace(sign, f" {word} ")
    words = re.findall(r"\w+", name)
    return [("_".join((["size"] if words[0].isdecimal() else []) + words), bool(spec.free.keys() & set(words)))]


def definition(name: str, op: Op, described: Described) -> dict[str, Any]:
    for each, tensor in (described.inputs | described.outputs).items():
        if tensor["dtype"] not in DTYPES:
            raise Inexpressible(f"{each} of {op.name} is {tensor['dtype']}, which FlashInfer Trace has no name for")
    axes = {
        axis: {"type": "var"} if axis in described.varying else {"type": "const", "value": sizes[0]}
        for axis, sizes in described.axes.items()
    }
    about: dict[str, Any] = {
        "name": name,
        "op_type": op.name,
        "description": " ".join(op.spec.description.split()),
        "axes": axes,
    }
    about["constraints"] = list(dict.fromkeys(described.constraints + op.spec.rules))
    return about | {"inputs": described.inputs, "outputs": described.outputs, "reference": op.reference}


def solution(name: str, iteration: Iteration, candidate: Candidate) -> dict[str, Any]:
    files = {path: text for path, text in candidate.files.items() if text}
    build = {"entry_point": candidate.entry.replace(":", "::"), "destination_passing_style": False}
    if candidate.main == ADAPTER:
        build = literal(constants(candidate)["ORIGINAL"])
        del files[ADAPTER]
    files = as_package(with_helpers(files), str(build["entry_point"]).partition("::")[0])
    if ".py::" in str(build["entry_point"]):
        build["language"] = "triton" if candidate.language in ("triton", "gluon") else "python"
    else:
        through_tvm = any("TVM_FFI_DLL_EXPORT" in text for text in files.values())
        build |= {"language": "cuda", "binding": "tvm-ffi" if through_tvm else "torch"}
    return {
        "name": f"{name}_iter_{iteration.iter}_{iteration.source_hash}",
        "definition": name,
        "author": iteration.author or "unknown",
        "description": iteration.idea,
        "spec": build | {"target_hardware": [iteration.gpu or iteration.arch], "dependencies": []},
        "sources": [{"path": path, "content": text} for path, text in files.items()],
    }


def evaluations(iteration: Iteration) -> Iterator[tuple[str, dict[str, Any]]]:
    """By workload. The speed-up is over PyTorch, as the format has it. An error that was not recorded is NaN."""
    evaluation = iteration.evaluation
    for timing in evaluation.timings if evaluation and iteration.status == "passed" else ():
        assert evaluation
        theirs = timing.champion_times if timing.champion == BASELINE else None
        if theirs := theirs or iteration.baselines.get(timing.workload, {}).get(BASELINE):
            ours = timing.candidate_times
            errors = {"max_absolute_error": timing.absolute_error, "max_relative_error": timing.relative_error}
            latencies = {"latency_ms": ours.mean / 1000, "reference_latency_ms": theirs.mean / 1000}
            yield (
                timing.workload,
                {
                    "status": "PASSED",
                    "environment": {"hardware": evaluation.machine.gpu, "libs": evaluation.machine.versions},
                    "timestamp": iteration.time,
                    "log": f"{iteration.name}: {iteration.verdict}. Timed by {evaluation.timer} with L2 cold.",
                    "correctness": {key: "NaN" if error is None else error for key, error in errors.items()},
                    "performance": latencies | {"speedup_factor": theirs.mean / ours.mean},
                },
            )


def data_set(op: Op, kernels: list[tuple[Iteration, Candidate]], executor: JudgeClient) -> Files:
    """By path below the data set's folder."""
    check_expressible(op)
    spec, files = op.spec, {}
    scalars = [name for name in spec.args if name in spec.free or name in spec.scalars]
    for name, points in variants(op).items():
        samples = [executor.sample(Sampling(op=op, points=[point], blobs=True))[0] for point in points]
        described, place, workloads = Described(spec, points, samples), f"{op.name}/{name}", {}
        files[f"definitions/{place}.json"] = as_json(definition(name, op, described))
        for at, (point, sample) in enumerate(zip(points, samples, strict=True)):
            key = str(uuid.uuid5(uuid.NAMESPACE_OID, f"{op.hash} {spec.label(point)}"))
            blob = f"blob/workloads/{place}/{key}.safetensors"
            inputs: dict[str, Any] = {each: {"type": "random"} for each in spec.args}
            inputs |= {each: {"type": "scalar", "value": point[each]} for each in scalars}
            inputs |= {each: {"type": "safetensors", "path": f"./{blob}", "tensor_key": each} for each in sample.kept}
            files |= {blob: base64.b64decode(sample.blob)} if sample.kept else {}
            axes = {axis: sizes[at] for axis, sizes in described.axes.items() if axis in described.varying}
            mark = {"made_up": True} if spec.label(point) in spec.made_up else {}
            workloads[spec.label(point)] = {
                "definition": name,
                "workload": {"uuid": key, "axes": axes, "inputs": inputs} | mark,
            }
        files[f"workloads/{place}.jsonl"] = b"".join(as_json(line, None) for line in workloads.values())
        for iteration, candidate in kernels:
            found = solution(name, iteration, equipped(candidate, [*spec.constants.values()]))
            files[f"solutions/{place}/{found['name']}.json"] = as_json(found)
            measured = evaluations(iteration) if iteration.spec_hash == op.hash else ()
            traces = [
                workloads[label] | {"solution": found["name"], "evaluation": evaluation}
                for label, evaluation in measured
                if label in workloads
            ]
            if traces:
                files[f"traces/{place}/{found['name']}.jsonl"] = b"".join(as_json(line, None) for line in traces)
    return files
