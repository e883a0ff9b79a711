"""A packet socket, for asyncio."""

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress
from io import FileIO
from typing import Any

from cotile_proto.ipc import packets
from cotile_proto.ipc.descriptors import OutOfDescriptors
from cotile_proto.ipc.packets import LARGE

#: How long a message waits for a free descriptor before it tries again. Requests hold them only for a moment.
_RETRY = 0.02


def _sealed(message: bytes) -> FileIO:
    """The message in a memfd. A file closes itself if its caller was cancelled."""
    return FileIO(packets.sealed(len(message), [(0, message)]))


async def _read_long(memfd: int, limit: int) -> bytes:
    try:
        if packets.sealed_size(memfd) <= LARGE:
            return packets.read_long(memfd, limit)
        file, memfd = FileIO(memfd), packets.DROPPED
    finally:
        packets.close(memfd)

    def read() -> bytes:
        with file:
            return packets.read_long(file.fileno(), limit)

    return await asyncio.to_thread(read)


class Peer:
    """A packet socket. One task receives; any may send, and waits while the other end leaves messages unread."""

    def __init__(self, sock: socket.socket, limit: int = packets.NO_LIMIT) -> None:
        self._socket, self._limit = sock, limit
        self._loop = asyncio.get_running_loop()
        #: Whether the other end takes the id in a long message's packet.
        self.with_id = True
        self._sending = asyncio.Lock()
        self._waits: set[asyncio.Future[None]] = set()

    async def receive(self) -> tuple[bytes, int | None]:
        """Returns the next message and its descriptor. Raises EOFError once either end has closed."""
        message, fds = await self._receive_packet()
        if fds and message.startswith(packets.LONG):
            try:
                message = await _read_long(fds.pop(0), self._limit)
            except BaseException:
                packets.close(*fds)
                raise
        return message, fds[0] if fds else None

    async def _receive_packet(self) -> tuple[bytes, list[int]]:
        while True:
            try:
                packets.check_receivable(self._socket)
                return packets.receive_packet(self._socket, packets.NO_WAIT)
            except BlockingIOError:
                await self._ready(self._loop.add_reader, self._loop.remove_reader)
            except OutOfDescriptors:
                await asyncio.sleep(_RETRY)
            except OSError:
                raise EOFError from None

    async def send(self, message: bytes, fd: int | None = None) -> None:
        """Sends a message; the caller keeps `fd`. It is dropped if the peer has gone: the receiver sees the end."""
        async with self._sending:
            memfd: FileIO | None = None
            try:
                while True:
                    try:
                        if len(message) <= LARGE:
                            return packets.send(self._socket, message, fd, packets.NO_WAIT, with_id=self.with_id)
                        memfd = memfd or await asyncio.to_thread(_sealed, message)
                        return packets.send_long(
                            self._socket, message, memfd.fileno(), fd, packets.NO_WAIT, with_id=self.with_id
                        )
                    except BlockingIOError:
                        await self._ready(self._loop.add_writer, self._loop.remove_writer)
                    except OutOfDescriptors:
                        await asyncio.sleep(_RETRY)
                    except OSError:
                        return self.finish()
            finally:
                if memfd:
                    memfd.close()

    async def _ready(self, add: Callable[..., Any], remove: Callable[[int], Any]) -> None:
        fd, ready = self._socket.fileno(), self._loop.create_future()
        add(fd, lambda: None if ready.done() else ready.set_result(None))
        self._waits.add(ready)
        try:
            await ready
        finally:
            self._waits.discard(ready)
            if self._socket.fileno() >= 0:
                remove(fd)

    def finish(self) -> None:
        """Ends both directions. What has arrived can still be received."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        if (fd := self._socket.fileno()) >= 0:
            self._loop.remove_reader(fd)
            self._loop.remove_writer(fd)
            self._socket.close()
            for wait in self._waits:
                if not wait.done():
                    wait.set_result(None)
