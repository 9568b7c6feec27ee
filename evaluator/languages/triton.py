"""Triton."""

import contextlib
import functools
import subprocess
import sysconfig
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from evaluator.languages.base import Binary, Building, count


class Triton:
    """Python with `@triton.jit` kernels. Whatever no other language recognises is taken for this."""

    name, title, asked_as = "triton", "Triton", "triton"
    interpreted = True
    built_on_load = False
    names_kernels = True

    def recognises(self, files: Mapping[str, str], main: str) -> bool:
        return True

    def intercept_launches(self, building: Building) -> None:
        from triton.compiler.errors import CompileTimeAssertionFailure
        from triton.runtime.autotuner import Autotuner
        from triton.runtime.errors import OutOfResources, PTXASError
        from triton.runtime.jit import JITFunction

        run, tune, do_compile = JITFunction.run, Autotuner.run, JITFunction._do_compile
        shape: dict[str, int] = {}  # of the launch under way
        passed_over: tuple[type[Exception], ...] = ()

        def measure_grid(function: Any, *args: Any, grid: Any, **named: Any) -> Any:
            nonlocal shape
            shape = {}
            with contextlib.suppress(Exception):  # Triton has more to offer a grid's function than we have
                meta = dict(zip(function.arg_names, args, strict=False)) | named
                shape = {"blocks": count(grid(meta) if callable(grid) else grid)}
            return run(function, *args, grid=grid, **named)

        def compile_only(function: Any, key: Any, *rest: Any, warmup: bool | None = None) -> None:
            rest += () if warmup is None else (warmup,)
            make = functools.partial(compiled, building, do_compile, function, key, *rest)
            building.compile(id(function), key, make, shape, passed_over)

        def try_every_config(tuner: Any, *args: Any, **meta: Any) -> None:
            nonlocal passed_over
            passed_over = (OutOfResources, CompileTimeAssertionFailure, PTXASError)
            tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
            try:
                for config in tuner.prune_configs(meta):
                    tuner.fn.run(*args, **meta, **config.all_kwargs())
            finally:
                passed_over = ()
            tune(tuner, *args, **meta)

        JITFunction.run, JITFunction._do_compile, Autotuner.run = measure_grid, compile_only, try_every_config

    def report_kernels(self, note: Callable[[str], None]) -> None:
        from triton.runtime.jit import JITFunction

        do_compile = JITFunction._do_compile

        def noting(function: Any, *args: Any, **named: Any) -> Any:
            kernel = do_compile(function, *args, **named)
            if is_own(function):
                note(kernel.name)
            return kernel

        JITFunction._do_compile = noting


def compiled(
    building: Building,
    do_compile: Any,
    function: Any,
    key: Any,
    signature: Any,
    device: Any,
    constants: Any,
    *rest: Any,
) -> Binary:
    from triton.backends.nvidia.driver import CudaLauncher
    from triton.runtime.errors import OutOfResources

    def compile_launcher() -> None:
        """Triton 3.6 builds one in C from the signature, and stops where it needs more. Later ones need none."""
        with contextlib.suppress(AttributeError, RuntimeError, OSError, subprocess.CalledProcessError):
            CudaLauncher(function.ASTSource(function, signature, constants), None)

    with ThreadPoolExecutor(1) as beside:
        if building.for_gpu:
            beside.submit(compile_launcher)
        kernel = do_compile(function, key, signature, device, constants, *rest)
    if kernel.metadata.shared > building.shared_bytes:
        raise OutOfResources(kernel.metadata.shared, building.shared_bytes, "shared memory")
    return Binary(
        kernel.kernel, facts={"shared_bytes": kernel.metadata.shared, "threads": 32 * kernel.metadata.num_warps}
    )


def is_own(kernel: Any) -> bool:
    """A Triton kernel that no installed package supplied, and that torch.compile did not write."""
    path = kernel.fn.__code__.co_filename
    return not path.startswith(sysconfig.get_path("purelib")) and "torch._inductor" not in kernel.fn.__module__
