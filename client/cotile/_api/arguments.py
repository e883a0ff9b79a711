"""Python values as kernel arguments, and as a buffer's elements."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np

from cotile._api.buffer import BufferBase
from cotile._api.program import LocalMemory
from cotile._transport.worker import WorkerConnection
from cotile_proto import launches, options
from cotile_proto.errors import InvalidArgument
from cotile_proto.v1.model_pb2 import Kernel
from cotile_proto.v1.tile_pb2 import Launch

_Parameter = Kernel.Parameter
_STRUCTURES = (bytes, bytearray, ctypes.Structure, ctypes.Union)
_NUMBERS = (int, float, np.integer, np.floating, np.bool_)


def fingerprint(arguments: Sequence[Any], worker: WorkerConnection) -> list[tuple[object, ...]]:
    """Returns a cache key that is equal for arguments that make the same message."""
    return [
        (argument._check(worker), argument.offset, argument.dtype, argument.shape, argument._strides)
        if isinstance(argument, BufferBase)
        else (argument.dtype, argument.shape, argument.tobytes())
        if isinstance(argument, np.generic | np.ndarray)
        else (type(argument), bytes(argument) if isinstance(argument, _STRUCTURES) else repr(argument))
        for argument in arguments
    ]


def encode_argument(kernel: Kernel, index: int, given: Any, worker: WorkerConnection) -> Launch.Argument:
    """The caller checks that the result is of the parameter's kind."""
    message, parameter = Launch.Argument(), kernel.parameters[index]
    if isinstance(given, BufferBase):
        if parameter.kind == _Parameter.BUFFER:
            start = given.offset * given.dtype.itemsize
            launches.check_pointer(kernel, index, start, dense=given._dense, writable=given.writable)
        if given.offset:
            given._describe(message.tensor, worker)
        else:
            message.buffer = given._check(worker)
    elif given is None:
        message.null.SetInParent()
    elif isinstance(given, LocalMemory):
        message.local_bytes = options.integer("LocalMemory", given.nbytes, 1)
    elif isinstance(given, _NUMBERS):
        floating = isinstance(given, float | np.floating) or (isinstance(given, int) and parameter.floating)
        setattr(message, "floating" if floating else "integer", _number(given, floating, kernel, index))
    elif parameter.kind == _Parameter.VECTOR and isinstance(given, list | tuple | np.ndarray):
        message.value = _vector(given, kernel, index)
    elif isinstance(given, _STRUCTURES):
        message.value = bytes(given)
    elif isinstance(given, np.void | np.ndarray) and given.size == 1 and given.dtype.names:
        if given.dtype.hasobject or not given.dtype.isnative:
            raise InvalidArgument(f"{launches.label(kernel, index)} must have only numbers, in the host's byte order")
        message.value = given.tobytes()
    else:
        raise InvalidArgument(
            f"{launches.label(kernel, index)} must be {launches.expected(parameter)}, not a {type(given).__name__}"
        )
    return message


def _number(given: Any, floating: bool, kernel: Kernel, index: int) -> bytes:
    """A NumPy scalar has a width of its own, and a Python number takes the parameter's."""
    parameter, own = kernel.parameters[index], isinstance(given, np.generic)
    numeric = parameter.kind in (_Parameter.SCALAR, _Parameter.VECTOR)
    width = given.itemsize if own else parameter.width if numeric else 8
    if floating:
        try:
            with np.errstate(over="raise"):
                return np.array(given, f"f{max(width, 2)}").tobytes()
        except ArithmeticError:
            pass
    else:
        # A negative number for an unsigned parameter is C's way to write a mask, and C says what it becomes.
        signed, half = width == parameter.width and parameter.sign == _Parameter.SIGNED, 1 << 8 * width - 1
        if -half <= int(given) < (half if signed else 2 * half):
            return int(given).to_bytes(width, "little", signed=int(given) < 0)
    raise InvalidArgument(
        f"{given} does not fit {launches.label(kernel, index)}, which is {launches.expected(parameter)}"
    )


def _vector(given: Any, kernel: Kernel, index: int) -> bytes:
    parameter, items = kernel.parameters[index], list(given) if getattr(given, "ndim", 1) == 1 else []

    def fits(item: Any) -> bool:
        if isinstance(item, np.generic):
            return (
                isinstance(item, np.floating if parameter.floating else np.integer) and item.itemsize == parameter.width
            )
        return isinstance(item, int | float if parameter.floating else int)

    if len(items) != parameter.length or not all(map(fits, items)):
        raise InvalidArgument(f"{launches.label(kernel, index)} must be {launches.expected(parameter)}, not {given!r}")
    data = b"".join(_number(item, parameter.floating, kernel, index) for item in items)
    return data.ljust(launches.size_of(parameter), b"\0")


def encode_element(value: Any, dtype: np.dtype[Any]) -> Launch.Argument:
    """A number as one element of a buffer. It may be rounded to a floating-point type, but never cut or wrapped."""
    number = value.item() if isinstance(value, np.generic | np.ndarray) and value.size == 1 else value
    try:
        if isinstance(number, int | float | complex):
            with np.errstate(over="raise", invalid="raise"):
                element = np.array(number, dtype)
            rounds = "float" in dtype.name or "complex" in dtype.name
            if element.item() == number or (rounds and np.isfinite(element) == np.isfinite(complex(number))):
                return Launch.Argument(value=element.tobytes())
    except (TypeError, ValueError, ArithmeticError):
        pass
    raise InvalidArgument(f"a buffer of {dtype} cannot be filled with {value!r}")
