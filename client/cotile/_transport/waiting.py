"""How an operation waits.

Each operation of the SDK is written once, as a coroutine that does all its waiting through a `Waiter`.
The waiters here block the thread, so the coroutine never suspends, and `finish` runs it without an event loop.
`cotile.aio` passes a waiter that suspends instead.
"""

import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Hashable
from contextlib import suppress
from typing import Any, Protocol, TypeVar

from cotile._transport.deadline import Deadline
from cotile_proto.errors import Cancelled, Error

T = TypeVar("T")

_STOP_POLL_SECONDS = 0.005


def finish(operation: Coroutine[Any, Any, T]) -> T:
    """Runs an operation whose waiter blocks."""
    try:
        operation.send(None)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
    raise AssertionError("an operation suspended outside an event loop")


class Signal:
    """Something that happens once. It takes no lock, so a finalizer may use it."""

    done = False

    def __init__(self) -> None:
        self._listeners: list[Callable[[], object]] = []

    def when_done(self, listener: Callable[[], object]) -> None:
        """Calls `listener` now, or later on the thread that sets the signal."""
        self._listeners.append(listener)
        if self.done:
            self.set()

    def forget(self, listener: Callable[[], object]) -> None:
        with suppress(ValueError):
            self._listeners.remove(listener)

    def set(self) -> None:
        self.done = True
        while self._listeners:
            try:
                listener = self._listeners.pop(0)
            except IndexError:  # Another thread took it.
                return
            listener()


class Pollable(Protocol):
    def fileno(self) -> int: ...

    def poll(self, timeout: float | None) -> bool:
        """Blocks until there is something to read, and returns False if the time ran out first."""


class Waiter(Deadline):
    """Waits for one call of the SDK by blocking its thread, and raises when the call's time is up."""

    def loop(self) -> Hashable:
        """The event loop that the call waits on, or None."""
        return None

    async def until(self, signal: Signal) -> None:
        if not signal.done:
            lock = threading.Lock()
            lock.acquire()
            signal.when_done(lock.release)
            try:
                self.acquire(lock)
            except BaseException:
                signal.forget(lock.release)
                raise

    async def readable(self, source: Pollable) -> None:
        if not source.poll(self.left()):
            raise self.passed()

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def blocking(self, key: Hashable, work: "Callable[[Waiter], T]") -> T:
        """Does work that blocks in ways of its own, such as connecting. Calls with one `key` do the same work."""
        return work(self)


FOREVER = Waiter(None)


class StoppableWaiter(Waiter):
    """A waiter that also gives up once `stopped()` is true, which it polls."""

    def __init__(self, stopped: Callable[[], bool], timeout: float | None = None) -> None:
        super().__init__(timeout)
        self._stopped = stopped

    def left(self) -> float | None:
        return 0.0 if self._stopped() else super().left()

    def passed(self) -> Error:
        return Cancelled("Exiting due to terminate flag being set to true.") if self._stopped() else super().passed()

    def acquire(self, lock: Any) -> None:
        self.check()  # Or a series of short waits, such as the pieces of an upload, would never stop.
        while not lock.acquire(timeout=_STOP_POLL_SECONDS):
            self.check()

    async def readable(self, source: Pollable) -> None:
        while not source.poll(_STOP_POLL_SECONDS):
            self.check()


class _WakeUp(Signal):
    """A signal that calls its listener at every `set`, so that Ctrl-C in one of them loses nothing."""

    def set(self) -> None:
        self.done = True
        for listener in tuple(self._listeners):
            with suppress(RuntimeError):  # The waiter's lock is released already.
                listener()


class WaitList:
    """Threads and tasks that wait for a share of something scarce, in their order of arrival.

    Each event loop has an order of its own, because a loop that has stopped must not hold up the others.
    """

    def __init__(self) -> None:
        #: Each place in the list holds the one signal that wakes it next.
        self._places: dict[Hashable, deque[list[Signal]]] = {None: deque()}
        self.waiting: set[int] = set()

    async def take(self, attempt: Callable[[], Awaitable[T | None]], waiter: Waiter) -> T:
        """Returns what `attempt` gives once that is not None. Only the first in the list makes attempts."""
        place: list[Signal] = [_WakeUp()]
        places = self._places.setdefault(loop := waiter.loop(), deque())
        try:
            places.append(place)
            self.waiting.add(id(place))
            while places[0] is not place or (taken := await attempt()) is None:
                await waiter.until(place[0])
                place[0] = _WakeUp()
            return taken
        finally:
            places.remove(place)
            self.waiting.discard(id(place))
            if loop and not places:
                del self._places[loop]
            self.wake()

    def wake(self) -> None:
        """Lets the first in the list try again."""
        for places in tuple(self._places.values()):
            with suppress(IndexError):
                places[0][0].set()
