"""The waiter that suspends a task instead of blocking its thread."""

import asyncio
import copy
import threading
from collections.abc import Awaitable, Callable, Hashable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from cotile._transport.waiting import FOREVER, Pollable, Signal, Waiter
from cotile_proto.errors import Error

T = TypeVar("T")

#: The blocking work that is under way, by its loop and its key.
_shared: dict[tuple[asyncio.AbstractEventLoop, Hashable], asyncio.Task[Any]] = {}


class LoopWaiter(Waiter):
    def loop(self) -> Hashable:
        return asyncio.get_running_loop()

    async def until(self, signal: Signal) -> None:
        if not signal.done:
            loop = asyncio.get_running_loop()
            signal.when_done(listener := partial(_from_thread, loop, _wake, done := loop.create_future()))
            try:
                await self._within_time(done)
            except BaseException:
                signal.forget(listener)
                raise

    async def readable(self, source: Pollable) -> None:
        loop, fd = asyncio.get_running_loop(), source.fileno()
        loop.add_reader(fd, _wake, ready := loop.create_future())
        try:
            await self._within_time(ready)
        finally:
            loop.remove_reader(fd)

    async def sleep(self, seconds: float) -> None:
        """Sleeps to the next multiple of `seconds`, so that tasks that retry wake together and share one attempt."""
        await asyncio.sleep(seconds and -asyncio.get_running_loop().time() % seconds)

    async def blocking(self, key: Hashable, work: Callable[[Waiter], T]) -> T:
        """Does the work on a thread. All the tasks that ask at once share that thread, and its outcome."""
        key = asyncio.get_running_loop(), key
        if not (task := _shared.get(key)):
            task = _shared[key] = asyncio.create_task(on_thread(partial(work, FOREVER)))
            task.add_done_callback(lambda done: _shared.pop(key).cancelled() or done.exception())
        try:
            return await self._within_time(asyncio.shield(task))  # type: ignore[no-any-return]
        except Error as error:
            raise copy.copy(error) from None

    async def _within_time(self, future: Awaitable[T]) -> T:
        if self.timeout is None:
            return await future
        try:
            async with asyncio.timeout(self.left()) as scope:
                return await future
        except TimeoutError:
            if scope.expired():
                raise self.passed() from None
            raise


UNTIMED = LoopWaiter(None)


async def on_thread(work: Callable[[], T], unwanted: Callable[[T], object] = lambda _: None) -> T:
    """Calls `work` on a thread of its own. `unwanted` gets a result whose task was cancelled.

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


def _wake(future: "asyncio.Future[None]") -> None:
    if not future.done():
        future.set_result(None)


def _from_thread(loop: asyncio.AbstractEventLoop, callback: Callable[..., object], *arguments: Any) -> None:
    with suppress(RuntimeError):  # The loop has closed, and nobody waits any more.
        loop.call_soon_threadsafe(callback, *arguments)
