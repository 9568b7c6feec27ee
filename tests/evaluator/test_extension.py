"""PyTorch C++ extensions. The honest one takes about a minute to build."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from judging import SAMPLES, relu_job

from evaluator import Job, read_candidate, read_op


@pytest.fixture(autouse=True)
def toolkit(executor):
    tools = executor.setup().tools
    if not tools["nvcc"] or not tools["ninja"]:
        pytest.skip("needs nvcc and ninja")


def test_an_extension_builds_after_a_build_that_was_killed(executor):
    op, candidate = read_op(SAMPLES.parents[2] / "ops" / "rope"), read_candidate(SAMPLES / "rope_extension")
    job, parent = Job(op=op, candidate=candidate, seed=1), psutil.Process(executor.process.pid)
    with ThreadPoolExecutor(1) as beside:
        first = beside.submit(executor.evaluate, job)
        while not (locks := list(Path(parent.cwd()).glob("build-*/out/*/lock"))):
            assert not first.done(), first.result().reason
            time.sleep(0.05)
        for child in parent.children():
            with contextlib.suppress(psutil.Error):
                if Path(child.cwd()).name.startswith("builder"):
                    child.kill()
    assert first.result().status == "crashed"
    assert locks[0].exists()

    found = executor.evaluate(job)

    assert found.status == ("passed" if found.machine.gpu else "unchecked"), found.reason
    assert any("rope" in kernel.name and kernel.registers for kernel in found.compiled)


def test_faults_in_an_extension_come_back_with_file_and_line(executor):
    files = {
        "kernel.h": "void launch(float* y);\n",
        "kernel.cu": '#include "kernel.h"\n__global__ void relu(float* y) {\n    y[0] = absent;\n}\n',
        "main.cpp": '#include "kernel.h"\nPYBIND11_MODULE(name, m) {}\n',
    }
    found = executor.evaluate(relu_job(files))
    assert found.status == "compile_error", found.reason
    assert "kernel.cu:3: error" in found.reason or "main.cpp:2:" in found.reason
    assert "/" not in found.reason
    assert len(found.reason) < 600
