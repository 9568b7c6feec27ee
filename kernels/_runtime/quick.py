"""Cheap launches of Triton's kernels."""

import functools
from collections.abc import Callable
from typing import Any

from .libcuda import current_device, current_stream


def specialisation(arg: Any) -> Any:
    """Triton's own key for an argument, such as a tuple or a tensor descriptor."""
    from triton._C.libtriton import native_specialize_impl  # CUDA kernels never need Triton
    from triton.backends.compiler import BaseBackend

    return native_specialize_impl(BaseBackend, arg, False, True, True)


class Quick:
    """A cheap launcher for a Triton kernel. It goes above `@triton.jit`, and halves the host's time for a launch.

    The grid is a tuple. Run-time arguments go by position; constexprs and options by keyword.
    """

    def __init__(self, kernel: Any) -> None:
        self.kernel = kernel
        self.kept: dict[Any, Any] = {}
        self.positional = next((param.num for param in kernel.params if param.is_constexpr), len(kernel.params))

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        return functools.partial(self.launch, (*grid, 1, 1)[:3])

    def launch(self, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
        if len(args) != self.positional:
            raise TypeError(f"{self.kernel.__name__} takes {self.positional} arguments by position, then constexprs")
        values, kinds = [], list[Any]()  # kinds tells apart all that Triton specialises on
        for arg in args:
            if type(arg) is int:
                kinds.append(-1 if arg == 1 else (arg & 15 == 0) + 2 * (not -(2**31) <= arg < 2**31))
            elif hasattr(arg, "data_ptr"):
                dtype, arg = arg.dtype, arg.data_ptr()
                kinds += [dtype, arg & 15 == 0]
            else:
                kinds.append(float if type(arg) is float else specialisation(arg))
            values.append(arg)
        device = current_device() if self.kept else -1
        kept = self.kept.get((device, *kinds, *options.items()))
        if kept is not None:
            run, fixed, constexprs = kept
            run(*grid, current_stream(device), *fixed, *values, *constexprs)
        elif (done := self.kernel[grid](*args, **options)) is not None:
            constexprs = [options.get(param.name, param.default) for param in self.kernel.params[self.positional :]]
            fixed = (done.function, done.packed_metadata, None, None, None)
            self.kept[(current_device(), *kinds, *options.items())] = (done.run, fixed, constexprs)
