"""Device memory."""

import math
import operator
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from cotile._transport.calls import Deadline, Pending
from cotile._transport.link import WorkerConnection
from cotile_proto.errors import InvalidArgument
from cotile_proto.tensors import checks, codec, dtypes
from cotile_proto.v1 import tile_pb2 as pb
from cotile_proto.v1.service_pb2 import Request
from cotile_proto.v1.values_pb2 import Tensor


def element_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    """A numeric type, by NumPy's name or ml_dtypes'."""
    try:
        named = dtypes.BY_NUMPY_NAME.get(dtype) if isinstance(dtype, str) else None
        number = (named or dtypes.from_numpy(np.dtype(dtype))).number
    except TypeError:
        raise InvalidArgument(f"{dtype!r} is not a dtype") from None
    if number == dtypes.STRING:
        raise InvalidArgument("a buffer holds numbers, not strings or objects")
    return dtypes.to_numpy(number)


def _integers(what: str, given: Any) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, given)) if np.ndim(given) else (operator.index(given),)
    except (TypeError, ValueError):
        raise InvalidArgument(f"{what} must be whole numbers, not {given!r}") from None


def shape_of(shape: int | Sequence[int], dtype: np.dtype[Any]) -> tuple[int, ...]:
    return codec.checked_shape(_integers("a shape's sizes", shape), dtype.itemsize)


def _dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


class _Allocation:
    """Shared by a buffer and its views, and freed when the last has gone."""

    def __init__(self, tile: WorkerConnection, handle: int, size: int) -> None:
        self.tile, self.handle, self.size = tile, handle, size
        self.collect = weakref.finalize(self, tile.calls.post, Request(free=pb.Free(buffer=handle)))
        self.collect.atexit = False
        self._owner = tile.calls.owner()
        #: The unfinished queued runs that write to it.
        self.writers: set[Pending] = set()

    def add_writer(self, pending: Pending) -> None:
        self.writers.add(pending)
        pending.when_done(partial(self.writers.discard, pending))


