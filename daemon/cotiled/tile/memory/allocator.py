"""Allocates device buffers, and takes them back into the pool."""

import itertools
import secrets
import threading

from cotile_proto.errors import LimitExceeded
from cotile_proto.text import format_size
from cotiled import host, policies
from cotiled.config.settings import LiveSettings
from cotiled.drivers.base import Driver, Memory
from cotiled.logs import log
from cotiled.tile.memory.buffer import Buffer
from cotiled.tile.memory.pool import Pool, size_class
from cotiled.tile.memory.quota import Quota
from cotiled.tile.scheduling.executor import Executor
from cotiled.tile.scheduling.loop import Action, clock, unlocked

#: An unused pool goes back to the driver after this long.
_POOL_IDLE = 5.0


class Allocator:
    def __init__(self, driver: Driver, executor: Executor, settings: LiveSettings) -> None:
        self._driver, self._executor, self._lock, self._settings = driver, executor, executor.loop.lock, settings
        self._default_cap = host.memory()[0] * 3 // 4
        #: Each block with the client whose bytes it still holds.
        self.pool: Pool[tuple[Memory, int]] = Pool()
        self._in_use = 0
        self._last_used = 0.0
        #: The totals of all clients, dead ones included.
        self.allocated = self.held_back = 0
        # No two workers hand out the same handle.
        self.handles = itertools.count(secrets.randbits(22) << 40 | 1)

    @unlocked
    def allocate(self, owner: Quota, size: int, *, zero: bool) -> Buffer:
        """Makes a buffer. Without `zero`, it may hold this client's own old bytes."""
        with self._lock:
            pooled = self._reserve(owner, size)
        try:
            memory, last_owner = pooled or (self._from_driver(size_class(size)), 0)
            if (zero or last_owner != owner.client) and not (memory.born_zeroed and not pooled):
                memory.zero()
        except BaseException:
            with self._lock:
                self._uncount(owner, size)
            raise
        return Buffer(next(self.handles), size, memory, owner)

    def _reserve(self, owner: Quota, size: int) -> tuple[Memory, int] | None:
        """Charges for a buffer, and returns a block for it if the pool has one."""
        block = size_class(size)
        if self._in_use + block > (cap := self._settings.now.max_memory or self._default_cap):
            raise LimitExceeded(
                f"the tile has {format_size(self._in_use)} in buffers, and {format_size(size)} more would pass "
                f"max_memory ({format_size(cap)}); free some buffers, or raise the limit"
            )
        owner.take_memory(size)
        self._count(owner, size, 1)
        pooled = self.pool.take(block)
        self._trim(cap - self._in_use)
        return pooled

    @unlocked
    def _from_driver(self, block: int) -> Memory:
        try:
            return self._driver.allocate(block)
        except (MemoryError, OSError):
            emptied = threading.Event()
            with self._lock:
                self._trim(0, emptied.set)
            emptied.wait(self._settings.now.drain_timeout)
        try:
            return self._driver.allocate(block)
        except (MemoryError, OSError):
            raise LimitExceeded(f"the device has no room for {format_size(block)}; free some buffers") from None

    def release(self, buffer: Buffer, answer: Action = lambda: None) -> None:
        """Takes a buffer back when that is safe. Until then it counts against its owner."""
        owner, size, held_back = buffer.owner, buffer.size, 0

        def hold_back() -> None:
            nonlocal held_back
            held_back = size
            self._hold(owner, size)
            log.warning("the tile did not drain in time; memory is held back", client=owner.client, bytes=size)

        def free() -> None:
            if held_back:
                self._hold(owner, -size)
                log.info("held-back memory is released", client=owner.client, bytes=size)
            self._uncount(owner, size)
            if size_class(size) > self._settings.now.max_pool:
                buffer.memory.free()
            else:
                self.pool.put(size_class(size), (buffer.memory, owner.client))
                self._trim(self._settings.now.max_pool)

        policies.release(self._settings.now, self._executor, buffer.users, free, answer, hold_back)

    def trim_if_idle(self, now: float) -> None:
        if self.pool.size and now - self._last_used > _POOL_IDLE:
            self._trim(0)

    def _trim(self, cap: int, then: Action = lambda: None) -> None:
        def free() -> None:
            for memory, _ in blocks:
                memory.free()
            then()

        if blocks := self.pool.trim(cap):
            self._executor.retire(free)
        else:
            then()

    def _count(self, owner: Quota, size: int, sign: int) -> None:
        self._in_use += sign * size_class(size)
        self.allocated += sign * size
        owner.allocated += sign * size
        self._last_used = clock()
        self._executor.statistics.changed()

    def _uncount(self, owner: Quota, size: int) -> None:
        owner.give_memory(size)
        self._count(owner, size, -1)

    def _hold(self, owner: Quota, size: int) -> None:
        self.held_back += size
        owner.held_back += size
        self._executor.statistics.changed()
