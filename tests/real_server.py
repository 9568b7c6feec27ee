"""A real model behind a real OpenAI-compatible server: `transformers serve`, on the CPU.

The first run downloads the model (270 MB). It cannot write a kernel: it tests the protocol and the repair path.
"""

import http.client
import os
import socket
import subprocess
import sys
import time
from contextlib import closing, contextmanager

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HOST = "127.0.0.1"
START_LIMIT_S = 600


@contextmanager
def real_server(tmp_path):
    """Yield `(base_url, model_name)`. The server's output goes to server.log in `tmp_path`."""
    port = _free_port()
    log = tmp_path / "server.log"
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", MODEL]
    command += ["--host", HOST, "--port", str(port), "--device", "cpu", "--dtype", "float32", "--default-seed", "0"]
    environment = {"OMP_NUM_THREADS": "1", **os.environ, "CUDA_VISIBLE_DEVICES": ""}
    with log.open("wb") as output:
        process = subprocess.Popen(
            command, cwd=tmp_path, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output
        )
    try:
        _wait_until_ready(process, port, log)
        yield f"http://{HOST}:{port}/v1", MODEL
    finally:
        process.kill()
        process.wait()


def _free_port():
    with socket.create_server((HOST, 0)) as listener:
        return listener.getsockname()[1]


def _wait_until_ready(process, port, log):
    deadline = time.monotonic() + START_LIMIT_S
    while not _is_healthy(port):
        if process.poll() is not None or time.monotonic() > deadline:
            raise RuntimeError(f"`transformers serve` did not start:\n{log.read_text(errors='replace')[-3000:]}")
        time.sleep(0.25)


def _is_healthy(port):
    try:
        with closing(http.client.HTTPConnection(HOST, port, timeout=5)) as connection:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
    except OSError:
        return False
