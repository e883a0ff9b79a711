"""ONNX's element-wise operators.

tinygrad approximates functions, and does algebra that holds only for real numbers: it takes x - x for 0, and regroups
sums and products. So a model's own arithmetic is written as expressions, which tinygrad leaves alone.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

from onnx import helper

from cotiled.drivers.sycl.compiler import library
from cotiled.drivers.sycl.compiler.library import Tensor, dtypes, expression, is_float

Operator: TypeAlias = Callable[..., Any]

_FUNCTIONS = "Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor Log Sin Sinh Tan Tanh"


def _arithmetic(sign: str) -> Operator:
    """Integers wrap round, which C promises only for unsigned ones."""
    return lambda x, y: expression(f"{{0}}{sign}{{1}}" if is_float(x) else f"(ulong){{0}}{sign}(ulong){{1}}", x, y)


_add, _subtract, _multiply = map(_arithmetic, "+-*")


def _sum(*xs: Tensor) -> Tensor:
    return functools.reduce(_add, xs)


def divide(x: Tensor, y: Tensor) -> Tensor:
    return expression("{0}/{1}", x, y if is_float(y) else (y == 0).where(1, y))


def _modulo(x: Tensor, y: Tensor, fmod: int = 0) -> Tensor:
    rest = expression("fmod({0},{1})", x, y) if is_float(x) else expression("{0}%{1}", x, (y == 0).where(1, y))
    return rest if fmod else ((rest != 0) & ((rest < 0) != (y < 0))).where(rest + y, rest)


def _power(x: Tensor, y: Tensor) -> Tensor:
    if is_float(x):
        square = y.uop.base.op is library.Ops.CONST and y.uop.base.val == 2 and not y.shape
        return _multiply(x, x) if square else expression("pow({0},{1})", x, y.cast(x.dtype))
    result = expression("pow({0},{1})", x.cast(dtypes.double), y.cast(dtypes.double))
    return result if is_float(y) else ((y < 0).where(result, expression("rint({0})", result)))


def _shift(x: Tensor, y: Tensor, direction: str) -> Tensor:
    shifted = expression("{0}<<{1}" if direction == "LEFT" else "{0}>>{1}", x, y)
    beyond = (x < 0).where(x.const_like(-1), 0) if direction != "LEFT" and not dtypes.is_unsigned(x.dtype) else 0
    return ((y < 0) | (y >= 8 * x.dtype.itemsize)).where(beyond, shifted)


def _element_type(number: int) -> Any:
    return library.dtype_of(helper.tensor_dtype_to_np_dtype(number))


def _cast(x: Tensor, dtype: Any) -> Tensor:
    """The expression keeps the rounding, where a later cast would undo this one."""
    return expression("{0}", x.cast(dtype)) if dtypes.is_float(dtype) and dtype != x.dtype else x.cast(dtype)


def clip(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    x = x if min is None else (x < min).where(min, x)
    return x if max is None else (x > max).where(max, x)


def _hard_sigmoid(x: Tensor, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return clip(alpha * x + beta, 0, 1)


def _softplus(x: Tensor) -> Tensor:
    return (x < 0).where(0, x) + expression("log1p(exp(-fabs({0})))", x)


def _gelu(x: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "tanh":
        step = expression("tanh({0})", math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))
    else:
        step = expression("erf({0})", x * math.sqrt(0.5))
    return _multiply(0.5 * x, 1 + step)


def _shrink(x: Tensor, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    return (x < -lambd).where(x + bias, (x > lambd).where(x - bias, 0)).cast(x.dtype)


OPERATORS: dict[str, Operator] = {
    **{name: functools.partial(expression, f"{name.lower()}({{0}})") for name in _FUNCTIONS.split()},
    "Abs": lambda x: expression("fabs({0})" if is_float(x) else "abs({0})", x),
    "Add": _add,
    "BiasGelu": lambda x, bias: _gelu(x + bias),
    "BitCast": lambda x, to: x.bitcast(_element_type(to)),
    "BitShift": _shift,
    "Cast": lambda x, to, **_for_8_bit_floats: _cast(x, _element_type(to)),
    "CastLike": lambda x, like, **_for_8_bit_floats: _cast(x, like.dtype),
    "Clip": clip,
    "Div": divide,
    "Elu": lambda x, alpha=1.0: (x < 0).where(alpha * expression("expm1({0})", x), x),
    "Gelu": _gelu,
    "GreaterOrEqual": lambda x, y: (x > y) | (x == y),
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": lambda x: x * _hard_sigmoid(x, 1 / 6),
    "LessOrEqual": lambda x, y: (x < y) | (x == y),
    "Mean": lambda *xs: _sum(*xs) / len(xs),
    "Mish": lambda x: x * expression("tanh({0})", _softplus(x)),
    "Mod": _modulo,
    "Mul": _multiply,
    "Pow": _power,
    "PRelu": lambda x, slope: (x < 0).where(_multiply(x, slope), x),
    "Reciprocal": functools.partial(expression, "1/{0}"),
    "Relu": lambda x: (x < 0).where(0, x),
    "Round": functools.partial(expression, "rint({0})"),
    "Shrink": _shrink,
    "Sign": lambda x: (x > 0).where(1, (x < 0).where(-1, x)) if is_float(x) else x.sign(),
    "Softplus": _softplus,
    "Sub": _subtract,
    "Sum": _sum,
}
