"""Runs Triton kernels in Triton's interpreter, mended where it differs from a GPU."""

import ast
import functools
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from torch.utils._python_dispatch import _disable_current_modes
from triton._C.libtriton import ir
from triton.language.extra import libdevice
from triton.language.extra.cuda import libdevice as cuda_libdevice
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle
from triton.runtime.jit import JITFunction

# numpy has none of these types, so the interpreter holds their bits in integers, and computes on those.
NARROW = {"bf16": torch.bfloat16, "fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}
SAME_IN_TORCH = "pow exp exp2 expm1 log log2 log10 log1p sqrt rsqrt tanh sinh cosh sin cos tan asin acos atan atan2"
SAME_IN_TORCH += " erf erfc erfinv floor ceil trunc abs isnan isinf signbit copysign fmod hypot lgamma"
LIBDEVICE: dict[str, Callable[..., torch.Tensor]] = {name: getattr(torch, name) for name in SAME_IN_TORCH.split()}
LIBDEVICE |= {"fast_expf": torch.exp, "fast_logf": torch.log, "fast_log2f": torch.log2, "fast_powf": torch.pow}
LIBDEVICE |= {"fast_dividef": torch.div, "div_rn": torch.div, "sqrt_rn": torch.sqrt, "rsqrt_rn": torch.rsqrt}
LIBDEVICE |= {"rcp_rn": torch.reciprocal, "rint": torch.round, "nearbyint": torch.round, "finitef": torch.isfinite}


def install(on_launch: Callable[[Any], None]) -> None:
    interpreted = functools.cache(InterpretedFunction)

    def run(kernel: Any, *args: Any, **named: Any) -> None:
        on_launch(kernel)
        with _disable_current_modes(), np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            interpreted(kernel.fn).run(*args, **named)

    JITFunction.run = run
    JITFunction.__call__ = lambda kernel, *args, **named: interpreted(kernel.fn).rewrite()(*args, **named)
    JITFunction.__get__ = lambda kernel, owner, _=None: kernel if owner is None else functools.partial(kernel, owner)
    # Only Triton's debug mode reads these overflow checks, and they are most of the interpreter's time.
    interpreter.interpreter_builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)
    interpreter._get_np_dtype = by_name(interpreter._get_np_dtype)  # it builds its table anew at each operation
    mend_narrow_floats()
    mend_extremes()
    mend_scalars()
    mend_syntax()
    for uses_language in (install, tl.standard.sum.fn):  # once, where Triton would at every launch and call
        interpreter._patch_lang(uses_language)
    interpreter._patch_lang = lambda _: interpreter._LangPatchScope()
    tl.extra.cuda.gdc_wait = tl.extra.cuda.gdc_launch_dependents = lambda **_: None  # no launches overlap here
    for name, function in LIBDEVICE.items():
        for module in (libdevice, cuda_libdevice):
            setattr(module, name, through_torch(function))


