"""tinygrad, set up to write OpenCL C and to run nothing. Its internals change between versions, so it is pinned."""

import gc
import os
from typing import Any, TypeAlias
from unittest import mock

import numpy as np

from cotile_proto.errors import Unsupported
from cotile_proto.paths import install_hint

#: tinygrad reads common variables, such as DEBUG, when it is imported. It sees only these.
_ENVIRONMENT = {
    "DEV": "NULL",
    # It can then open no device and read no tensor, so no input's value can find its way into a kernel.
    "ALLOW_DEVICE_USAGE": "0",
    "CACHELEVEL": "0",
    # Level Zero takes 2 KiB of arguments.
    "MAX_KERNEL_BUFFERS": "64",
    "NO_COLOR": "1",
    "NO_MEMORY_PLANNER": "1",
    "SCACHE": "0",
    "SPEC": "0",
    "TRACEMETA": "0",
}

try:
    with mock.patch.dict(os.environ, _ENVIRONMENT, clear=True):
        import tinygrad
        from tinygrad import dtypes
        from tinygrad.codegen import do_to_program
        from tinygrad.codegen.opt import KernelOptError, Opt, OptOps
        from tinygrad.dtype import _from_np_dtype, _to_np_dtype
        from tinygrad.helpers import Context, Target
        from tinygrad.nn.onnx import onnx_ops, required_input_python_consts
        from tinygrad.renderer.cstyle import OpenCLRenderer
        from tinygrad.schedule.indexing import apply_movement_op
        from tinygrad.schedule.memory import memory_plan_rewrite
        from tinygrad.uop.ops import GroupOp, Ops, PatternMatcher, UOp, UPat
except ImportError:
    raise Unsupported(
        f"the daemon has no compiler of models for sycl devices; run: {install_hint('sycl', origin=False)}, "
        "or load what `cotile compile` has made on another machine"
    ) from None

__all__ = [
    "Context",
    "GroupOp",
    "KernelOptError",
    "Ops",
    "Opt",
    "OptOps",
    "UOp",
    "apply_movement_op",
    "dtypes",
    "memory_plan_rewrite",
    "onnx_ops",
    "required_input_python_consts",
]

# tinygrad makes millions of small objects. At Python's own threshold, collecting takes a third of a compile.
gc.set_threshold(100_000)

Tensor: TypeAlias = tinygrad.Tensor
_NARROW = (dtypes.int8, dtypes.uint8, dtypes.int16, dtypes.uint16)


def dtype_of(dtype: np.dtype[Any]) -> Any:
    if dtype.kind not in "biuf" or dtype.type.__module__ != "numpy":
        raise TypeError(f"kernels have no type {'string' if dtype.kind in 'OU' else dtype.name}")
    return _from_np_dtype(dtype)


def is_tensor(value: object) -> bool:
    return isinstance(value, tinygrad.Tensor)


def is_float(tensor: Tensor) -> bool:
    return bool(dtypes.is_float(tensor.dtype))


def numpy_type(tensor: Tensor) -> np.dtype[Any]:
    found: np.dtype[Any] = np.dtype(_to_np_dtype(tensor.dtype))
    return found


def expression(text: str, x: Tensor, y: Tensor | None = None) -> Tensor:
    """An element-wise expression of OpenCL C, such as "pow({0},{1})", on one or two tensors of one type.

    tinygrad approximates most functions, and rearranges quotients. It leaves these alone. They travel as a ternary
    operation that it never makes for OpenCL, whose last operand holds the text.
    """
    marker = UOp(Ops.CUSTOMI, x.dtype, (UOp.const(0),), text)
    return Tensor(UOp(Ops.MULACC, x.dtype, (x.uop, (x if y is None else y).uop, marker)))


def _render_expression(ctx: Any, x: Any) -> str:
    kind = ctx.render_dtype(x.dtype)
    return f"(({kind})({x.src[2].arg.format(*(f'(({kind})({ctx[operand]}))' for operand in x.src[:2]))}))"


def _render_narrow(ctx: Any, x: Any) -> str:
    """C computes in int, where ONNX's narrow integers wrap round."""
    return f"(({ctx.render_dtype(x.dtype)})({ctx.code_for_op[x.op](*(ctx[operand] for operand in x.src), x.dtype)}))"


def _greater(x: Any) -> Any:
    """A maximum with a NaN is a NaN, in whatever order the work-items meet it."""
    a, b = x.src
    return ((a < b) | b.ne(b) if dtypes.is_float(x.dtype) else a < b).where(b, a)


class _Renderer(OpenCLRenderer):  # type: ignore[misc]
    # Vector loads need an alignment that a client's view may not have.
    supports_float4 = False
    code_for_op = OpenCLRenderer.code_for_op | {
        Ops.FDIV: lambda a, b, _: f"({a}/{b})",
        Ops.MAX: None,  # With this entry, tinygrad leaves it to `extra_matcher`.
        Ops.NEG: lambda a, _: f"(-({a}))",
        Ops.SUB: lambda a, b, _: f"({a} - {b})",
    }
    extra_matcher = PatternMatcher([(UPat(Ops.MAX, name="x"), _greater)])
    string_rewrite = (
        PatternMatcher(
            [
                (UPat(Ops.CUSTOMI), lambda: ""),
                (UPat(Ops.MULACC, name="x"), _render_expression),
                (UPat(GroupOp.ALU, _NARROW, name="x"), _render_narrow),
            ]
        )
        + OpenCLRenderer.string_rewrite
    )


_RENDERER = _Renderer(Target("NULL", arch="cl_khr_fp16,cl_khr_fp64"))


def to_program(kernel: Any) -> Any:
    return do_to_program(kernel, _RENDERER)
