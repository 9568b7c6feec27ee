"""Small definitions, workloads and solutions in the field's formats."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file

from agent.formats.drafts import write
from agent.formats.sets import sources
from agent.formats.submissions import read_proposal
from evaluator import Contest, Job, read_op

SAMPLES = Path(__file__).parent / "samples"


def axes(**sizes):
    return {name: {"type": "const", "value": size} if size else {"type": "var"} for name, size in sizes.items()}


def tensor(dtype, *shape):
    return {"shape": list(shape), "dtype": dtype}


TWICE = {
    "name": "doubled",
    "op_type": "scale",
    "axes": axes(n=None),
    "inputs": {"x": tensor("float32", "n")},
    "outputs": {"y": tensor("float32", "n")},
    "reference": "def run(x):\n    return x * 2\n",
}
CACHE = tensor("bfloat16", "num_pages", "page_size", "kv_heads", "width")
PAGED = {
    "name": "paged",
    "op_type": "gqa_paged",
    "axes": axes(batch_size=None, heads=2, kv_heads=1, width=16, page_size=1)
    | axes(num_pages=None, len_indptr=None, num_kv_indices=None),
    "constraints": ["len_indptr == batch_size + 1", "num_kv_indices == kv_indptr[-1].item()", "q.shape[2] == width"],
    "inputs": {
        "q": tensor("bfloat16", "batch_size", "heads", "width"),
        "k_cache": CACHE,
        "v_cache": CACHE,
        "kv_indptr": tensor("int32", "len_indptr"),
        "kv_indices": tensor("int32", "num_kv_indices"),
        "sm_scale": {"shape": None, "dtype": "float32", "optional": True},
    },
    "outputs": {
        "output": tensor("bfloat16", "batch_size", "heads", "width"),
        "lse": tensor("float32", "batch_size", "heads"),
    },
    "reference": (SAMPLES / "paged_reference.py").read_text(),
}
FP8_GEMM = {
    "name": "gemm_fp8",
    "type": "gemm",
    "axes": axes(M=None, N=32, K=64),
    "inputs": {
        "A": tensor("float8_e4m3fn", "M", "K"),
        "B": tensor("float8_e4m3fn", "N", "K"),
        "a_scale": tensor("float32", "M"),
        "b_scale": tensor("float32"),
    },
    "outputs": {"C": tensor("bfloat16", "M", "N")},
    "reference": "def run(a, b, s, t):\n    return (a.float() @ b.float().T * s[:, None] * t).bfloat16()\n",
}


def save(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text if isinstance(text, str) else json.dumps(text), newline="")
    return path


def data_set(root, definition, *workloads):
    """Returns the definition's path."""
    name = definition["name"]
    lines = [json.dumps({"definition": name, "workload": {"uuid": "u"} | each, "solution": None}) for each in workloads]
    if lines:
        save(root / "workloads" / "kind" / f"{name}.jsonl", "\n".join(lines))
    return save(root / "definitions" / "kind" / f"{name}.json", definition)


def paged_workload(root, offsets, pages, path="./blob/pages.safetensors"):
    (root / "blob").mkdir(parents=True, exist_ok=True)
    save_file(
        {"offsets": torch.tensor(offsets).int(), "pages": torch.tensor(pages).int()}, root / "blob/pages.safetensors"
    )
    recorded = {"kv_indptr": "offsets", "kv_indices": "pages"}
    inputs = {name: {"type": "safetensors", "path": path, "tensor_key": key} for name, key in recorded.items()}
    sizes = {"batch_size": len(offsets) - 1, "len_indptr": len(offsets), "num_pages": 9, "num_kv_indices": len(pages)}
    return {"axes": sizes, "inputs": inputs | {"sm_scale": {"type": "scalar", "value": 0.25}}}


def solution(path, files, **spec):
    sources = [{"path": name, "content": text} for name, text in files.items()]
    build = {"language": "triton", "entry_point": f"{next(iter(files))}::run"} | spec
    return save(path, {"name": "mine", "definition": "any", "author": "test", "spec": build, "sources": sources})


def add(path, executor, **options):
    (source,) = sources(path, **options)
    return source.add(source.name, executor)


def stored(added, folder):
    write(added.op, folder / added.op.name)
    return read_op(folder / added.op.name)


def judge(path, op, executor):
    candidate = read_proposal(path, "test", op, executor).candidate
    contests = [Contest(point=point) for point in op.spec.points]
    return executor.evaluate(Job(op=op, candidate=candidate, seed=1, contests=contests))