def by_name(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    known: dict[str, Any] = {}
    return lambda dtype: known[dtype.name] if dtype.name in known else known.setdefault(dtype.name, function(dtype))


def is_narrow(dtype: Any) -> bool:
    return dtype.scalar.name in NARROW


def widened(handle: Any) -> Any:
    if not isinstance(handle, TensorHandle) or not is_narrow(handle.dtype):
        return handle
    bits = torch.from_numpy(np.array(handle.data).view(f"int{8 * handle.data.itemsize}"))
    return TensorHandle(np.from_dlpack(bits.view(NARROW[handle.dtype.scalar.name]).float()).copy(), tl.float32)


def narrowed(data: np.ndarray, dtype: Any) -> Any:
    """Round to nearest. A GPU's casts to 8 bits saturate."""
    target, values = NARROW[dtype.scalar.name], torch.from_numpy(np.array(data, dtype=np.float32))
    if target.itemsize == 1:
        values = values.clamp(-torch.finfo(target).max, torch.finfo(target).max)
    bits = values.to(target).view(torch.uint8 if target.itemsize == 1 else torch.int16)
    return TensorHandle(np.from_dlpack(bits).view(f"uint{8 * target.itemsize}").copy(), dtype.scalar)


def in_float32(method: Callable[..., Any]) -> Callable[..., Any]:
    def call(builder: Any, *args: Any) -> Any:
        result = method(builder, *map(widened, args))
        return (
            narrowed(result.data, args[0].dtype) if is_narrow(args[0].dtype) and result.data.dtype != bool else result
        )

    return call


def mend_narrow_floats() -> None:
    cast, dot, reduce = (
        InterpreterBuilder.cast_impl,
        InterpreterBuilder.create_dot,
        interpreter.ReduceScanOpInterface.apply,
    )

    def convert(builder: Any, source: Any, dtype: Any, rounding: Any = None) -> Any:
        if rounding == ir.ROUNDING_MODE.RTZ:
            raise NotImplementedError("rounding towards zero")
        wide = widened(source)
        return narrowed(wide.data, dtype) if is_narrow(dtype) else cast(builder, wide, dtype)

    def multiply(builder: Any, a: Any, b: Any, total: Any, precision: Any, *rest: Any) -> Any:
        if precision == ir.INPUT_PRECISION.TF32 and a.dtype.scalar == tl.float32:
            a, b = (TensorHandle((x.data.view(np.uint32) & 0xFFFFE000).view(np.float32), tl.float32) for x in (a, b))
        return dot(builder, widened(a), widened(b), total, precision, *rest)

    def combine(operation: Any, given: Any) -> Any:
        if not isinstance(given, tuple) or not any(is_narrow(tensor.dtype) for tensor in given):
            return reduce(operation, given)
        results = reduce(operation, tuple(t.to(tl.float32) if is_narrow(t.dtype) else t for t in given))
        return tuple(r.to(t.dtype) if is_narrow(t.dtype) else r for r, t in zip(results, given, strict=False))

    InterpreterBuilder.cast_impl = InterpreterBuilder.create_fp_to_fp = convert
    InterpreterBuilder.create_dot = multiply
    InterpreterBuilder.get_bf16 = lambda _, number: narrowed(np.array([number]), tl.bfloat16)
    for name in ("binary_op", "unary_op", "create_fma"):
        setattr(InterpreterBuilder, name, in_float32(getattr(InterpreterBuilder, name)))
    interpreter.ReduceScanOpInterface.apply = combine


def mend_extremes() -> None:
    """A GPU's minimum, maximum and clamp drop a NaN unless they are told to keep it."""

    def clamp(builder: Any, x: Any, low: Any, high: Any, nans: Any) -> Any:
        larger, smaller = (np.maximum, np.minimum) if nans == tl.PropagateNan.ALL else (np.fmax, np.fmin)
        return builder.binary_op(builder.binary_op(x, low, larger), high, smaller)

    InterpreterBuilder.create_maxnumf = lambda builder, a, b: builder.binary_op(a, b, np.fmax)
    InterpreterBuilder.create_minnumf = lambda builder, a, b: builder.binary_op(a, b, np.fmin)
    InterpreterBuilder.create_clampf = clamp


def mend_scalars() -> None:
    """A float argument is a float32 on a GPU; and new numpy turns only an array with no axes into an index."""
    convert, patch_tensor = interpreter._implicit_cvt, interpreter._patch_lang_tensor

    def argument(arg: Any) -> Any:
        if isinstance(arg, float):
            return tl.tensor(TensorHandle(np.array([arg], dtype=np.float32), tl.float32), tl.float32)
        return convert(arg)

    def patch(tensor: Any, *scope: Any) -> None:
        patch_tensor(tensor, *scope)
        tensor.__index__ = lambda self: int(self.handle.data.item())

    interpreter._implicit_cvt, interpreter._patch_lang_tensor = argument, patch


class AsCompiled(interpreter.ASTTransformer):
    """Rewrites a kernel so that Python reads it as Triton's compiler does.

    To the compiler, a loop's counter is a tensor, and `and`, `or` and `not` work on each element of a block.
    """

    def visit_For(self, node: ast.For) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.iter, ast.Call) and ast.unparse(node.iter.func).rpartition(".")[2] == "range":
            counter = ast.unparse(node.target)
            node.body.insert(0, *ast.parse(f"{counter} = interpreter_semantic.to_tensor({counter})").body)
        return node

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        return super().visit_Assign(self.generic_visit(node))

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        operands = ", ".join(f"lambda: {ast.unparse(self.visit(value))}" for value in node.values)
        return ast.parse(f"_joined({isinstance(node.op, ast.And)}, {operands})", mode="eval").body

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.op, ast.Not):
            return ast.Call(ast.Name("_negated", ast.Load()), [node.operand], [])
        return node


def joined(every: bool, first: Callable[[], Any], *rest: Callable[[], Any]) -> Any:
    left = first()
    if not rest or (not isinstance(left, tl.tensor) and bool(left) != every):
        return left
    right = joined(every, *rest)
    if not isinstance(left, tl.tensor):
        return right
    return (left != 0) & (right != 0) if every else (left != 0) | (right != 0)


def mend_syntax() -> None:
    interpreter.FunctionRewriter.ast_transformer = AsCompiled()
    interpreter._joined = joined  # a kernel sees the interpreter's globals
    interpreter._negated = lambda operand: operand == 0 if isinstance(operand, tl.tensor) else not operand


def through_torch(function: Callable[..., torch.Tensor]) -> Callable[..., Any]:
    def call(*args: Any, **_: Any) -> Any:
        tensors = [interpreter.interpreter_semantic.to_tensor(arg) for arg in args]
        result = np.from_dlpack(function(*(torch.from_numpy(np.array(widened(t.handle).data)) for t in tensors))).copy()
        dtype = {"bool": tl.int1, "float32": tl.float32, "float64": tl.float64}[result.dtype.name]
        shaped = any(tensor.type.is_block() for tensor in tensors)
        return tl.tensor(TensorHandle(result, dtype), tl.block_type(dtype, list(result.shape)) if shaped else dtype)

    return call
