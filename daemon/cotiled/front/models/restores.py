"""Brings the held models back after a worker is lost: a few at a time, and first those that are asked for."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from cotile_proto.errors import Error
from cotiled.front.supervisor.slots import Slots
from cotiled.front.supervisor.worker import Worker
from cotiled.front.tasks import Requester, requester, spawn

T = TypeVar("T")

#: How many load at once, and how many of those may be models that nobody has asked for.
_AT_ONCE, _UNASKED_AT_ONCE = 4, 2
#: How long clients have, once the new worker is up, to ask for what they need.
_HEAD_START = 0.2


class Restores:
    """One worker's models that have yet to come back."""

    def __init__(self) -> None:
        self._tasks: list[asyncio.Task[None]] = []
        self._asked = 0
        self._slots = Slots(_AT_ONCE)

    async def in_slot(self, load: Callable[[], Awaitable[T]]) -> T:
        """Loads a model when a slot is free. Users and clients share those fairly, as they do the compile slots."""
        return await self._slots.run(requester.get(Requester("")), load, lambda: None)

    @contextmanager
    def asked_for(self) -> Iterator[None]:
        """Within the block a client waits for a model, and no other begins to load."""
        self._asked += 1
        try:
            yield
        finally:
            self._asked -= 1

    def begin(self, worker: Worker, loads: Iterable[Callable[[], Awaitable[None]]]) -> None:
        """Starts on these loads, in place of those that the last worker did not get to."""
        self.stop()
        waiting = deque(loads)
        self._tasks = [spawn(self._work(worker, waiting)) for _ in range(min(_UNASKED_AT_ONCE, len(waiting)))]

    async def _work(self, worker: Worker, waiting: deque[Callable[[], Awaitable[None]]]) -> None:
        with suppress(Error):  # Each load meets it again.
            await worker.ready()
        await asyncio.sleep(_HEAD_START)
        while waiting:
            await (asyncio.sleep(_HEAD_START) if self._asked else waiting.popleft()())

    def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
