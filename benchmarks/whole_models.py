"""Times whole steps by the wall clock: under torch.compile, under its best settings, and under the backend.

Each contender has a process of its own, with empty caches. All compile side by side, and are then timed in turns.
"""

import argparse
import contextlib
import gc
import json
import math
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from evaluator.spec.stats import Speedup, is_narrow, speedup, trimmed_mean

EXACT, EAGER, PLAIN, OURS = "float32", "eager", "torch.compile", "kernelyard"
CHANGES = ("liger", "wide", "causal")  # to the model, before it is compiled: the functions of model_changes.py
DESCENT = {"coordinate_descent_tuning": True}
TUNED: dict[str, tuple[dict[str, Any], str | None]] = {  # Inductor's options, and the backend of attention
    "descent": (DESCENT, None),
    "descent+efficient": (DESCENT, "EFFICIENT_ATTENTION"),
    "descent+cudnn": (DESCENT, "CUDNN_ATTENTION"),
    "descent+math": (DESCENT, "MATH"),
    "descent+combo": (DESCENT | {"combo_kernels": True}, None),
    "descent+freezing": (DESCENT | {"freezing": True}, None),
    "descent+combo+math": (DESCENT | {"combo_kernels": True}, "MATH"),
    "descent+combo+freezing": (DESCENT | {"combo_kernels": True, "freezing": True}, None),
    "max-autotune": (DESCENT | {"max_autotune": True, "combo_kernels": True}, None),
}
TURNS, MOST_SECONDS = 10, 15  # turns are added until every interval is narrow, or for this long
LONG = 0.3  # a turn is the better of two runs, unless one takes this many seconds


def parts_of(contender: str) -> tuple[list[str], str]:
    """Its changes to the model, and how it is compiled."""
    words = contender.split("+")
    return [each for each in words if each in CHANGES], "+".join(each for each in words if each not in CHANGES) or EAGER


def settings_of(contender: str, graphs: bool) -> dict[str, Any] | None:
    if contender == EAGER:
        return None
    if contender in TUNED:
        return {"options": TUNED[contender][0] | {"triton.cudagraphs": graphs}}
    mode = "reduce-overhead" if graphs else "default"
    return {"mode": mode, "backend": "inductor" if contender == PLAIN else contender}


def take_turns_at_tuning(lock: Path) -> None:
    """Inductor times its candidates while it compiles, and another's work on the GPU would mislead it."""
    from filelock import FileLock
    from torch._inductor.runtime.benchmarking import benchmarker

    measure, held = benchmarker.benchmark_gpu, FileLock(lock)

    def alone(*args: Any, **kwargs: Any) -> Any:
        with held.acquire(poll_interval=0.002):
            return measure(*args, **kwargs)

    benchmarker.benchmark_gpu = alone  # type: ignore[method-assign]


def contend(step: str, contender: str, scratch: Path, line: Connection) -> None:
    for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "XDG_CACHE_HOME"):
        os.environ[name] = str(scratch / f"{step}-{contender}" / name)
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4")
    import model_changes
    import steps
    import torch
    from filelock import FileLock
    from torch.nn.attention import SDPBackend, sdpa_kernel

    def timed() -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        made.run()
        torch.cuda.synchronize()
        return time.perf_counter() - start

    def results(made: Any) -> Any:
        logits = made.run()
        return (made.results() if made.results else logits).float().cpu().numpy()

    def exact() -> Any:
        with FileLock(scratch / "memory"):  # the float32 models are the largest, so one is held at a time
            logits = results(steps.make(step, None, exact=True))
            gc.collect()
            torch.cuda.empty_cache()
        return logits

    take_turns_at_tuning(scratch / "lock")
    names, compiler = parts_of(contender)
    changes, attention = [getattr(model_changes, name) for name in names], TUNED.get(compiler, (None, None))[1]
    torch.backends.cudnn.allow_tf32 = False
    try:
        with torch.no_grad(), sdpa_kernel(getattr(SDPBackend, attention)) if attention else contextlib.nullcontext():
            if contender == EXACT:
                return line.send((exact(), 0, 0))
            made = steps.make(step, settings_of(compiler, step in steps.WITH_CUDA_GRAPHS), changes=changes)
            first = timed()
            torch.cuda.empty_cache()  # what compiling and tuning took is no part of a step, and the others need it
            torch.cuda.reset_peak_memory_stats()
            timed()
            peak = torch.cuda.max_memory_allocated()
            line.send((results(made), first, peak))
            os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])  # the same for all: shared cores differ in speed
            while line.recv():
                line.send((seconds if (seconds := timed()) > LONG else min(seconds, timed())) * 1000 / made.count)
    except Exception:
        line.send(traceback.format_exc())


