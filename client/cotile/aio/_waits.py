"""Waiting on an event loop: for a reply, for a credit, for a tile, and for slow work on a thread."""

import asyncio
import copy
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar

from cotile._transport.calls import NEVER, Calls, Deadline, Pending
from cotile._transport.connection import Connection, Patience
from cotile._transport.direct.lanes import MOST_LANES
from cotile_proto.errors import DeviceLost, Error, Unavailable
from cotile_proto.v1.service_pb2 import Reply

T = TypeVar("T")


def wake(future: "asyncio.Future[None]") -> None:
    if not future.done():
        future.set_result(None)


def _from_thread(loop: asyncio.AbstractEventLoop, callback: Callable[..., object], *arguments: Any) -> None:
    with suppress(RuntimeError):  # The loop has closed, and nobody waits any more.
        loop.call_soon_threadsafe(callback, *arguments)


@asynccontextmanager
async def within(deadline: Deadline) -> AsyncIterator[None]:
    scope = asyncio.timeout(deadline.left())
    try:
        async with scope:
            yield
    except TimeoutError:
        if scope.expired():
            raise deadline.passed() from None
        raise


async def settled(pending: Pending) -> None:
    """Waits for the end, good or bad. Giving up leaves the request alone."""
    if not pending.done:
        loop = asyncio.get_running_loop()
        future = loop.create_future()
        pending.when_done(lambda: _from_thread(loop, wake, future))
        await future


async def answer(pending: Pending) -> Reply:
    """Giving up cancels the request."""
    try:
        await settled(pending)
    except BaseException:
        pending.abandon()
        raise
    return pending.outcome()


async def on_thread(work: Callable[[], T], unwanted: Callable[[T], object] = lambda _: None) -> T:
    """`unwanted` gets a result whose task was cancelled.

    The loop's executor is not used: a wait for the daemon would hold up the program's own work there, and its exit.
    """
    loop = asyncio.get_running_loop()
    future: asyncio.Future[tuple[Any, BaseException | None]] = loop.create_future()

    def run() -> None:
        try:
            _from_thread(loop, future.set_result, (work(), None))
        except BaseException as error:
            _from_thread(loop, future.set_result, (None, error))

    threading.Thread(target=run, name="cotile-aio", daemon=True).start()
    try:
        result, error = await asyncio.shield(future)
    except asyncio.CancelledError:
        future.add_done_callback(lambda _: future.result()[1] or unwanted(future.result()[0]))
        raise
    if error:
        raise error
    return result  # type: ignore[no-any-return]


class Turns:
    """How the tasks of one loop share one client."""

    def __init__(self) -> None:
        self.runs = asyncio.Semaphore(MOST_LANES)
        #: Held for a short call on a thread, so that a burst of tasks does not become a burst of threads.
        self.thread = asyncio.Lock()
        #: Loads and compiles at once, each on a thread.
        self.slow = asyncio.Semaphore(8)
        self._credit = asyncio.Lock()
        self._shared: dict[Hashable, asyncio.Task[Any]] = {}

    async def credit(self, calls: Calls) -> None:
        """Returns, to each task in turn, when one submission will not block. Make it before the next await."""
        async with self._credit:
            while next_end := calls.congestion():
                await settled(next_end)

    async def once(self, key: Hashable, work: Callable[[], T]) -> T:
        """All who ask at once share one thread, and its outcome."""
        if not (task := self._shared.get(key)):
            task = self._shared[key] = asyncio.create_task(on_thread(work))
            task.add_done_callback(lambda _: self._shared.pop(key).cancelled() or task.exception())
        try:
            return await asyncio.shield(task)  # type: ignore[no-any-return]
        except Error as error:
            raise copy.copy(error) from None


class Context:
    """What a client's objects share. It follows them to another loop, across a fork, and into a pickle."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._turns: dict[asyncio.AbstractEventLoop, Turns] = {}
        self._present: dict[Hashable, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Context, (self.connection,)

    @property
    def turns(self) -> Turns:
        if not (turns := self._turns.get(loop := asyncio.get_running_loop())):
            turns = Turns()
            self._turns = {other: kept for other, kept in self._turns.items() if not other.is_closed()} | {loop: turns}
        return turns

    async def persist(self, party: str, operation: Callable[[Any], Awaitable[T]]) -> T:
        """Repeats an operation on the present "link" or "tile", through the loss of a worker or of the daemon."""
        connection = self.connection
        find = connection.link if party == "link" else lambda: connection.tile()[1]
        patience = Patience(connection.target.reconnect, NEVER)
        while True:
            if not (present := self._present.get(party)) or present.calls.lost:
                present = self._present[party] = await self.turns.once(party, lambda: connection.persist(find))
            try:
                return await operation(present)
            except (DeviceLost, Unavailable) as error:
                async with self.turns.thread:
                    await on_thread(lambda error=error: patience.after(error))  # type: ignore[misc]
