"""The warm parent: it has imported torch and Triton, has no CUDA context, and forks every other worker."""

import contextlib
import gc
import json
import os
import select
import shutil
import signal
import socket
import sys
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import psutil
import torch._dynamo  # a child's first trace or dispatch mode would import these, which takes seconds
import torch._inductor.config  # noqa: F401

from evaluator.builder.main import Builder
from evaluator.judge.main import serve_jobs
from evaluator.parent import sandbox
from evaluator.parent.service import serve
from evaluator.runner.counters import Profiler
from evaluator.runner.main import Runner
from evaluator.runner.sanitizer import Sanitizer
from evaluator.shared import build_cache
from evaluator.shared.channel import Channel

ROLES: dict[str, Callable[..., Any]] = {
    "builder": Builder,
    "disassembler": Builder,
    "profiler": Profiler,
    "runner": Runner,
    "sanitizer": Sanitizer,
}


def main() -> None:
    settings = json.loads(sys.argv[1])
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    sandbox.adopt_orphans()
    root = Path(tempfile.mkdtemp(prefix="kernelyard-")).resolve()
    try:
        os.chdir(root)
        build_cache.warm_up(root / "common")
        gc.freeze()
        control, judges_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        client = socket.socket(fileno=settings["channel"])
        if not (pid := os.fork()):
            control.close()
            live_as(lambda: serve_jobs(Channel(client), judges_end, root, settings))
        client.close()
        judges_end.close()
        serve_forks(control, {pid})
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        while end_strays(set()):
            select.select([], [], [], 0.01)
        shutil.rmtree(root, ignore_errors=True)
    os._exit(0)  # unloading torch takes a second, and there is nothing left to flush


def serve_forks(control: socket.socket, live: set[int]) -> None:
    """Until the command that started us, or the judge, has gone."""
    dying = False
    while True:
        ready, _, _ = select.select([control, sys.stdin], [], [], 0.05 if dying else None)
        if sys.stdin in ready:
            return
        if ready:
            data, descriptors, _, _ = socket.recv_fds(control, 2**16, 4)
            if not data:
                return
            request = json.loads(data)
            if "end" in request:
                live.remove(request["end"])
                answer = end(request["end"], request["wait"])
            else:
                live.add(answer := start(request, descriptors, control))
            control.send(str(answer).encode())
            dying = dying or "end" in request
        else:
            dying = end_strays(live)


def end(pid: int, wait: bool) -> int:
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)
        os.killpg(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) if wait else 0


def end_strays(live: set[int]) -> bool:
    """Kill and collect every child that is not live. Returns whether there was one."""
    strays = [child for child in psutil.Process().children() if child.pid not in live]
    for stray in strays:
        with contextlib.suppress(psutil.Error):
            for process in [stray, *stray.children(recursive=True)]:
                process.kill()
        os.waitpid(stray.pid, os.WNOHANG)
    return bool(strays)


def start(request: dict[str, Any], descriptors: list[int], control: socket.socket) -> int:
    if not (pid := os.fork()):
        control.close()
        live_as(lambda: work(request, *descriptors))
    for descriptor in descriptors:
        os.close(descriptor)
    return pid


def live_as(life: Callable[[], None]) -> NoReturn:
    """A forked child never returns into the parent's code."""
    try:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.setsid()
        sandbox.die_with_parent()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        life()
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stderr.flush()
        os._exit(0)


def work(request: dict[str, Any], channel: int, log: int, *others: int) -> None:
    os.dup2(log, 1)
    os.dup2(log, 2)
    scratch = request["scratch"]
    os.chdir(scratch)
    os.environ.update(HOME=scratch, TMPDIR=scratch, TORCHINDUCTOR_CACHE_DIR=scratch)
    tempfile.tempdir = scratch
    sys.dont_write_bytecode = True
    protections = sandbox.contain(request["protections"], [scratch, *request["writable"]], request["hidden"])
    serve(Channel(socket.socket(fileno=channel)), lambda: ROLES[request["role"]](*others), protections)
