"""Device buffers: their allocation, their views, and their way back to the pool."""

from __future__ import annotations

import itertools
import math
import secrets
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from cotile_proto.errors import DependencyFailed, Error, InvalidArgument, LimitExceeded
from cotile_proto.tensors import checks, codec, dtypes
from cotile_proto.text import format_size
from cotile_proto.v1.values_pb2 import Tensor
from cotiled import host, policies
from cotiled.drivers.base import Array, Bytes, Memory
from cotiled.logs import log
from cotiled.tile.memory.pool import Pool, size_class
from cotiled.tile.memory.quota import Quota
from cotiled.tile.scheduling.loop import Action, clock
from cotiled.tile.scheduling.task import Task

if TYPE_CHECKING:
    from cotiled.tile.scheduling.executor import Tile
    from cotiled.tile.server.client import Client

#: An unused pool goes back to the driver after this long.
_POOL_IDLE = 5.0
_MARKS_KEPT = 256


class Buffer:
    def __init__(self, handle: int, size: int, memory: Memory, owner: Client) -> None:
        self.handle, self.size, self.memory, self.owner = handle, size, memory, owner
        #: The unfinished work that names it.
        self.users: set[Task] = set()
        #: The ranges of bytes that a failed run may have half written. Replaced, never changed in place.
        self.poisoned: Sequence[tuple[int, int, Error]] = ()


