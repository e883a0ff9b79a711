"""A client's stream of requests to the front. The slow ones become tasks, which the client may cancel."""

import asyncio
import socket
from collections.abc import Awaitable, Callable

from cotile_proto.errors import Cancelled, Error, InvalidArgument, LimitExceeded, to_failure
from cotile_proto.v1.service_pb2 import Progress, Reply, Request
from cotiled.front.identity import Identity
from cotiled.front.sessions.handlers import Handlers
from cotiled.front.sessions.session import Send, Sessions
from cotiled.front.sessions.uploads import Piece, carrying
from cotiled.front.tasks import spawn
from cotiled.logs import log

#: Takes a client's new socket to its worker, and the reply that tells of it.
OnTile = Callable[[Reply, socket.socket], Awaitable[None]]

_MOST_AT_ONCE = 256
#: The operations that may wait for a job or a worker. Any other holds up the client's later requests until it ends.
_SLOW = (
    *("load", "compile", "unload", "rollback", "output_shapes"),
    *("open_tile", "devices", "cache", "policy", "reload", "trace"),
)


class Connection:
    """Serves one client's requests, in a session that it opens and that lasts until `close`.

    The task that makes it reads the client's requests, and is cancelled to end the connection.
    """

    def __init__(
        self, sessions: Sessions, handlers: Handlers, identity: Identity, transport: str, send: Send, on_tile: OnTile
    ) -> None:
        self._sessions, self._handlers, self._send, self._on_tile = sessions, handlers, send, on_tile
        self._session = sessions.open(identity, transport, send)
        if serving := asyncio.current_task():
            self._session.hang_up = serving.cancel
        self._tasks: dict[int, asyncio.Task[None]] = {}
        #: Those of them that have yet to reach their outcome. Cancelling one later would lose its reply.
        self._undecided: set[int] = set()
        self._closed = False

    async def hear(self, request: Request, data: Piece = None) -> None:
        """Takes a request, and returns when the next may be read: at once, or when a short one is done."""
        name = request.WhichOneof("operation")
        if name == "cancel":
            if request.cancel.request in self._undecided:
                self._tasks[request.cancel.request].cancel()
            await self._reply(request.id, Reply())
        elif name not in _SLOW:
            with carrying(data):
                await self._answer(request)
        elif request.id in self._tasks or len(self._tasks) >= _MOST_AT_ONCE:
            busy = LimitExceeded(f"a client may have {_MOST_AT_ONCE} requests with the front, each with its own id")
            await self.refuse(request.id, busy)
        else:
            self._undecided.add(request.id)
            task = self._tasks[request.id] = spawn(self._answer(request, cancellable=True))
            task.add_done_callback(lambda _: self._tasks.pop(request.id, None))
            await asyncio.sleep(0)  # It must have begun before a Cancel can reach it.

    async def refuse(self, request: int, error: Error) -> None:
        await self._reply(request, Reply(failure=to_failure(error)))

    def has(self, request: int) -> bool:
        return request in self._tasks

    async def _answer(self, request: Request, *, cancellable: bool = False) -> None:
        def progress(stage: str) -> None:
            spawn(self._reply(request.id, Reply(progress=Progress(stage=stage))))

        sock = None
        try:
            if not (self._session.greeted or request.HasField("hello")):
                raise InvalidArgument("the first request must be a Hello")
            if request.HasField("open_tile"):
                reply, sock = await self._handlers.open_tile(self._session, request)
            else:
                reply = await self._handlers.handle(self._session, request, progress)
        except asyncio.CancelledError:
            if self._closed or not cancellable:
                raise
            reply = Reply(failure=to_failure(Cancelled("the request was cancelled")))
        except Exception as error:
            reply = Reply(failure=to_failure(error))
        if cancellable:
            self._undecided.remove(request.id)
        await (self._on_tile(reply, sock) if sock else self._reply(request.id, reply))

    async def _reply(self, request: int, reply: Reply) -> None:
        if request:
            reply.id = request
            await self._send(reply)

    def close(self) -> None:
        self._closed = True
        for task in self._tasks.values():
            task.cancel()
        self._sessions.close(self._session)
        log.debug("a client left", client=self._session.id)
