"""The client on an event loop. Connecting, loading, building and compiling read files, and take a thread."""

import asyncio
import threading
from collections.abc import Callable, Coroutine, Generator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Self, TypeVar

from numpy.typing import DTypeLike, NDArray

import cotile
from cotile._api.client import StrPath, discard, start_making
from cotile._api.reports import plain
from cotile._transport.link import WorkerConnection
from cotile._transport.stoppable import Stoppable
from cotile.aio._handles import Buffer, Queue
from cotile.aio._model import Model
from cotile.aio._waits import Context, answer, on_thread
from cotile_proto.model_source import PathOrBytes
from cotile_proto.text import parse_bool
from cotile_proto.v1 import service_pb2 as pb
from cotile_proto.v1.service_pb2 import Reply, Request

T = TypeVar("T")


def connect(
    address: str | None = None, device: str | None = None, transport: str | None = None, **options: Any
) -> "Connecting":
    """Takes the arguments of `cotile.connect`. Await it, or use it in `async with`."""

    async def opened() -> Client:
        plain_connect = partial(cotile.connect, address, device, transport, **options)
        return Client(await on_thread(plain_connect, cotile.Client.close))

    return Connecting(opened())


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


class Client:
    """As `cotile.Client`. Any number of tasks may use it at once."""

    def __init__(self, client: cotile.Client) -> None:
        self._plain, self._context = client, Context(client._connection)
        self.address, self.transport = client.address, client.transport

    async def device(self) -> str:
        """The full name of the client's tile, which it may have yet to be given."""
        return self._context.connection.device or await on_thread(lambda: self._plain.device)

    async def load(self, path_or_bytes: PathOrBytes, *arguments: Any, **options: Any) -> Model:
        return Model(self._context, await self._slowly(lambda own: own.load(path_or_bytes, *arguments, **options)))

    async def model(self, name: str, *, priority: str | None = None) -> Model:
        return Model(self._context, await self._slowly(lambda own: own.model(name, priority=priority)))

    async def unload(self, name: str) -> None:
        await self._ask(Request(unload=pb.UnloadRequest(name=name)))

    async def build(self, source: str | bytes, options: str = "") -> cotile.Program:
        return await self._slowly(lambda own: own.build(source, options))

    async def compile(
        self,
        model: PathOrBytes | Sequence[PathOrBytes],
        output: StrPath,
        targets: str | Sequence[str] | None = None,
        *,
        dims: Mapping[str, int] | Sequence[Mapping[str, int]] | None = None,
        progress: Callable[[str], object] | None = None,
        **options: Any,
    ) -> cotile.CompileResult:
        """`progress` is called in the caller's task, and an exception from it cancels."""
        stages: asyncio.Queue[str | None] = asyncio.Queue()
        loop = asyncio.get_running_loop()
        tell = (lambda stage: loop.call_soon_threadsafe(stages.put_nowait, stage)) if progress else None
        job = asyncio.create_task(
            self._slowly(lambda own: own.compile(model, output, targets, dims=dims, progress=tell, **options))
        )
        job.add_done_callback(lambda _: stages.put_nowait(None))
        try:
            while progress and (stage := await stages.get()) is not None:
                progress(stage)
            return await job
        finally:
            job.cancel()

    async def alloc(self, shape: int | Sequence[int], dtype: DTypeLike = "float32") -> Buffer:
        return Buffer(self._context, await self._make(*self._plain._allocation(shape, dtype)))

    async def empty(self, shape: int | Sequence[int], dtype: DTypeLike = "float32") -> NDArray[Any]:
        async with self._context.turns.thread:
            return await on_thread(lambda: self._plain.empty(shape, dtype))

    async def queue(self, in_order: bool = True, batched: bool = False, priority: str | None = None) -> Queue:
        return Queue(self._context, await self._make(*self._plain._queue_creation(in_order, batched, priority)))

    def sync_each_submission(self) -> AbstractContextManager[None]:
        """The block covers the submissions of all this client's tasks."""
        return self._plain.sync_each_submission()

    async def status(self) -> dict[str, Any]:
        return plain((await self._ask(Request(status=pb.StatusRequest()))).status)

    async def devices(self) -> list[dict[str, Any]]:
        return [plain(device) for device in (await self._ask(Request(devices=pb.DevicesRequest()))).devices.devices]

    async def policy(self, *, sync_each_submission: bool | None = None) -> dict[str, bool]:
        change = None if sync_each_submission is None else parse_bool("sync_each_submission", sync_each_submission)
        return plain((await self._ask(Request(policy=pb.PolicyRequest(sync_each_submission=change)))).policy)

    async def close(self) -> None:
        self._plain.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __repr__(self) -> str:
        return f"<cotile.aio.Client {self.address}>"

    async def _ask(self, request: Request) -> Reply:
        return await self._context.persist("link", lambda link: answer(link.calls.start(request)))

    async def _make(self, request: Request, adopt: Callable[[WorkerConnection, int], T]) -> T:
        async def make(tile: WorkerConnection) -> T:
            await self._context.turns.credit(tile.calls)
            pending = start_making(tile, request)
            try:
                return adopt(tile, (await answer(pending)).handle.handle)
            except asyncio.CancelledError:
                discard(pending, tile, adopt)
                raise

        return await self._context.persist("tile", make)

    async def _slowly(self, work: Callable[[cotile.Client], T]) -> T:
        """`work` gets a plain client whose waits end, and cancel their requests, when this task is cancelled."""
        left = threading.Event()
        try:
            async with self._context.turns.slow:
                own = cotile.Client(self._context.connection, partial(Stoppable, left.is_set))
                return await on_thread(lambda: work(own))
        finally:
            left.set()
