"""The direct socket: the caller's real pid and uid, descriptors, and an end-of-file when it dies."""

import asyncio
import socket
from contextlib import suppress

from cotile_proto.errors import Error, to_failure
from cotile_proto.ipc import packets
from cotile_proto.v1.service_pb2 import Reply
from cotiled.front import identity
from cotiled.front.peer import Peer
from cotiled.front.server.decoding import TooLong, read_request
from cotiled.front.sessions.connection import Connection
from cotiled.front.sessions.handlers import Handlers
from cotiled.front.sessions.session import Sessions
from cotiled.front.tasks import spawn
from cotiled.logs import log


class DirectServer:
    def __init__(self, sessions: Sessions, handlers: Handlers, max_message: int) -> None:
        self._sessions, self._handlers, self._max_message = sessions, handlers, max_message
        self._accepting: asyncio.Task[None] | None = None

    def listen(self, path: str) -> None:
        """Listens on a new socket, in place of any earlier one."""
        listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        listener.bind(path)
        listener.listen(1024)
        listener.setblocking(False)
        self.stop_accepting()
        self._accepting = spawn(self._accept(listener))

    async def _accept(self, listener: socket.socket) -> None:
        with listener:
            while True:
                try:
                    sock, _ = await asyncio.get_running_loop().sock_accept(listener)
                except OSError as error:
                    log.error("a connection cannot be accepted", error=error.strerror)
                    await asyncio.sleep(0.5)
                else:
                    spawn(self._serve(sock))

    def stop_accepting(self) -> None:
        if self._accepting:
            self._accepting.cancel()

    async def _serve(self, sock: socket.socket) -> None:
        peer = Peer(sock, self._max_message)

        async def send(reply: Reply, fd: int | None = None) -> None:
            await peer.send(reply.SerializeToString(), fd)

        async def hand_over(reply: Reply, tile: socket.socket) -> None:
            with tile:
                await send(reply, tile.fileno())

        connection = None
        try:
            connection = Connection(self._sessions, self._handlers, identity.of_peer(sock), "direct", send, hand_over)
            while True:
                message, fd = await peer.receive()
                try:
                    request, data = read_request(message)
                    if request.HasField("hello"):
                        peer.with_id = request.hello.protocol >= 2
                    await connection.hear(request, fd if data is None else data)
                except TooLong as error:
                    await connection.refuse(error.request, error)
                finally:
                    packets.close(fd)
                await asyncio.sleep(0)  # A client that never pauses must not have the loop to itself.
        except Error as error:
            with suppress(TimeoutError):
                await asyncio.wait_for(send(Reply(failure=to_failure(error))), 1)
        except EOFError:
            pass
        finally:
            peer.close()
            if connection:
                connection.close()
