"""ONNX's element types, by number, by onnxruntime's name, and as NumPy types."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, NamedTuple

from cotile_proto.errors import InvalidArgument

if TYPE_CHECKING:
    import numpy as np


class ElementType(NamedTuple):
    number: int
    #: As in "tensor(float)".
    name: str
    numpy: str
    #: On the wire and in NumPy, a type narrower than a byte still takes a whole one.
    bits: int
    #: NumPy lacks it, and ml_dtypes supplies it.
    exotic: bool = False

    @property
    def itemsize(self) -> int:
        return (self.bits + 7) // 8


STRING = 8
TYPES = {
    kind.number: kind
    for kind in (
        ElementType(1, "float", "float32", 32),
        ElementType(2, "uint8", "uint8", 8),
        ElementType(3, "int8", "int8", 8),
        ElementType(4, "uint16", "uint16", 16),
        ElementType(5, "int16", "int16", 16),
        ElementType(6, "int32", "int32", 32),
        ElementType(7, "int64", "int64", 64),
        ElementType(STRING, "string", "object", 0),
        ElementType(9, "bool", "bool", 8),
        ElementType(10, "float16", "float16", 16),
        ElementType(11, "double", "float64", 64),
        ElementType(12, "uint32", "uint32", 32),
        ElementType(13, "uint64", "uint64", 64),
        ElementType(14, "complex64", "complex64", 64),
        ElementType(15, "complex128", "complex128", 128),
        ElementType(16, "bfloat16", "bfloat16", 16, exotic=True),
        ElementType(17, "float8e4m3fn", "float8_e4m3fn", 8, exotic=True),
        ElementType(18, "float8e4m3fnuz", "float8_e4m3fnuz", 8, exotic=True),
        ElementType(19, "float8e5m2", "float8_e5m2", 8, exotic=True),
        ElementType(20, "float8e5m2fnuz", "float8_e5m2fnuz", 8, exotic=True),
        ElementType(21, "uint4", "uint4", 4, exotic=True),
        ElementType(22, "int4", "int4", 4, exotic=True),
        ElementType(23, "float4e2m1", "float4_e2m1fn", 4, exotic=True),
        ElementType(24, "float8e8m0", "float8_e8m0fnu", 8, exotic=True),
        ElementType(25, "uint2", "uint2", 2, exotic=True),
        ElementType(26, "int2", "int2", 2, exotic=True),
    )
}
BY_NAME = {kind.name: kind for kind in TYPES.values()}
BY_NUMPY_NAME = {kind.numpy: kind for kind in TYPES.values()}


def element_type(number: int) -> ElementType:
    if number not in TYPES:
        raise InvalidArgument(f"{number} is not the number of an ONNX element type that cotile knows")
    return TYPES[number]


@functools.lru_cache(maxsize=256)
def of_tensor_type(text: str) -> ElementType | None:
    """The elements of "tensor(float)"; None for a type that is no plain tensor."""
    return BY_NAME.get(text[len("tensor(") : -1]) if text.startswith("tensor(") else None


@functools.cache
def to_numpy(number: int) -> np.dtype[Any]:
    import numpy as np  # The front uses this module, and has no other need of NumPy.

    kind = element_type(number)
    if kind.exotic:
        import ml_dtypes

        scalar: type[np.generic] = getattr(ml_dtypes, kind.numpy)
        return np.dtype(scalar)
    return np.dtype(kind.numpy)


@functools.lru_cache(maxsize=256)
def from_numpy(dtype: np.dtype[Any]) -> ElementType:
    if dtype.kind in "OUST":
        return TYPES[STRING]
    if dtype.name not in BY_NUMPY_NAME:
        raise InvalidArgument(f"NumPy's {dtype} has no ONNX element type")
    return BY_NUMPY_NAME[dtype.name]
