"""Turns values into messages and back.

A tensor is an array, a sequence a list, a map a dict, and an empty optional None.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cotile_proto.errors import InvalidArgument, LimitExceeded
from cotile_proto.ipc import packets
from cotile_proto.tensors import dtypes, strings
from cotile_proto.text import format_size
from cotile_proto.v1.values_pb2 import Region, Tensor, TensorSeries, Value

Array = NDArray[Any]
#: Gives the whole of an arena, or for 0 the message's payload.
Arenas = Callable[[int], Array]

#: NumPy's own limit.
MAX_RANK = 64
#: From this many inputs or outputs, those that are alike are named in series.
MANY = 6
#: Python objects are made and freed this many at a time, so that other threads get the GIL between.
_PIECE = 8192


def pieces(count: int) -> Iterator[slice]:
    return (slice(start, start + _PIECE) for start in range(0, count, _PIECE))


def bytes_of(array: Array) -> Array:
    """A dense array's own bytes, or a dense copy's."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def checked_shape(dims: Sequence[int], itemsize: int) -> tuple[int, ...]:
    shape = tuple(dims)
    if len(shape) > MAX_RANK:
        raise InvalidArgument(f"a tensor has rank {len(shape)}, expected at most {MAX_RANK}")
    if shape and min(shape) < 0:
        raise InvalidArgument(f"shape {list(shape)} has a negative dimension, expected sizes of 0 or more")
    if math.prod(filter(None, shape)) * (itemsize or 8) >= 2**63:
        raise InvalidArgument(f"shape {list(shape)} overflows, expected fewer than 2**63 bytes")
    return shape


def check_size(what: str, size: int, limit: int) -> None:
    if size > limit:
        raise LimitExceeded(f"{what} {format_size(size)}, more than max_request ({format_size(limit)})")


class Packer:
    """Puts tensors in the message up to `inline` bytes in all, and the rest in a payload.

    The payload refers to the caller's arrays until it is written out.
    """

    def __init__(self, inline: int, limit: int) -> None:
        self._inline, self._limit, self._total = inline, limit, 0
        self.parts: list[tuple[int, Array]] = []
        self.size = 0

    def value(self, message: Value, value: Any) -> None:
        if isinstance(value, list):
            message.sequence.SetInParent()
            for item in value:
                self.value(message.sequence.items.add(), item)
        elif isinstance(value, dict):
            self.tensor(message.map.keys, _column(list(value)))
            self.tensor(message.map.values, _column(list(value.values())))
        elif value is not None:
            self.tensor(message.tensor, value)

    def tensor(self, message: Tensor, array: Array) -> None:
        message.dtype = dtypes.from_numpy(array.dtype).number
        message.shape.extend(array.shape)
        if message.dtype == dtypes.STRING:
            array = np.frombuffer(strings.join(map(_utf8, array.flat)), np.uint8)
        self._total += array.nbytes
        check_size("the tensors take", self._total, self._limit)
        if array.nbytes <= self._inline:
            self._inline -= array.nbytes
            message.raw = array.tobytes()
        else:
            message.region.offset, message.region.size = self.size, array.nbytes
            self.parts.append((self.size, bytes_of(array)))
            self.size = packets.aligned(self.size + array.nbytes)

    def memfd(self) -> int | None:
        return packets.sealed(self.size, self.parts) if self.parts else None


def _column(items: list[Any]) -> Array:
    column = np.array(items, object if any(isinstance(item, str | bytes) for item in items) else None)
    if column.ndim != 1:
        raise InvalidArgument("a map's keys and values must be numbers or strings")
    return column


def _utf8(element: object) -> bytes:
    if isinstance(element, bytes):
        return element
    try:
        return str(element).encode()
    except UnicodeEncodeError as error:
        raise InvalidArgument(f"a string cannot be written as UTF-8: {error.reason}") from None


