"""Reading specs and candidates: what is read, and what a refusal says."""

import codecs
import json
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from judging import SAMPLES, replaced

from evaluator import InputError, candidate_from, read_candidate, read_op
from evaluator.spec.candidate import MAX_CANDIDATE_BYTES, MAX_CANDIDATE_FILES
from evaluator.spec.cases import cases, compile_cases, empty_cases, layout_cases, vast_cases
from evaluator.spec.op import MAX_SPEC_BYTES, parse_spec

SPEC = """[axes]
M = { min = 0 }
N = 64

[dtypes]
T = ["float16", "float32"]

[args]
x = { shape = ["M", "N"], dtype = "T" }
scale = { type = "float", values = [1, 0.5] }

[[workloads]]
M = [4, 128]
"""
REFERENCE = "def run(x, scale):\n    return x * scale\n"
KERNEL = "def run(x):\n    return x\n"
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=300)


def op_in(folder, spec=SPEC, reference=REFERENCE):
    (folder := folder / "scaled").mkdir(exist_ok=True)
    (folder / "spec.toml").write_bytes(spec if isinstance(spec, bytes) else spec.encode())
    (folder / "reference.py").write_text(reference)
    return read_op(folder)


@pytest.mark.parametrize(
    ("edits", "said"),
    [
        ({"N = 64": "N = 64 64"}, "line 3"),
        ({"min = 0": "mni = 0"}, "axes.M.mni: unknown key"),
        ({"N = 64": "N = -1"}, "axes.N: .*0"),
        ({"N = 64": "N = 64.5"}, "axes.N: .*integer"),
        ({"N = 64": 'N = "64"'}, "axes.N: .*integer"),
        ({"min = 0": "min = -1"}, "axes.M.min: .*0"),
        ({'"float16"': '"float17"'}, "dtypes.T: 'float17' is no dtype"),
        ({'dtype = "T"': 'dtype = "U"'}, "args.x.*'U' is no dtype"),
        ({', dtype = "T"': ""}, "args.x: a tensor needs `shape` and `dtype`"),
        ({'"M", "N"': '"M", "K"'}, "'K', which is no axis"),
        ({'"M", "N"': '"M", "N.real"'}, "may use only numbers"),
        ({'"M", "N"': '"M", "N // 0"'}, "fails on a workload"),
        ({'"M", "N"': '"N"'}, "the axis M is no tensor's dimension"),
        ({'dtype = "T"': 'dtype = "T", range = [0, 5]'}, "args.x.*range"),
        ({'"M", "N"': '"M", 0'}, "leaves x with no elements"),
        ({'type = "float"': 'type = "int"'}, "args.scale: .*0.5"),
        ({"M = [4, 128]": "K = 4"}, "'K', which is no free axis"),
        ({"M = [4, 128]": "scale = 2"}, "no value for the axis M"),
        ({"M = [4, 128]": "M = 0"}, "whole numbers from 1"),
        ({"min = 0": "max = 100"}, "M=128 .* between 1 and 100"),
        ({"[[workloads]]\nM = [4, 128]": ""}, "workloads: .*(required|missing)"),
        ({"[[workloads]]": "[[workload]]"}, "workload: unknown key"),
        ({"[axes]": 'returns = ["y", "y"]\n[axes]'}, "returns names y twice"),
        ({"[axes]": "tolerance = { factor = 4 }\n[axes]"}, "tolerance.reason"),
        ({"M = [4, 128]": f"M = {list(range(1, 99))}\nscale = {list(range(99))}"}, "1000 workloads at most"),
        ({"M = [4, 128]": "M = " + "[" * 5000}, "not valid TOML"),
    ],
)
def test_a_broken_spec_names_place_cause_and_fix(tmp_path, edits, said):
    with pytest.raises(InputError, match=rf"spec\.toml: .*{said}.*Correct it"):
        op_in(tmp_path, replaced(SPEC, edits))


@pytest.mark.parametrize(
    ("reference", "said"),
    [
        ("def run(x, scale)\n", r"reference\.py:1: expected ':'"),
        ("def forward(x, scale): ...\n", r"Add `def run\(x, scale\)`"),
        ("def run(scale, x): ...\n", "Make them agree"),
        ("x = " + "-" * 100_000 + "1", "nested too deeply"),
    ],
    ids=["syntax", "no run", "another order", "nesting"],
)
def test_a_broken_reference(tmp_path, reference, said):
    with pytest.raises(InputError, match=said):
        op_in(tmp_path, reference=reference)


@pytest.mark.parametrize(
    "saved",
    [SPEC.replace("\n", "\r\n"), codecs.BOM_UTF8 + SPEC.encode(), f"# naïve\ndescription = 'é'\n{SPEC}".rstrip()],
    ids=["CRLF", "a byte-order mark", "words"],
)
def test_the_hash_follows_the_meaning_of_a_spec(tmp_path, saved):
    assert op_in(tmp_path, saved).hash == op_in(tmp_path).hash != op_in(tmp_path, SPEC.replace("64", "32")).hash


def test_a_spec_in_utf16_is_refused_with_the_fix(tmp_path):
    with pytest.raises(InputError, match="save it as UTF-8"):
        op_in(tmp_path, SPEC.encode("utf-16"))


