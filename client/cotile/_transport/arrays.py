"""Makes NumPy arrays of what callers give: lists, arrays, and other libraries' tensors in host memory."""

import ctypes
from typing import Any

import numpy as np

from cotile_proto.tensors import codec, dtypes

#: DLPack's device types for host memory: the CPU's, and what CUDA and ROCm have pinned.
_HOST = (1, 3, 11)
#: DLPack's code for unsigned integers, and its codes for the types that NumPy lacks.
_UNSIGNED = 1
_EXOTIC = {4: "bfloat16", 10: "float8e4m3fn", 11: "float8e4m3fnuz", 12: "float8e5m2", 13: "float8e5m2fnuz"}
#: In a DLTensor, the type's code follows a pointer, the device and the rank.
_CODE_OFFSET = ctypes.sizeof(ctypes.c_void_p) + 12
_address_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def to_array(value: Any, dtype: np.dtype[Any] | None) -> codec.Array:
    """An array in the host's byte order. Lists and numbers get `dtype`, and a tensor keeps its own."""
    if hasattr(value, "__array__"):
        try:
            array = np.asarray(value)
        except (TypeError, RuntimeError):
            if not hasattr(value, "__dlpack__"):
                raise
            array = _from_dlpack(value)
    else:
        array = _from_dlpack(value) if hasattr(value, "__dlpack__") else np.array(value, dtype)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


class _Exported:
    """A DLPack capsule that has been made already."""

    def __init__(self, capsule: object) -> None:
        self._capsule = capsule

    def __dlpack__(self, **_: Any) -> Any:
        return self._capsule


def _from_dlpack(value: Any) -> codec.Array:
    """The tensor's own memory. NumPy is shown a type that it lacks as unsigned integers."""
    if value.__dlpack_device__()[0] not in _HOST:
        raise TypeError("it is not in host memory; move it to the CPU first")
    try:
        capsule = value.__dlpack__()
        code = ctypes.c_uint8.from_address(_address_in(capsule, b"dltensor") + _CODE_OFFSET)
        if exotic := _EXOTIC.get(code.value):
            code.value = _UNSIGNED
        array = np.from_dlpack(_Exported(capsule))
    except (BufferError, RuntimeError) as error:
        raise TypeError(error) from None
    return array.view(dtypes.to_numpy(dtypes.BY_NAME[exotic].number)) if exotic else array