def take_turns(rows: list[dict[str, Any]], lines: list[Connection]) -> None:
    """Of one step's contenders. Each gets the first one's speed over it, from times taken in pairs."""
    end = time.monotonic() + MOST_SECONDS
    while True:
        for row, line in [*zip(rows, lines, strict=True)] * TURNS:
            line.send(True)
            row["turns"].append(line.recv())
        gains = [speedup(row["turns"], rows[0]["turns"]) for row in rows]
        if time.monotonic() > end or all(map(is_narrow, gains)):
            break
    for row, gain in zip(rows, gains, strict=True):
        row |= {"ms": trimmed_mean(row["turns"]), "speedup": gain.model_dump()}


def race(entries: list[tuple[str, str]], scratch: Path) -> list[dict[str, Any]]:
    lines, rows, logits = {}, {}, {}
    for entry in entries:
        lines[entry], theirs = multiprocessing.Pipe()
        multiprocessing.get_context("fork").Process(target=contend, args=(*entry, scratch, theirs)).start()
        theirs.close()
    for (step, contender), line in lines.items():
        if isinstance(answer := line.recv(), str):
            print(f"{step} failed under {contender}:\n{answer[-600:]}", flush=True)
            continue
        logits[step, contender], first, peak = answer
        print(f"{step} is ready under {contender}; its first call took {first:.0f} s", file=sys.stderr, flush=True)
        if contender != EXACT:
            rows[step, contender] = {"step": step, "contender": contender, "first_s": first, "peak": peak, "turns": []}
    for step in dict.fromkeys(step for step, _ in rows):
        racing = [each for each in rows if each[0] == step]
        take_turns([rows[each] for each in racing], [lines[each] for each in racing])
    for (step, contender), row in rows.items():
        lines[step, contender].send(False)
        if (right := logits.get((step, EXACT))) is not None:
            row["error"] = float((((logits[step, contender] - right) ** 2).sum() / (right**2).sum()) ** 0.5)
    for process in multiprocessing.active_children():
        process.join()
    return list(rows.values())


def show(rows: list[dict[str, Any]]) -> None:
    print("step | contender | ms | the first's speed over it | error | first call, s | peak, GB")
    for row in rows:
        figures = f"{row['ms']:.3f} | {Speedup(**row['speedup'])} | {row.get('error', math.nan):.4f}"
        figures += f" | {row['first_s']:.0f} | {row['peak'] / 1e9:.1f}"
        print(f"{row['step']} | {row['contender']} | {figures}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    rivals = f"{', '.join([EAGER, PLAIN, *TUNED])}; any of {', '.join(CHANGES)} may go before, joined by +"
    parser.add_argument("steps", nargs="+", help=f"STEP, or STEP:RIVAL,RIVAL from {rivals}")
    parser.add_argument("--backend", default=OURS, help="a library's name")
    parser.add_argument("--json", type=Path, help="where to keep every figure")
    parser.add_argument("--at-once", type=int, default=13, help="processes; each takes about 4 GB of the GPU")
    given, waves, rows = parser.parse_args(), [[]], []
    for step, _, rivals in (each.partition(":") for each in given.steps):
        entries = [(step, each) for each in (EXACT, given.backend, PLAIN, *filter(None, rivals.split(",")))]
        waves += [[]] if len(waves[-1]) + len(entries) > given.at_once else []
        waves[-1] += entries
    for wave in waves:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            show(found := race(wave, Path(scratch)))
        rows += found
        if given.json:
            given.json.write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