def region_of(region: Region, arenas: Arenas) -> Array:
    arena = arenas(region.arena)
    if region.offset + region.size > arena.size:
        raise InvalidArgument(
            f"{region.size} bytes at offset {region.offset} lie outside the {arena.size} bytes that were shared"
        )
    return arena[region.offset : region.offset + region.size]


def read_tensor(message: Tensor, arenas: Arenas) -> Array:
    """A view of the numbers where they lie, or a copy of the strings. Nothing is allocated on trust."""
    kind = dtypes.element_type(message.dtype)
    shape = checked_shape(message.shape, kind.itemsize)
    place = message.WhichOneof("place")
    if place == "buffer":
        raise InvalidArgument("a device buffer can be a whole input or output, and nothing else")
    data = region_of(message.region, arenas) if place == "region" else np.frombuffer(message.raw, np.uint8)
    if kind.number == dtypes.STRING:
        return _read_strings(data.tobytes(), math.prod(shape)).reshape(shape)
    if data.size != (needed := math.prod(shape) * kind.itemsize):
        raise InvalidArgument(f"a {kind.numpy} tensor of shape {list(shape)} has {data.size} bytes, expected {needed}")
    if message.region.offset % kind.itemsize:
        raise InvalidArgument(f"a {kind.numpy} tensor's offset must be a multiple of {kind.itemsize}")
    return data.view(dtypes.to_numpy(kind.number)).reshape(shape)


def _read_strings(data: bytes, count: int) -> Array:
    texts = np.empty(min(count, len(data) // 4), object)
    try:
        for index, element in enumerate(strings.split(data, count)):
            texts[index] = element.decode()
    except UnicodeDecodeError:
        raise InvalidArgument("a string tensor holds bytes that are not UTF-8") from None
    return texts


def read_series(message: TensorSeries, arenas: Arenas) -> dict[str, Array]:
    """Views of the tensors, by name."""
    names, offsets, region = message.names[:], message.offsets[:], message.region
    if not (region.arena and 0 < len(set(names)) == len(names) == len(offsets)) or message.dtype == dtypes.STRING:
        raise InvalidArgument(
            "a series needs an arena, a type of numbers, and an offset for each of its distinct names"
        )
    place = Region(arena=region.arena, offset=max(offsets), size=region.size)
    last = read_tensor(Tensor(dtype=message.dtype, shape=message.shape[:], region=place), arenas)
    if math.gcd(*offsets) % last.itemsize:
        raise InvalidArgument(f"a {last.dtype} tensor's offset must be a multiple of {last.itemsize}")
    shape, dtype, arena = last.shape, last.dtype, arenas(region.arena)
    return {name: np.ndarray(shape, dtype, arena, offset) for name, offset in zip(names, offsets, strict=True)}


def write_series(
    message: TensorSeries,
    shape: Sequence[int],
    dtype: np.dtype[Any],
    names: Iterable[str],
    places: Iterable[int],
    arena: int | None,
) -> None:
    """`places` are offsets in the arena, or with no arena the handles of buffers."""
    message.dtype = dtypes.from_numpy(dtype).number
    message.shape.extend(shape)
    message.names.extend(names)
    if arena is None:
        message.buffers.extend(places)
    else:
        message.region.arena, message.region.size = arena, math.prod(shape) * dtype.itemsize
        message.offsets.extend(places)


def read_value(message: Value, tensor: Callable[[Tensor], Array]) -> Any:
    """Decodes a value, recursively. protobuf bounds the nesting."""
    match message.WhichOneof("kind"):
        case "tensor":
            return tensor(message.tensor)
        case "sequence":
            return [read_value(item, tensor) for item in message.sequence.items]
        case "map":
            keys, values = tensor(message.map.keys), tensor(message.map.values)
            if keys.ndim != 1 or keys.shape != values.shape:
                raise InvalidArgument("a map's keys and values must be of rank 1 and of one length")
            return {
                key: value
                for piece in pieces(keys.size)
                for key, value in zip(keys[piece].tolist(), values[piece].tolist(), strict=True)
            }
    return None
