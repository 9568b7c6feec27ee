"""Each form of kernel is told by its code, and has what prompts need."""

from pathlib import Path

import pytest

from evaluator import LANGUAGES, candidate_from, read_candidate

RUN = "def run(x): ...\n"


@pytest.mark.parametrize(
    ("files", "language"),
    [
        ({"kernel.py": RUN}, "triton"),
        ({"kernel.py": f"# As __global__ void f() would.\n{RUN}"}, "triton"),
        ({"kernel.py": f'"""Was __global__ void f(), by load_inline(), after\nimport extension\n"""\n{RUN}'}, "triton"),
        ({"kernel.py": f"# load_inline(source)\n{RUN}"}, "triton"),
        ({"kernel.py": RUN, "kernel.cu": ""}, "cuda"),
        ({"kernel.py": RUN, "kernel.cuh": "__global__ void f() {}"}, "cuda"),
        ({"kernel.py": f"SOURCE = f'__global__ void f({{1}})'\n{RUN}"}, "cuda"),
        ({"kernel.py": "def run(:", "kernel.cu": ""}, "cuda"),
        ({"kernel.py": f"import torch, extension\n{RUN}", "kernel.cu": ""}, "extension"),
        ({"kernel.py": f"it = cpp_extension.load_inline('__global__ void f()')\n{RUN}"}, "extension"),
        ({"main.cpp": "PYBIND11_MODULE", "kernel.cu": ""}, "extension"),
        ({"kernel.py": f"from triton.experimental import gluon\n{RUN}"}, "gluon"),
        ({"kernel.py": f"from triton.experimental import gluon as g\n{RUN}"}, "gluon"),
        ({"kernel.py": f"import triton.experimental.gluon.language as gl\n{RUN}"}, "gluon"),
        ({"kernel.py": f"from triton.experimental.gluon import *\n{RUN}"}, "gluon"),
        ({"kernel.py": f"import triton.language\n@triton.experimental.gluon.jit\n{RUN}"}, "gluon"),
        ({"kernel.py": f"from triton import experimental as e\n@e.gluon.jit\n{RUN}"}, "gluon"),
        ({"kernel.py": RUN, "tiles.py": "from triton.experimental.gluon import jit"}, "gluon"),
        (
            {"kernel.py": f"# from triton.experimental import gluon\ngluon = 'triton.experimental.gluon'\n{RUN}"},
            "triton",
        ),
        ({"kernel.py": f"from mxnet import gluon\n{RUN}"}, "triton"),
        ({"kernel.py": f"from triton.experimental import gluon\n{RUN}", "kernel.cu": ""}, "cuda"),
    ],
)
def test_comments_and_docstrings_do_not_decide_the_language(files, language):
    assert candidate_from(files).language == language


def test_a_cuda_file_that_only_a_comment_names_is_not_brought_along(tmp_path):
    (tmp_path / "old.cu").write_text("__global__ void f() {}")
    (tmp_path / "new.py").write_text(f'# Ported from "old.cu".\n{RUN}')
    assert read_candidate(tmp_path / "new.py").language == "triton"
    (tmp_path / "new.py").write_text(f'kernels = launch.Cuda(__file__, "old.cu")\n{RUN}')
    assert read_candidate(tmp_path / "new.py").language == "cuda"


def test_every_language_has_a_template():
    assert all((Path(__file__).parents[2] / f"prompts/{each.asked_as}.md").is_file() for each in LANGUAGES.values())