def test_a_vast_file_is_refused_unread(tmp_path):
    op_in(tmp_path)
    for path in (tmp_path / "scaled" / "spec.toml", tmp_path / "kernel.py"):
        path.touch()
        os.truncate(path, 2**36)
    with pytest.raises(InputError, match=f"{MAX_SPEC_BYTES:,} bytes at most"):
        read_op(tmp_path / "scaled")
    with pytest.raises(InputError, match=f"{MAX_CANDIDATE_BYTES:,} bytes at most"):
        read_candidate(tmp_path / "kernel.py")


@pytest.mark.parametrize(
    ("files", "said"),
    [
        ({f"part{n}.py": "" for n in range(MAX_CANDIDATE_FILES + 1)}, "files at most"),
        (dict.fromkeys(["a.py", "b.py"], "#" * (MAX_CANDIDATE_BYTES // 2 + 1)), "bytes at most"),
        *(({name: KERNEL}, "no name for a source file") for name in ("../k.py", "/k.py", "a//k.py", "k.sh", "k.py\n")),
        ({"a.py": KERNEL, "a.py/b.py": ""}, "no name for a source file"),
        ({"kernel.py": "\0"}, "not text"),
        ({"a.py": KERNEL, "b.py": KERNEL}, "can't tell which"),
        ({"kernel.cu": ""}, "nothing to call"),
        ({}, "nothing to call"),
    ],
)
def test_a_broken_candidate(files, said):
    with pytest.raises(InputError, match=said):
        candidate_from(files)


def test_a_launcher_brings_its_cuda_and_its_headers(tmp_path):
    files = {"fast.PY": f"SOURCE = 'k.cu'\n{KERNEL}", "k.cu": '#include "sums.cuh"', "sums.cuh": '#include "types.h"'}
    for name, text in (files | {"types.h": '#include "sums.cuh"', "other.cu": "", "other.py": KERNEL}).items():
        (tmp_path / name).write_text(text)
    assert list(read_candidate(tmp_path / "fast.PY").files) == ["k.cu", "kernel.py", "sums.cuh", "types.h"]


def test_a_folder_is_read_without_its_hidden_files(tmp_path):
    (tmp_path / ".venv").mkdir()
    for name in ("fast.v2.py", ".venv/other.py", "notes.md"):
        (tmp_path / name).write_text(KERNEL)
    assert read_candidate(tmp_path).files == {"fast.v2.py": KERNEL}


WORDS = st.sampled_from(
    [
        *("M", "N", "T", "x", "scale", "float32", "int64", "int", "bool", "", "M + 1", "M // 3", "N - M", "M * M"),
        *("1.5", "inf", "min", "len(M)", "M[0]", "M > 5", "min()", "M(1)", "64 // M", "-M", "abs(M - 7)"),
    ]
)
KEYS = st.sampled_from(["min", "max", "multiple_of", "rank", "shape", "dtype", "type", "values", "range", "dim_of"])
ATOMS = WORDS.map(json.dumps) | st.sampled_from(["0", "1", "2", "4", "-1", "200", "0.5", "inf", "nan", "true"])
VALUES = ATOMS | st.lists(ATOMS, max_size=3).map(lambda items: f"[{', '.join(items)}]")


@st.composite
def edited_specs(draw):
    lines = ["constraints = []", *SPEC.splitlines()]
    at = draw(st.sampled_from([n for n, line in enumerate(lines) if "=" in line]))
    if lines[at].endswith("}"):
        key = draw(KEYS | st.just("none_means"))
        lines[at] = lines[at].replace("min = 0", "" if key == "min" else "min = 0,")
        lines[at] = lines[at].removesuffix("}") + ("," if at > 2 else "") + f" {key} = {draw(VALUES)} }}"
    else:
        lines[at] = f"{lines[at].partition('=')[0]}= {draw(VALUES)}"
    return "\n".join(lines).replace('"M", "N"', f'"M", {draw(st.just("64") | ATOMS)}')


def is_refused_or_usable(text):
    try:
        spec = parse_spec(text)
    except InputError as error:
        return 0 < len(str(error)) < 600
    planned = cases(spec, seed=0, gpu=True, thorough=True) + cases(spec, seed=0, gpu=False)
    others = compile_cases(spec) + empty_cases(spec) + layout_cases(spec, gpu=True) + vast_cases(spec, past=True)
    return planned and not any(spec.problem(case.point) for case in planned + others)


@settings(seeded, max_examples=1500)
@given(edited_specs())
def test_an_edited_spec_is_refused_or_gives_cases_that_fit_it(text):
    assert is_refused_or_usable(text)


@seeded
@given(st.integers(0, len(SPEC)), st.integers(0, 20), st.text(max_size=5))
def test_a_damaged_spec_is_refused_or_usable(at, length, text):
    assert is_refused_or_usable(SPEC[:at] + text + SPEC[at + length :])


@seeded
@given(st.sets(st.integers(1, 10**6), min_size=1, max_size=9), st.sets(st.integers(-9, 9), min_size=1))
def test_workloads_multiply_out(sizes, scales):
    spec = parse_spec(SPEC.replace("M = [4, 128]", f"M = {sorted(sizes)}\nscale = {sorted(scales)}"))
    assert [(point["M"], point["scale"]) for point in spec.points] == [
        (size, scale) for size in sorted(sizes) for scale in sorted(scales)
    ]


@pytest.mark.parametrize("name", ["renorm", "rope"])
def test_a_seed_replays_its_cases(name):
    spec = read_op(SAMPLES.parents[2] / "ops" / name).spec
    assert cases(spec, seed=3, gpu=True) == cases(spec, seed=3, gpu=True) != cases(spec, seed=4, gpu=True)
