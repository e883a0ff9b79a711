"""The client on an event loop. Connecting, loading, building and compiling read files, and take a thread."""

import asyncio
import threading
import weakref
from collections.abc import Callable, Coroutine, Generator, Mapping, Sequence
from functools import partial
from typing import Any, Self, TypeVar

from numpy.typing import DTypeLike, NDArray

from cotile._api import client as plain
from cotile._api.client_base import ClientBase
from cotile._api.command_list import CommandList
from cotile._api.compile import CompileResult
from cotile._api.model import ModelBase
from cotile._api.program import Program
from cotile._transport.connection import Connection
from cotile._transport.waiting import StoppableWaiter
from cotile.aio._objects import Buffer, Model, Queue
from cotile.aio._waiter import UNTIMED, on_thread
from cotile_proto.model_source import PathOrBytes

T = TypeVar("T")

#: A client's loads and compiles at once, each on a thread.
_MOST_THREADS = 8


def connect(
    address: str | None = None, device: str | None = None, transport: str | None = None, **options: Any
) -> "Connecting":
    """Takes the arguments of `cotile.connect`. Await it, or use it in `async with`."""

    def open_client() -> Client:
        client = plain.connect(address, device, transport, **options)
        return Client(client._connection, client._default_priority, client.transport)

    return Connecting(on_thread(open_client, lambda client: client._connection.close()))


class Connecting(Coroutine[Any, Any, "Client"]):
    """A coroutine that is also a context manager."""

    def __init__(self, opening: Coroutine[Any, Any, "Client"]) -> None:
        self._opening = opening

    def send(self, value: Any) -> Any:
        return self._opening.send(value)

    def throw(self, *error: Any) -> Any:
        return self._opening.throw(*error)

    def close(self) -> None:
        self._opening.close()

    def __await__(self) -> Generator[Any, None, "Client"]:
        return self._opening.__await__()

    async def __aenter__(self) -> "Client":
        self._client = await self._opening
        return self._client

    async def __aexit__(self, *_: object) -> None:
        await self._client.close()


class Client(ClientBase):
    """As `cotile.Client`. Any number of tasks may use it at once."""

    def __init__(self, connection: Connection, priority: int, transport: str) -> None:
        super().__init__(connection, priority)
        self.transport = transport
        #: For each loop that uses the client, while that loop's tasks hold it.
        self._threads: weakref.WeakValueDictionary[object, asyncio.Semaphore] = weakref.WeakValueDictionary()

    async def device(self) -> str:
        """The full name of the client's tile, which it may have yet to be given."""
        return await self._device(UNTIMED)

    async def load(self, path_or_bytes: PathOrBytes, *arguments: Any, **options: Any) -> Model:
        return _awaitable(await self._on_thread(lambda own: own.load(path_or_bytes, *arguments, **options)))

    async def model(self, name: str, *, priority: str | None = None) -> Model:
        return _awaitable(await self._on_thread(lambda own: own.model(name, priority=priority)))

    async def unload(self, name: str) -> None:
        await self._unload(name, UNTIMED)

    async def rollback(self, name: str) -> dict[str, str]:
        return await self._rollback(name, UNTIMED)

    async def build(
        self, source: str | bytes, options: str | Sequence[str] = "", headers: Mapping[str, str] | None = None
    ) -> Program:
        return await self._on_thread(lambda own: own.build(source, options, headers))

    async def compile(
        self,
        model: PathOrBytes | Sequence[PathOrBytes],
        output: plain.StrPath,
        targets: str | Sequence[str] | None = None,
        *,
        dims: Mapping[str, int] | Sequence[Mapping[str, int]] | None = None,
        progress: Callable[[str], object] | None = None,
        **options: Any,
    ) -> CompileResult:
        """As `cotile.Client.compile`. `progress` is called in the caller's task, and an exception from it cancels."""
        stages: asyncio.Queue[str | None] = asyncio.Queue()
        loop = asyncio.get_running_loop()
        tell = (lambda stage: loop.call_soon_threadsafe(stages.put_nowait, stage)) if progress else None
        job = asyncio.create_task(
            self._on_thread(lambda own: own.compile(model, output, targets, dims=dims, progress=tell, **options))
        )
        job.add_done_callback(lambda _: stages.put_nowait(None))
        try:
            while progress and (stage := await stages.get()) is not None:
                progress(stage)
            return await job
        finally:
            job.cancel()

    async def alloc(self, shape: int | Sequence[int], dtype: DTypeLike = "float32") -> Buffer:
        return await self._alloc(Buffer, shape, dtype, UNTIMED)

    async def open_buffer(self, name: str, timeout: float | None = None) -> Buffer:
        return await self._open_buffer(Buffer, name, timeout, UNTIMED)

    async def command_list(self) -> CommandList:
        """Makes a command list. Its methods only record, and so are not awaited."""
        return await self._command_list(UNTIMED)

    async def empty(self, shape: int | Sequence[int], dtype: DTypeLike = "float32") -> NDArray[Any]:
        return await self._empty(shape, dtype, UNTIMED)

    async def queue(self, in_order: bool = True, batched: bool = False, priority: str | None = None) -> Queue:
        return await self._queue(Queue, in_order, batched, priority, UNTIMED)

    async def status(self) -> dict[str, Any]:
        return await self._status(UNTIMED)

    async def devices(self) -> list[dict[str, Any]]:
        return await self._devices(UNTIMED)

    async def policy(self, *, sync_each_submission: bool | None = None) -> dict[str, bool]:
        return await self._policy(sync_each_submission, UNTIMED)

    async def close(self) -> None:
        self._connection.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _on_thread(self, work: Callable[[plain.Client], T]) -> T:
        """Calls `work` with a plain client whose waits end, and cancel their requests, when this task is cancelled."""
        own, left = plain.Client(self._connection, self._default_priority), threading.Event()
        own._waiter = partial(StoppableWaiter, left.is_set)
        try:
            async with self._threads.setdefault(asyncio.get_running_loop(), asyncio.Semaphore(_MOST_THREADS)):
                return await on_thread(lambda: work(own))
        finally:
            left.set()


def _awaitable(model: ModelBase) -> Model:
    return Model(model._handle, model._priority)
