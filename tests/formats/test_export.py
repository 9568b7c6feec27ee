"""Exports of specs that say more than sizes and dtypes."""

import json
import shutil

import pytest
import safetensors.torch
from data_sets import add, judge, save, solution
from workspaces import make_workspace, submit

from agent.formats.export import data_set
from agent.formats.kernelbench import to_model_new
from evaluator import InputError, Op, candidate_from

SPEC = """{top}
[axes]
rows = {{ min = 1 }}

[args]
bias = {{ shape = ["rows", 16], dtype = "float32", optional = true }}
x = {{ shape = ["rows", 16], dtype = "float32" }}
{arg}

[[workloads]]
rows = 64
{workload}
"""
REFERENCE = """def run(bias, x, *others):
    return x * 2 if bias is None else x + bias


def ordered(output):
    return output.sort().values
"""
KERNEL = """import triton
import triton.language as tl


@triton.jit
def add(x, other, out):
    at = tl.program_id(0).to(tl.int64) * 16 + tl.arange(0, 16)
    tl.store(out + at, tl.load(x + at) + tl.load(other + at))


def run(bias, x, out):
    add[(len(x),)](x, x if bias is None else bias, out)
"""


def op_with(top="", arg="", workload=""):
    return Op(name="biased", spec_text=SPEC.format(top=top, arg=arg, workload=workload), reference=REFERENCE)


def test_an_optional_tensor_and_the_mark_of_made_up_sizes_survive_an_export(tmp_path, executor):
    op = op_with(workload="made_up = true")
    files = data_set(op, [], executor)
    assert json.loads(files["workloads/biased/biased.jsonl"])["workload"]["inputs"]["bias"] == {"type": "random"}
    for name, data in files.items():
        save(tmp_path / name, data.decode())
    again = add(tmp_path, executor).op.spec
    assert (again.optional, again.made_up, again.points) == (op.spec.optional, op.spec.made_up, op.spec.points)


def test_exported_integers_are_distinct_and_hold_their_sentinels(executor):
    slots = 'slots = { shape = ["rows"], dtype = "int32", range = [0, "rows"], distinct = true, sentinels = [-7] }'
    (blob,) = (data for name, data in data_set(op_with(arg=slots), [], executor).items() if name.startswith("blob/"))
    values = safetensors.torch.load(blob)["slots"].tolist()
    real = [each for each in values if each != -7]
    assert -7 in values and len(real) == len(set(real)) and set(real) <= set(range(64))


@pytest.mark.parametrize(
    ("parts", "said"),
    [
        ({"workload": "bias = [true, false]"}, "a workload leaves out bias"),
        ({"workload": "strides = { x = [32, 1] }"}, "a workload has `strides`"),
        ({"arg": 'mode = { type = "str", values = ["none"] }'}, "mode is a string"),
        ({"top": 'canonical = "ordered"'}, "through `canonical`"),
    ],
)
def test_what_the_format_cannot_say_is_refused_with_the_cause(executor, parts, said):
    with pytest.raises(InputError, match=f"biased can't be exported: .*{said}"):
        data_set(op_with(**parts), [], executor)


def test_kernelbench_has_no_canonical_form_either():
    with pytest.raises(InputError, match="KernelBench compares them as they are"):
        to_model_new(candidate_from({"kernel.py": KERNEL}), op_with(top='canonical = "ordered"'))


def test_a_solutions_destinations_do_not_depend_on_a_tensor_that_may_be_none(tmp_path, executor):
    found = judge(solution(tmp_path / "s.json", {"k.py": KERNEL}), op_with(), executor)
    assert found.status == "passed", found.reason


def test_an_export_of_everything_leaves_out_what_the_format_cannot_say(tmp_path, warm_agent):
    workspace = make_workspace(tmp_path / "acme")
    shutil.copytree(workspace.root / "ops/twice", strided := workspace.root / "ops/strided")
    (strided / "spec.toml").write_text((strided / "spec.toml").read_text() + "strides = { x = [2] }\n")
    for op in ("twice", "strided"):
        submit(workspace, 5, op=op)
    said = warm_agent(workspace.root, "export", "--out", tmp_path / "set").stdout
    assert "Left out: strided" in said and [each.name for each in (tmp_path / "set/definitions").iterdir()] == ["twice"]
    warm_agent(workspace.root, "export", "--op", "strided", "--out", tmp_path / "one", expect=2)
