"""The gRPC service: the Attach stream, and a call of its own for some of the operations that it carries."""

import asyncio
import socket
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

import grpc

from cotile_proto.errors import DeviceLost, Error, to_failure
from cotile_proto.ipc import packets
from cotile_proto.ipc.descriptors import OutOfDescriptors
from cotile_proto.v1 import service_pb2
from cotile_proto.v1.service_pb2 import Progress, Reply, Request
from cotile_proto.v1.values_pb2 import Empty
from cotiled.config.settings import LiveSettings, Settings
from cotiled.front.server.auth import Authenticator, Context, abort
from cotiled.front.server.decoding import FOR_THE_WORKER, TooLong, read_call, read_request
from cotiled.front.server.relay import Payloads, Relay, send_in_chunks
from cotiled.front.sessions.connection import Connection
from cotiled.front.sessions.handlers import Handlers
from cotiled.front.sessions.session import Sessions
from cotiled.front.sessions.uploads import Piece, carrying
from cotiled.front.tasks import spawn

SERVICE = service_pb2.DESCRIPTOR.services_by_name["Cotile"]


class _Attached:
    """One Attach stream."""

    def __init__(self, context: Context, sessions: Sessions, handlers: Handlers, settings: Settings) -> None:
        self._context, self._sessions, self._handlers, self._settings = context, sessions, handlers, settings
        self._writing = asyncio.Lock()
        self.relay: Relay | None = None

    async def _write(self, message: bytes) -> None:
        async with self._writing:
            with suppress(grpc.aio.BaseError, asyncio.InvalidStateError):  # The reader sees the stream end.
                await self._context.write(message)

    async def _send(self, reply: Reply) -> None:
        await self._write(reply.SerializeToString())

    async def _take_tile(self, reply: Reply, sock: socket.socket) -> None:
        async with self._writing:  # gRPC refuses the write that follows one cancelled half-way.
            if self.relay:
                self.relay.close()
            self.relay = Relay(sock, partial(send_in_chunks, self._write))
        await self._send(reply)

    async def serve(self, messages: AsyncIterator[bytes], auth: Authenticator, gathering: Counter[str]) -> None:
        try:
            identity = auth.identify(self._context)[0]
            connection = Connection(self._sessions, self._handlers, identity, "grpc", self._send, self._take_tile)
        except Error as error:
            return await self._send(Reply(failure=to_failure(error)))
        self._payloads = Payloads(self._settings, identity.user, gathering)
        try:
            async for message in messages:
                try:
                    await self._route(message, *read_request(message), connection)
                except TooLong as error:
                    await connection.refuse(error.request, error)
        except Error as error:
            await self._send(Reply(failure=to_failure(error)))
        finally:
            connection.close()
            self._payloads.close()
            if self.relay:
                self.relay.close()

    async def _route(self, message: bytes, request: Request, data: memoryview | None, connection: Connection) -> None:
        name = request.WhichOneof("operation")
        if name == "chunk":
            return await self._payloads.add(request.id, data or request.chunk.data)
        fd = self._payloads.take(request.id)
        try:
            relay = self.relay if self.relay and not self.relay.ended.done() else None
            if fd == packets.DROPPED:
                await connection.refuse(request.id, OutOfDescriptors.here())
            elif relay and (
                name in FOR_THE_WORKER or (name == "cancel" and not connection.has(request.cancel.request))
            ):
                await relay.send(message, fd)
            elif name not in FOR_THE_WORKER:
                await connection.hear(request, data)
            elif request.id:
                lost = DeviceLost("this client has no tile: send OpenTile, at first and after a worker is lost")
                await connection.refuse(request.id, lost)
        finally:
            packets.close(fd)


class CotileService:
    name = SERVICE.full_name

    def __init__(self, settings: LiveSettings, auth: Authenticator, sessions: Sessions, handlers: Handlers) -> None:
        self._settings, self._auth, self._sessions, self._handlers = settings, auth, sessions, handlers
        self._streams: dict[_Attached, asyncio.Task[None]] = {}
        self._gathering: Counter[str] = Counter()

    def handler(self) -> grpc.GenericRpcHandler:
        """Matches each call to its operation, and to its result, by their messages' types."""
        operations = {field.message_type: field.name for field in Request.DESCRIPTOR.fields}
        handlers: dict[str, Any] = {"Attach": grpc.stream_stream_rpc_method_handler(self._attach)}
        for method in SERVICE.methods:
            if not method.client_streaming:
                kind = (
                    grpc.unary_stream_rpc_method_handler
                    if method.server_streaming
                    else grpc.unary_unary_rpc_method_handler
                )
                serve = self._single(operations[method.input_type], method.server_streaming)
                handlers[method.name] = kind(serve, None, lambda message: message.SerializeToString())
        return grpc.method_handlers_generic_handler(SERVICE.full_name, handlers)

    async def _attach(self, messages: AsyncIterator[bytes], context: Context) -> None:
        stream = _Attached(context, self._sessions, self._handlers, self._settings.now)
        task = self._streams[stream] = spawn(stream.serve(messages, self._auth, self._gathering))
        try:
            await asyncio.wait([task])
        finally:
            task.cancel()
            del self._streams[stream]

    def _single(self, operation: str, streams: bool) -> Callable[[bytes, Context], Awaitable[Any]]:
        async def serve(message: bytes, context: Context) -> Any:
            try:
                reply = await self._carry_out(*read_call(operation, message), context, streams)
            except Exception as error:
                await abort(context, error)
            if streams:
                return await context.write(reply)
            result = reply.WhichOneof("result")
            return getattr(reply, result) if result else Empty()

        return serve

    async def _carry_out(self, request: Request, data: Piece, context: Context, streams: bool) -> Reply:
        identity, attached = self._auth.identify(context)
        session = attached or self._sessions.open(identity, "grpc")
        stages: asyncio.Queue[str | None] = asyncio.Queue()
        with carrying(data):
            work = asyncio.ensure_future(self._handlers.handle(session, request, stages.put_nowait))
        work.add_done_callback(lambda _: stages.put_nowait(None))
        try:
            while (stage := await stages.get()) is not None:
                if streams:
                    await context.write(Reply(progress=Progress(stage=stage)))
            return await work
        finally:
            work.cancel()
            if not attached:
                self._sessions.close(session)
            elif session.key not in self._sessions.by_key:  # It left while this call had its upload.
                session.uploads.close()

    async def ready(self) -> None:
        """Returns at once: this service waits for nothing."""

    def close(self) -> None:
        """Does nothing: the handlers refuse new work by themselves."""

    async def end_streams(self) -> None:
        """Passes on the last replies of the workers, which have gone, and ends every Attach."""
        if relays := [stream.relay.ended for stream in self._streams if stream.relay]:
            await asyncio.wait(relays, timeout=5)
        for task in self._streams.values():
            task.cancel()