class View:
    """Elements of a buffer, checked to lie inside it."""

    def __init__(self, buffer: Buffer, tensor: Tensor, limit: int) -> None:
        if tensor.dtype == dtypes.STRING:
            raise InvalidArgument("a device buffer holds numbers, not strings")
        self.buffer, self.dtype = buffer, dtypes.to_numpy(tensor.dtype)
        itemsize = self.dtype.itemsize
        self.shape = codec.checked_shape(tensor.shape, itemsize)
        self.nbytes = math.prod(self.shape) * itemsize
        codec.check_size("the view takes", self.nbytes, limit)
        strides, offset = tuple(tensor.buffer.strides), tensor.buffer.offset
        first, end = checks.view_span(self.shape, strides, offset, buffer.size // itemsize)
        self.dense = checks.is_dense(self.shape, strides)
        #: The bytes of the buffer that it reaches.
        self.start, self.span = first * itemsize, (end - first) * itemsize
        self._origin = (offset - first) * itemsize
        self._strides = [stride * itemsize if self.shape[axis] > 1 else 0 for axis, stride in enumerate(strides)]

    def over(self, span: Bytes) -> Array:
        """The view, laid over the bytes that it reaches or over a copy of them."""
        if self.dense:
            return span.view(self.dtype).reshape(self.shape)
        return np.ndarray(self.shape, self.dtype, span, self._origin, self._strides)

    def array(self) -> Array:
        memory = self.buffer.memory.host
        assert memory is not None
        return self.over(memory[self.start : self.start + self.span])

    def _reaches(self, start: int, end: int) -> bool:
        return start < self.start + self.span and self.start < end

    def check_unpoisoned(self) -> None:
        for start, end, error in self.buffer.poisoned:
            if self._reaches(start, end):
                raise DependencyFailed(f"the run that was to fill this buffer failed; fill it again: {error}")

    def written(self, error: Error | None) -> None:
        """Notes how the latest attempt to fill it ended. What an earlier one spoiled beyond it stays so."""
        if self.span and (error or self.buffer.poisoned):
            first, last = self.start, self.start + self.span
            others = [
                (start, end, cause)
                for low, high, cause in self.buffer.poisoned
                for start, end in ((low, min(high, first)), (max(low, last), high))
                if start < end
            ][-_MARKS_KEPT:]
            self.buffer.poisoned = [*others, (first, last, error)] if error else others

    def check_writable(self) -> None:
        """Refuses a view that has one element in two places."""
        reach = 0
        for stride, size in sorted(zip(map(abs, self._strides), self.shape, strict=False)):
            if size > 1 and stride <= reach and not self.dense:
                raise InvalidArgument("a view whose elements may overlap cannot be written to")
            reach += stride * (size - 1)


class DeviceMemory:
    def __init__(self, tile: Tile) -> None:
        self._tile = tile
        self._default_cap = host.memory()[0] * 3 // 4
        #: Each block with the client whose bytes it still holds.
        self.pool: Pool[tuple[Memory, int]] = Pool()
        self._in_use = 0
        self._last_used = 0.0
        #: The totals of all clients, dead ones included.
        self.allocated = self.held_back = 0
        # No two workers hand out the same handle.
        self.handles = itertools.count(secrets.randbits(22) << 40 | 1)

    def allocate(self, client: Client, size: int, *, zero: bool) -> Buffer:
        """Called without the lock. Without `zero`, the buffer may hold this client's own old bytes."""
        tile, block = self._tile, size_class(size)
        with tile.lock:
            if self._in_use + block > (cap := tile.settings.max_memory or self._default_cap):
                raise LimitExceeded(
                    f"the tile has {format_size(self._in_use)} in buffers, and {format_size(size)} more would pass "
                    f"max_memory ({format_size(cap)}); free some buffers, or raise the limit"
                )
            client.quota.take_memory(tile.settings, size)
            self._count(client.quota, size, 1)
            pooled = self.pool.take(block)
            self._trim(cap - self._in_use)
        try:
            memory, last_owner = pooled or (self._from_driver(block), 0)
            if (zero or last_owner != client.id) and not (memory.born_zeroed and not pooled):
                memory.zero()
        except BaseException:
            with tile.lock:
                self._uncount(client.quota, size)
            raise
        return Buffer(next(self.handles), size, memory, client)

    def release(self, buffer: Buffer, answer: Action = lambda: None) -> None:
        """Until it is back in the pool, the buffer counts against its owner."""
        quota, size, held_back = buffer.owner.quota, buffer.size, 0

        def hold_back() -> None:
            nonlocal held_back
            held_back = size
            self._hold(quota, size)
            log.warning("the tile did not drain in time; memory is held back", client=buffer.owner.id, bytes=size)

        def free() -> None:
            if held_back:
                self._hold(quota, -size)
                log.info("held-back memory is released", client=buffer.owner.id, bytes=size)
            self._uncount(quota, size)
            if size_class(size) > self._tile.settings.max_pool:
                buffer.memory.free()
            else:
                self.pool.put(size_class(size), (buffer.memory, buffer.owner.id))
                self._trim(self._tile.settings.max_pool)

        policies.release(self._tile, buffer.users, free, answer, hold_back)

    def trim_if_idle(self, now: float) -> None:
        if self.pool.size and now - self._last_used > _POOL_IDLE:
            self._trim(0)

    def _from_driver(self, block: int) -> Memory:
        try:
            return self._tile.driver.allocate(block)
        except (MemoryError, OSError):
            emptied = threading.Event()
            with self._tile.lock:
                self._trim(0, emptied.set)
            emptied.wait(self._tile.settings.drain_timeout)
        try:
            return self._tile.driver.allocate(block)
        except (MemoryError, OSError):
            raise LimitExceeded(f"the device has no room for {format_size(block)}; free some buffers") from None

    def _trim(self, cap: int, then: Action = lambda: None) -> None:
        def free() -> None:
            for memory, _ in blocks:
                memory.free()
            then()

        if blocks := self.pool.trim(cap):
            self._tile.retire(free)
        else:
            then()

    def _count(self, quota: Quota, size: int, sign: int) -> None:
        self._in_use += sign * size_class(size)
        self.allocated += sign * size
        quota.allocated += sign * size
        self._last_used = clock()
        self._tile.statistics.changed()

    def _uncount(self, quota: Quota, size: int) -> None:
        quota.give_memory(size)
        self._count(quota, size, -1)

    def _hold(self, quota: Quota, size: int) -> None:
        self.held_back += size
        quota.held_back += size
        self._tile.statistics.changed()
