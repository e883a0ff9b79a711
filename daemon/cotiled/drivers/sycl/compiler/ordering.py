"""The operators that find where the greatest or least elements are. A NaN never gives an index out of range."""

import math
from typing import Any

from cotiled.drivers.sycl.compiler.library import Tensor, dtypes, is_float, onnx_ops

_SIGNED = {2: dtypes.int16, 4: dtypes.int32, 8: dtypes.int64}


def _with_nan_as(x: Tensor, value: float) -> Tensor:
    return (x != x).where(value, x) if is_float(x) else x


def _positions(x: Tensor, axis: int) -> Tensor:
    return Tensor.arange(x.shape[axis]).reshape([-1 if each == axis % x.ndim else 1 for each in range(x.ndim)])


def _place_of_greatest(x: Tensor, axis: int, *, last: bool = False) -> Tensor:
    """As onnxruntime does, this passes over a NaN, unless that comes first. The place then lies outside the axis."""
    first = x.shrink_to([1 if each == axis % x.ndim else size for each, size in enumerate(x.shape)])
    found = (x == _with_nan_as(x, -math.inf).max(axis, keepdim=True)) & (first == first)
    if last:
        return found.where(_positions(x, axis), -1).max(axis, keepdim=True)
    return found.where(_positions(x, axis), x.shape[axis]).min(axis, keepdim=True)


def argument_of_greatest(x: Tensor, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    place = _place_of_greatest(x, axis, last=bool(select_last_index))
    place = ((place < 0) | (place == x.shape[axis])).where(0, place).cast(dtypes.int64)
    return place if keepdims else place.squeeze(axis)


def argument_of_least(x: Tensor, **attributes: int) -> Tensor:
    return argument_of_greatest(-x if is_float(x) else ~x, **attributes)


def hardmax(x: Tensor, axis: int = -1) -> Tensor:
    return (_positions(x, axis) == _place_of_greatest(x, axis)).cast(x.dtype)


def max_pool(x: Tensor, **attributes: Any) -> tuple[Tensor, Tensor]:
    return onnx_ops["MaxPool"](x, **attributes)[0], onnx_ops["MaxPool"](_with_nan_as(x, math.inf), **attributes)[1]


def top_k(x: Tensor, *k: Any, **attributes: int) -> Any:
    """Floats are sorted as integers of the same order, among which a NaN is the greatest."""
    count = k or (attributes.pop("k"),)  # It was an attribute before opset 10.
    if not is_float(x):
        return onnx_ops["TopK"](x, *count, **attributes)
    signed = _SIGNED[x.dtype.itemsize]
    size = x.bitcast(signed) & signed.max
    keys, places = onnx_ops["TopK"]((x < 0).where(-size, size), *count, **attributes)
    sizes = keys.abs().bitcast(x.dtype)
    return (keys < 0).where(-sizes, sizes), places
