"""Inputs that take long to decode or copy. That is done when they run, without the worker's lock."""

import math
from contextlib import suppress
from typing import Any

import numpy as np

from cotile_proto.errors import InvalidArgument
from cotile_proto.tensors import checks, codec, dtypes
from cotile_proto.v1.values_pb2 import Value
from cotiled.drivers.memory import Array
from cotiled.tile.scheduling.loop import unlocked

#: Up to this many strings, of up to a hundred times as many bytes, are read at once.
_FEW = 256


class Deferred:
    """An input that has not been read, and shows only enough of itself to be checked against the model's signature."""

    def __init__(self, message: Value, expected: str, arenas: codec.Arenas) -> None:
        self._message, self._expected, self._arenas = message, expected, arenas
        with suppress(InvalidArgument):
            arenas(0)  # The payload can be mapped only while its request is handled.

    @unlocked
    def read(self) -> Any:
        """A value that the client cannot change, now or later."""
        value = codec.read_value(self._message, lambda tensor: _own(codec.read_tensor(tensor, self._arenas)))
        checks.check_type(f"input {self._message.name!r}", self._expected, value)
        return value


class _Strings(Deferred):
    dtype = dtypes.to_numpy(dtypes.STRING)

    def __init__(self, message: Value, expected: str, arenas: codec.Arenas) -> None:
        super().__init__(message, expected, arenas)
        self.shape = codec.checked_shape(message.tensor.shape, 0)


class Sequence(Deferred, list[Any]):
    pass


class Map(Deferred, dict[Any, Any]):
    pass


def read_or_defer(message: Value, expected: str, arenas: codec.Arenas) -> Array | Deferred | None:
    """Takes any input but a tensor of numbers. `expected` is its type in the model."""
    match message.WhichOneof("kind"):
        case "sequence":
            return Sequence(message, expected, arenas)
        case "map":
            return Map(message, expected, arenas)
        case None:
            return None
    tensor = message.tensor
    if math.prod(tensor.shape[: codec.MAX_RANK]) > _FEW or max(tensor.region.size, len(tensor.raw)) > 100 * _FEW:
        return _Strings(message, expected, arenas)
    return codec.read_tensor(tensor, arenas)


@unlocked
def dismantle(value: object) -> None:
    """Empties a value that holds many objects, a few at a time. Freeing it whole would hold the GIL throughout."""
    if isinstance(value, list | dict):
        while value:
            value.pop() if isinstance(value, list) else value.popitem()
    elif isinstance(value, np.ndarray) and value.dtype.hasobject and value.size > _FEW:
        for piece in codec.pieces(value.size):
            value.flat[piece] = None


def _own(array: Array) -> Array:
    return array if array.dtype.hasobject else array.copy()