class Buffer:
    """From `Client.alloc`, or an output that a run kept. Slicing it gives a view."""

    def __init__(
        self,
        allocation: _Allocation,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        strides: tuple[int, ...] | None,
        offset: int,
    ) -> None:
        self._allocation = allocation
        self.shape, self.dtype = shape, dtype
        #: In elements, as the strides are.
        self.offset = offset
        self._strides, self._dense = strides, strides is None or checks.is_dense(shape, strides)

    @classmethod
    def _adopt(cls, tile: WorkerConnection, handle: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Self:
        return cls(_Allocation(tile, handle, math.prod(shape) * dtype.itemsize), shape, dtype, None, 0)

    @property
    def strides(self) -> tuple[int, ...]:
        return _dense_strides(self.shape) if self._strides is None else self._strides

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def view(
        self,
        shape: int | Sequence[int],
        strides: Sequence[int] | None = None,
        offset: int = 0,
        dtype: DTypeLike | None = None,
    ) -> "Buffer":
        """The same memory seen otherwise. `strides` and `offset` are in elements, from this view's start."""
        kind = self.dtype if dtype is None else element_dtype(dtype)
        start, remainder = divmod(self.offset * self.dtype.itemsize, kind.itemsize)
        if remainder:
            raise InvalidArgument(f"this view does not begin at a multiple of {kind.itemsize} bytes")
        sizes, start = shape_of(shape, kind), start + _integers("an offset", offset)[0]
        steps = _dense_strides(sizes) if strides is None else _integers("strides", strides)
        checks.view_span(sizes, steps, start, self._allocation.size // kind.itemsize)
        return Buffer(self._allocation, sizes, kind, steps, 0 if 0 in sizes else start)

    def __getitem__(self, index: Any) -> "Buffer":
        parts = index if isinstance(index, tuple) else (index,)
        if not all(
            part is None or part is ... or (isinstance(part, slice | int | np.integer) and not isinstance(part, bool))
            for part in parts
        ):
            raise InvalidArgument("a buffer can be indexed by integers, slices, None and ...")
        # NumPy does the arithmetic on a stand-in with one byte to an element. It is never read.
        whole = np.lib.stride_tricks.as_strided(np.empty(1, np.uint8), self.shape, self.strides)
        part = whole[parts if ... in parts else (*parts, ...)]
        return self.view(part.shape, part.strides, part.ctypes.data - whole.ctypes.data)

    @property
    def T(self) -> "Buffer":
        return self.view(self.shape[::-1], self.strides[::-1])

    def read(self, timeout: float | None = None) -> codec.Array:
        """A copy of the contents, once all earlier work that names the buffer has ended."""
        deadline = Deadline(timeout)
        pending = self._start_read(deadline)
        pending.result(deadline)
        return self._finish_read(pending)

    def write(self, data: ArrayLike, timeout: float | None = None) -> None:
        """Waits as `read` does. An array must have the buffer's shape and dtype; a list is converted."""
        deadline = Deadline(timeout)
        self._start_write(data, deadline).result(deadline)

    def free(self) -> None:
        """Frees the memory, for every view of it. Work that names it still finishes safely.

        Under the LTS policy this returns when the tile has drained.
        """
        if pending := self._start_free():
            pending.settle()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._allocation.collect.alive:
            self.free()

    def __reduce__(self) -> Any:
        raise TypeError("a Buffer belongs to its client, and cannot be copied or pickled; read() it")

    def __repr__(self) -> str:
        return f"<cotile.Buffer {self.dtype}{list(self.shape)} on {self._allocation.tile.device.name}>"

    def _start_read(self, deadline: Deadline) -> Pending:
        request = Request()
        self._describe(request.read.source)
        return self._allocation.tile.calls.submit(request.SerializeToString(), None, deadline)

    def _finish_read(self, pending: Pending) -> codec.Array:
        array = codec.read_tensor(pending.outcome().outputs.values[0].tensor, pending.tensors)
        return array if array.flags.writeable else array.copy()

    def _start_write(self, data: ArrayLike, deadline: Deadline) -> Pending:
        try:
            array = np.asarray(data, None if hasattr(data, "__array__") else self.dtype)
        except (TypeError, ValueError, OverflowError) as error:
            raise InvalidArgument(f"the data cannot be made {self.dtype}: {error}") from None
        request, packer = Request(), self._allocation.tile.packer()
        self._describe(request.write.target)
        packer.tensor(request.write.data, array.astype(array.dtype.newbyteorder("="), copy=False))
        return self._allocation.tile.calls.submit(request.SerializeToString(), packer, deadline)

    def _start_free(self) -> Pending | None:
        """Memory that was lost with its worker needs no freeing."""
        allocation = self._allocation
        if not allocation.collect.detach():
            raise InvalidArgument("the buffer was freed already")
        calls = allocation.tile.calls
        return None if calls.lost else calls.start(Request(free=pb.Free(buffer=allocation.handle)))

    def _check(self, tile: WorkerConnection) -> int:
        """Returns the handle, if it may be used on that tile."""
        allocation = self._allocation
        if not allocation.collect.alive:
            raise InvalidArgument("the buffer was freed")
        allocation.tile.calls.check()
        if allocation.tile is not tile:
            raise InvalidArgument("the buffer is another client's")
        return allocation.handle

    def _describe(self, tensor: Tensor) -> None:
        tensor.buffer.handle, tensor.buffer.offset = self._check(self._allocation.tile), self.offset
        tensor.dtype = dtypes.from_numpy(self.dtype).number
        tensor.shape.extend(self.shape)
        if not self._dense:
            tensor.buffer.strides.extend(self.strides)

    def _filled(self, shape: tuple[int, ...]) -> "Buffer":
        """The part of this that an output of that shape took."""
        return self if shape == self.shape else self.view(shape)

    def _flush_writers(self) -> set[Pending]:
        """A plain run is in no queue, so it has to wait for these: the queued runs that fill its input."""
        if writers := self._allocation.writers.copy():
            self._allocation.tile.calls.post(Request(flush=pb.Flush()))
        return writers
