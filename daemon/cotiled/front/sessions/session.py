"""One client's stay: its requests become tasks, and all that it held goes back when it ends."""

import asyncio
import socket
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

import structlog

from cotile_proto.errors import Cancelled, Error, InvalidArgument, LimitExceeded, Unavailable, Unsupported, to_failure
from cotile_proto.v1.service_pb2 import OpenTile, Progress, Reply, Request
from cotiled.front.front import Front
from cotiled.front.sessions.handlers import Handlers
from cotiled.front.sessions.table import Client
from cotiled.front.tasks import spawn
from cotiled.logs import log

#: Takes a client's new socket to its worker, and the reply that tells of it.
OnTile = Callable[[Reply, socket.socket], Awaitable[None]]

_MOST_AT_ONCE = 256


async def carry_out(front: Front, client: Client, request: Request, progress: Callable[[str], object]) -> Reply:
    """Any operation of the front's but OpenTile."""
    name = request.WhichOneof("operation") or ""
    method = getattr(Handlers(front, client, progress), name, None)
    if method is None:
        raise Unsupported("the front has no such operation; the daemon may be older than the client")
    if front.stopping.is_set() and name not in ("status", "release", "stop", "fetch"):
        raise Unavailable("the daemon is stopping")
    with _logged(client, request.id, name):
        reply: Reply = await method(getattr(request, name))
    return reply


@contextmanager
def _logged(client: Client, request: int, operation: str) -> Iterator[None]:
    """Within it, log events carry the client and the request."""
    with structlog.contextvars.bound_contextvars(
        client=client.id, client_pid=client.identity.pid, user=client.identity.user, request=request
    ):
        try:
            yield
        except Error as error:
            if operation != "release":  # The SDK gives back even a handle whose load failed.
                log.info("a request was refused", operation=operation, error=type(error).__name__)
            raise
        except Exception as error:
            log.error("a request met an internal error", operation=operation, exc_info=error)
            raise


class Conversation:
    def __init__(self, front: Front, client: Client, on_tile: OnTile) -> None:
        self._front, self._client, self._on_tile = front, client, on_tile
        self._tasks: dict[int, asyncio.Task[None]] = {}
        #: Those of them that have yet to reach their outcome. Cancelling one later would lose its reply.
        self._undecided: set[int] = set()
        self._over = False

    async def hear(self, request: Request) -> None:
        """Returns when the next request may be read: at once, or when this one is a short one and is done."""
        name = request.WhichOneof("operation")
        if name == "cancel":
            if request.cancel.request in self._undecided:
                self._tasks[request.cancel.request].cancel()
            await self._reply(request.id, Reply())
        elif name in ("load", "compile", "open_tile", "devices", "cache", "unload", "output_shapes", "policy"):
            if request.id in self._tasks or len(self._tasks) >= _MOST_AT_ONCE:
                busy = LimitExceeded(f"a client may have {_MOST_AT_ONCE} requests with the front, each with its own id")
                await self._reply(request.id, Reply(failure=to_failure(busy)))
            else:
                self._undecided.add(request.id)
                task = self._tasks[request.id] = spawn(self._answer(request, cancellable=True))
                task.add_done_callback(lambda _: self._tasks.pop(request.id, None))
                await asyncio.sleep(0)  # It must have begun before a Cancel can reach it.
        else:
            await self._answer(request)

    def has(self, request: int) -> bool:
        return request in self._tasks

    async def _answer(self, request: Request, *, cancellable: bool = False) -> None:
        def progress(stage: str) -> None:
            spawn(self._reply(request.id, Reply(progress=Progress(stage=stage))))

        tile = None
        try:
            with self._front.working():
                if not (self._client.greeted or request.HasField("hello")):
                    raise InvalidArgument("the first request must be a Hello")
                if request.HasField("open_tile"):
                    with _logged(self._client, request.id, "open_tile"):
                        reply, tile = await self._open_tile(request.id, request.open_tile)
                else:
                    reply = await carry_out(self._front, self._client, request, progress)
        except asyncio.CancelledError:
            if self._over or not cancellable:
                raise
            reply = Reply(failure=to_failure(Cancelled("the request was cancelled")))
        except Exception as error:
            reply = Reply(failure=to_failure(error))
        if cancellable:
            self._undecided.remove(request.id)
        await (self._on_tile(reply, tile) if tile else self._reply(request.id, reply))

    async def _open_tile(self, request: int, wanted: OpenTile) -> tuple[Reply, socket.socket]:
        front = self._front
        if front.stopping.is_set():
            raise Unavailable("the daemon is stopping")
        if wanted.model and not (wanted.device or self._client.worker):
            named = await front.names.get(wanted.model)
            wanted.device = named.device if wanted.HasField("tile") else named.instance.worker.device.name
        opened, sock = await front.placement.admit(self._client, wanted)
        return Reply(id=request, tile=opened), sock

    async def _reply(self, request: int, reply: Reply) -> None:
        if request:
            reply.id = request
            await self._client.send(reply, None)

    def end(self) -> None:
        self._over = True
        for task in self._tasks.values():
            task.cancel()
        self._front.holdings.leave(self._client)
        log.debug("a client left", client=self._client.id)
