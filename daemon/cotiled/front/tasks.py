"""The front's asyncio helpers: background tasks, shared work, and cancellable calls on a thread."""

import asyncio
import contextvars
from collections.abc import Callable, Coroutine, Hashable
from typing import Any, Generic, NamedTuple, TypeVar

from cotiled.logs import log

T = TypeVar("T")
Progress = Callable[[str], object]

_running: set[asyncio.Task[Any]] = set()


class Requester(NamedTuple):
    user: str
    #: 0 for the daemon's own work.
    client: int = 0


#: Whose request the present task serves.
requester: contextvars.ContextVar[Requester] = contextvars.ContextVar("requester")


def spawn(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Starts work that nobody awaits. It is kept alive, and a failure is logged.

    It may outlive the request that started it, so its log events do not carry that request.
    """

    def ended(task: asyncio.Task[T]) -> None:
        _running.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("a task failed", exc_info=error)

    task = asyncio.create_task(work, context=contextvars.Context())
    _running.add(task)
    task.add_done_callback(ended)
    return task


class Once(Generic[T]):
    """Runs work once for all who ask for the same key at once. It is cancelled when the last caller leaves."""

    def __init__(self, release: Callable[[T], object] = lambda _: None) -> None:
        """`release` gets each result when every caller has had it."""
        self._release = release
        #: The work, its callers, and its latest stage.
        self._flights: dict[Hashable, tuple[asyncio.Task[T], list[Progress], list[str]]] = {}

    async def do(
        self, key: Hashable, work: Callable[[Progress], Coroutine[Any, Any, T]], progress: Progress = lambda _: None
    ) -> T:
        if key not in self._flights or self._flights[key][0].done():
            listeners: list[Progress] = []
            stages: list[str] = []

            def tell_all(stage: str) -> None:
                stages[:] = [stage]
                for tell in listeners:
                    tell(stage)

            self._flights[key] = asyncio.create_task(work(tell_all)), listeners, stages
        flight = task, callers, latest = self._flights[key]
        for stage in latest:
            progress(stage)
        callers.append(progress)
        try:
            return await asyncio.shield(task)
        finally:
            callers.remove(progress)
            if not callers:
                if self._flights.get(key) is flight:
                    del self._flights[key]
                task.cancel()
                task.add_done_callback(self._finished)

    def _finished(self, task: asyncio.Task[T]) -> None:
        if not task.cancelled() and not task.exception():
            self._release(task.result())


async def leased(make: Callable[..., T], *arguments: Any) -> T:
    """Makes something with a `close` on a thread. If the caller is cancelled meanwhile, it is closed."""

    def abandon(made: asyncio.Future[Any]) -> None:
        if not made.exception() and made.result() is not None:
            made.get_loop().run_in_executor(None, made.result().close)

    making = asyncio.get_running_loop().run_in_executor(None, make, *arguments)
    try:
        return await asyncio.shield(making)
    except asyncio.CancelledError:
        making.add_done_callback(abandon)
        raise


async def close_on_thread(close: Callable[[], object]) -> None:
    """Closes something that removes files as it closes. That goes on even if the caller is cancelled."""
    await asyncio.shield(asyncio.get_running_loop().run_in_executor(None, close))
