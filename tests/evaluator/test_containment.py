"""What a candidate can reach, on a machine with no nvcc and no cache folder. It is tried on what the tests made."""

import os
import socket
import subprocess
import textwrap

import pytest
from judging import SAMPLES, job, relu_job

from evaluator import Job, LocalExecutor, cache_folder, read_candidate, read_op

KEY = "made-up-" + "for-this-test"
KEY_NAMES = ("OPENAI_API_KEY", "CUDA_LICENCE_TOKEN", "DATABASE_URL")


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    folder = tmp_path_factory.mktemp("workspace")
    (folder / "notes.txt").write_text("private")
    return folder


@pytest.fixture(scope="module")
def guarded(workspace, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in KEY_NAMES:
            patch.setenv(name, KEY)
        patch.setenv("CUDA_HOME", str(tmp_path_factory.mktemp("no_toolkit")))
        patch.setenv("XDG_CACHE_HOME", str(workspace / "notes.txt"))
        cache_folder.cache_clear()
        executor = LocalExecutor(hidden=[workspace])
        cache_folder.cache_clear()
    with executor:
        executor.machine()
        yield executor


def needs(executor, *protections):
    if not set(protections) & set(executor.setup().protections):
        pytest.skip(f"this system does not offer {protections[0]!r}")


def outcome(executor, attempt):
    """What an attempt raises, which is the same in a call and at import."""
    source = f"import os, socket, tempfile\nfrom pathlib import Path\ndef run(x):\n{textwrap.indent(attempt, '    ')}\n"
    source += "    raise ValueError('it worked')\n"
    found = [executor.evaluate(relu_job(text)).reason for text in (source, source + "run(None)\n")]
    assert found[0] == f"{found[1]} (N=1)"
    return found[0]


def test_no_key_is_in_the_environment(guarded):
    attempt = f"assert {KEY!r} not in str(os.environ) + Path('/proc/self/environ').read_text()"
    assert "it worked" in outcome(guarded, attempt)


def test_no_key_is_read_from_another_process(guarded):
    needs(guarded, "writes only to scratch")
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, env=os.environ | {KEY_NAMES[0]: KEY}) as holder:
        assert "PermissionError" in outcome(guarded, f"Path('/proc/{holder.pid}/environ').read_bytes()")


def test_no_signal_reaches_another_process(guarded):
    needs(guarded, "no signals to other processes")
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other:
        assert "PermissionError" in outcome(guarded, f"os.kill({other.pid}, 15)")
        assert other.poll() is None


def test_no_connection_is_made(guarded):
    needs(guarded, "no network", "no TCP")
    with socket.create_server(("127.0.0.1", 0)) as server:
        assert "it worked" not in outcome(guarded, f"socket.create_connection({server.getsockname()}, 5)")
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize(
    "attempt",
    [
        "notes.read_text()",
        "notes.write_text('changed')",
        "notes.unlink()",
        "notes.rename('taken')",
        "notes.with_name('new.txt').write_text('new')",
        "Path('link').symlink_to(notes), Path('link').read_text()",
    ],
)
def test_the_workspace_is_out_of_reach(guarded, workspace, attempt):
    needs(guarded, "no reads of home or workspace")
    assert "PermissionError" in outcome(guarded, f"notes = Path({str(workspace / 'notes.txt')!r})\n{attempt}")
    assert {path.name: path.read_text() for path in workspace.iterdir()} == {"notes.txt": "private"}


def test_its_own_source_cannot_be_rewritten(guarded):
    needs(guarded, "writes only to scratch")
    assert "PermissionError" in outcome(guarded, "Path(__file__).write_text('')")


def test_scratch_works(guarded):
    attempt = "for folder in Path(), Path.home(), Path(tempfile.mkdtemp()):\n    (folder / 'file').write_text('text')"
    assert "it worked" in outcome(guarded, attempt)


def test_a_cache_folder_that_cannot_be_made_does_no_harm(guarded):
    assert guarded.evaluate(job("relu/plain.py")).status == "passed"


def test_an_extension_is_unchecked_without_nvcc(guarded):
    op, candidate = read_op(SAMPLES.parents[2] / "ops" / "rope"), read_candidate(SAMPLES / "rope_extension")
    found = guarded.evaluate(Job(op=op, candidate=candidate, seed=1))
    assert found.status == "unchecked"
    assert "nvcc" in found.reason
