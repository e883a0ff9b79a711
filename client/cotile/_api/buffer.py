"""Device memory."""

import math
import operator
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from cotile._api import keeping
from cotile._transport.arrays import to_array
from cotile._transport.encoding import decode_tensor
from cotile._transport.waiting import FOREVER, Waiter, finish
from cotile._transport.worker import DeviceTensor, WorkerConnection
from cotile_proto.errors import InvalidArgument
from cotile_proto.tensors import checks, codec, dtypes
from cotile_proto.text import parse_bool
from cotile_proto.v1.service_pb2 import Request
from cotile_proto.v1.tile_pb2 import Free, ShareBuffer, Write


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


def shared_name(name: object) -> str:
    if not isinstance(name, str) or not name.isprintable():
        raise InvalidArgument(f"a shared buffer's name is printable text, not {name!r}")
    return name


def _dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


class BufferBase(DeviceTensor):
    """What the plain and the asyncio buffer share."""

    @property
    def strides(self) -> tuple[int, ...]:
        return _dense_strides(self.shape) if self._strides is None else self._strides

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def writable(self) -> bool:
        """False for a buffer that was opened, unless it was shared as writable."""
        return self._allocation.writable

    def reshape(self, shape: int | Sequence[int], *more: int) -> Self:
        """A view of a contiguous buffer in another shape. One size may be -1."""
        sizes, count = _integers("a shape's sizes", (shape, *more) if more else shape), math.prod(self.shape)
        if sizes.count(-1) == 1 and (rest := -math.prod(sizes)) > 0:
            sizes = tuple(count // rest if size == -1 else size for size in sizes)
        if math.prod(shape_of(sizes, self.dtype)) != count:
            raise InvalidArgument(
                f"a buffer of shape {list(self.shape)} cannot have the shape {(shape, *more) if more else shape}"
            )
        if not self._dense:
            raise InvalidArgument("a view that is not contiguous cannot be reshaped; copy it to a buffer first")
        return self.view(sizes)

    def view(
        self,
        shape: int | Sequence[int],
        strides: Sequence[int] | None = None,
        offset: int = 0,
        dtype: DTypeLike | None = None,
    ) -> Self:
        """The same memory seen otherwise. `strides` and `offset` are in elements, from this view's start."""
        kind = self.dtype if dtype is None else element_dtype(dtype)
        start, remainder = divmod(self.offset * self.dtype.itemsize, kind.itemsize)
        if remainder:
            raise InvalidArgument(f"this view does not begin at a multiple of {kind.itemsize} bytes")
        sizes, start = shape_of(shape, kind), start + _integers("an offset", offset)[0]
        steps = _dense_strides(sizes) if strides is None else _integers("strides", strides)
        checks.view_span(sizes, steps, start, self._allocation.size // kind.itemsize)
        return type(self)(self._allocation, sizes, kind, steps, 0 if 0 in sizes else start)

    def __getitem__(self, index: Any) -> Self:
        parts = index if isinstance(index, tuple) else (index,)
        if not all(
            part is None or part is ... or (isinstance(part, slice | int | np.integer) and not isinstance(part, bool))
            for part in parts
        ):
            raise InvalidArgument("a buffer can be indexed by integers, slices, None and ...")
        # NumPy does the arithmetic on an array with one byte to an element. It is never read.
        whole = np.lib.stride_tricks.as_strided(np.empty(1, np.uint8), self.shape, self.strides)
        part = whole[parts if ... in parts else (*parts, ...)]
        return self.view(part.shape, part.strides, part.ctypes.data - whole.ctypes.data)

    @property
    def T(self) -> Self:
        return self.view(self.shape[::-1], self.strides[::-1])

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> codec.Array:
        """Reads it, blocking the thread."""
        if copy is False:
            raise InvalidArgument("a Buffer is on the device, so an array of it is a copy; leave copy=False out")
        return np.asarray(finish(self._read(FOREVER)), dtype)

    def __reduce__(self) -> Any:
        raise TypeError("a Buffer belongs to its client, and cannot be copied or pickled; read() it")

    def __repr__(self) -> str:
        return f"<{self.__module__}.Buffer {self.dtype}{list(self.shape)} on {self._allocation.worker.device.name}>"

    def _check_writable(self) -> None:
        if not self._allocation.writable:
            raise checks.read_only()

    def _encode_write(self, write: Write, data: Any, worker: WorkerConnection) -> codec.Packer:
        self._check_writable()
        self._describe(write.target, worker)
        try:
            array = to_array(data, self.dtype)
        except (TypeError, ValueError, OverflowError) as error:
            raise InvalidArgument(f"the data cannot be made {self.dtype}: {error}") from None
        checks.check_alike("the data", array, self)
        packer = worker.packer()
        packer.tensor(write.data, array)
        return packer

    async def _read(self, waiter: Waiter) -> codec.Array:
        request, worker = Request(), self._allocation.worker
        await worker.calls.wait_for_credit(waiter)
        self._describe(request.read.source, worker)
        pending = await worker.calls.submit(request.SerializeToString(), None, waiter)
        return decode_tensor((await pending.result(waiter)).outputs.values[0].tensor, pending.tensors)

    async def _write(self, data: ArrayLike, waiter: Waiter) -> None:
        data = await data._read(waiter) if isinstance(data, BufferBase) else data
        request, worker = Request(), self._allocation.worker
        await worker.calls.wait_for_credit(waiter)
        packer = self._encode_write(request.write, data, worker)
        await (await worker.calls.submit(request.SerializeToString(), packer, waiter)).result(waiter)

    async def _share(self, name: str, writable: bool, waiter: Waiter) -> None:
        share, worker = (
            ShareBuffer(name=shared_name(name), writable=parse_bool("writable", writable)),
            self._allocation.worker,
        )
        worker.require_protocol(2, "shared buffers")
        self._describe(share.tensor, worker)
        await worker.calls.start(Request(share_buffer=share)).result(waiter)

    async def _free(self, waiter: Waiter) -> None:
        allocation, calls = self._allocation, self._allocation.worker.calls
        if not allocation.detach():
            raise InvalidArgument("the buffer was freed already")
        request = Request(free=Free(buffer=allocation.handle))
        # Memory that was lost with its worker needs no freeing.
        if not (calls.lost or keeping.postpone(allocation, calls.post, request)):
            await waiter.until(calls.start(request))


class Buffer(BufferBase):
    """From `Client.alloc` or `Client.open_buffer`, or an output that a run kept. Slicing it gives a view."""

    def read(self, timeout: float | None = None) -> codec.Array:
        """Returns a copy of the contents, once all earlier work that names the buffer has ended."""
        return finish(self._read(Waiter(timeout)))

    def write(self, data: ArrayLike, timeout: float | None = None) -> None:
        """Waits as `read` does, and copies `data` in. An array must have the buffer's shape and dtype."""
        finish(self._write(data, Waiter(timeout)))

    def share(self, name: str, writable: bool = False) -> None:
        """Lets this user's other clients of the tile open it by name, for as long as anyone holds it."""
        finish(self._share(name, writable, FOREVER))

    def free(self) -> None:
        """Frees the memory, for every view of it. Work that names it still finishes safely.

        A command list that names it, or another client that holds it, keeps it longer.
        Under the LTS policy this returns when the tile has drained.
        """
        finish(self._free(FOREVER))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._allocation.unfreed:
            self.free()
