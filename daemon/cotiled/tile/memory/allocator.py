"""Allocates device buffers, and takes them back into the pool."""

import itertools
import secrets
from collections.abc import Sequence

from cotile_proto.errors import LimitExceeded
from cotile_proto.text import format_size
from cotiled import host, policies
from cotiled.config.settings import LiveSettings
from cotiled.drivers.memory import Memory
from cotiled.logs import log
from cotiled.tile.memory.buffer import Buffer
from cotiled.tile.memory.guard import Guard
from cotiled.tile.memory.pool import Pool, size_class
from cotiled.tile.memory.quota import Quota
from cotiled.tile.memory.releaser import Releaser
from cotiled.tile.scheduling.executor import Executor
from cotiled.tile.scheduling.loop import Action, clock, unlocked
from cotiled.tile.scheduling.task import DeviceFull

#: An unused pool goes back to the driver after this long.
_POOL_IDLE = 5.0
#: The pool takes at most this share of the device's memory.
_POOL_SHARE = 1 / 16


class Allocator:
    def __init__(self, guard: Guard, releaser: Releaser, executor: Executor, settings: LiveSettings) -> None:
        self.guard, self.driver, self._releaser = guard, guard.driver, releaser
        self._executor, self._lock, self._settings = executor, executor.loop.lock, settings
        own, limits = self.driver.memory_info(), self.driver.device.limits
        self._total = own.total if own else host.memory()[0]
        self._largest = limits.get("max_allocation_bytes", 0) or 1 << 62
        #: Each block with the client whose bytes it still holds.
        self.pool: Pool[tuple[Memory, int]] = Pool()
        self._in_use = 0
        self._last_used = 0.0
        #: The totals of all clients, dead ones included.
        self.allocated = self.held_back = 0
        # No two workers hand out the same handle.
        self.handles = itertools.count(secrets.randbits(22) << 40 | 1)

    @unlocked
    def allocate(self, owner: Quota, size: int, count: int, *, zero: bool) -> list[Buffer]:
        """Makes so many buffers, all or none. Without `zero`, they may hold this client's own old bytes."""
        with self._lock:
            pooled = self._reserve(owner, size, count)
        blocks = [memory for memory, _ in pooled]
        dirty = [memory for memory, last_owner in pooled if zero or last_owner != owner.client]
        if dirty or len(blocks) < count:
            try:
                with self.guard.probing(what := f"a buffer of {format_size(size)}"):
                    while len(blocks) < count:
                        blocks.append(memory := self.driver.allocate(min(size_class(size), self._largest)))
                        dirty += [] if memory.born_zeroed else [memory]
                    for memory in dirty:
                        memory.zero()
            except BaseException as error:
                for memory in blocks:
                    self._releaser.retire(memory.free)
                with self._lock:
                    self._uncount(owner, size, count)
                if isinstance(error, MemoryError | OSError):
                    raise DeviceFull.of(self.driver.device.name, what) from None
                raise
        return [Buffer(next(self.handles), size, memory, owner) for memory in blocks]

    def _reserve(self, owner: Quota, size: int, count: int) -> list[tuple[Memory, int]]:
        """Charges for buffers, and returns those blocks for them that the pool has."""
        if size > self._largest:
            raise LimitExceeded(
                f"{self.driver.device.name} takes at most {format_size(self._largest)} in one buffer, "
                f"and this one has {format_size(size)}; divide it"
            )
        block = size_class(size)
        if self._in_use + block * count > (cap := self._settings.now.max_memory or self._total * 3 // 4):
            raise LimitExceeded(
                f"the tile has {format_size(self._in_use)} in buffers, and {format_size(size * count)} more would pass "
                f"max_memory ({format_size(cap)}); free some buffers, or raise the limit"
            )
        owner.take_memory(size * count, count)
        self._count(owner, size, count)
        pooled = self.pool.take(block, count)
        self._trim(cap - self._in_use)
        return pooled

    def release(self, buffers: Sequence[Buffer], answer: Action = lambda: None) -> None:
        """Takes back buffers of one size and owner, when that is safe for all. Until then they count against it."""
        owner, size, held_back = buffers[0].owner, buffers[0].size, 0

        def hold_back() -> None:
            nonlocal held_back
            self._hold(owner, held_back := size * len(buffers))
            log.warning("the tile did not drain in time; memory is held back", client=owner.client, bytes=held_back)

        def free() -> None:
            if held_back:
                self._hold(owner, -held_back)
                log.info("held-back memory is released", client=owner.client, bytes=held_back)
            self._uncount(owner, size, len(buffers))
            if size_class(size) > (most := min(self._settings.now.max_pool, int(self._total * _POOL_SHARE))):
                for buffer in buffers:
                    self._releaser.free(buffer.memory.free)
            else:
                self.pool.put(size_class(size), [(buffer.memory, owner.client) for buffer in buffers])
                self._trim(most)

        users = {user for buffer in buffers for user in buffer.users}
        policies.release(self._settings.now, self._executor, users, free, answer, hold_back, owner.client)

    def trim_if_idle(self, now: float) -> None:
        if self.pool.size and now - self._last_used > _POOL_IDLE:
            self._trim(0)

    def empty_pool(self) -> None:
        self._trim(0)
        self._executor.statistics.changed()

    def _trim(self, cap: int) -> None:
        for memory, _ in self.pool.trim(cap) if self.pool.size > cap else ():
            self._releaser.retire(memory.free)

    def _count(self, owner: Quota, size: int, count: int) -> None:
        self._in_use += count * size_class(size)
        self.allocated += count * size
        owner.allocated += count * size
        self._last_used = clock()
        self._executor.statistics.changed()

    def _uncount(self, owner: Quota, size: int, count: int) -> None:
        owner.give_memory(size * count, count)
        self._count(owner, size, -count)

    def _hold(self, owner: Quota, size: int) -> None:
        self.held_back += size
        owner.held_back += size
        self._executor.statistics.changed()
