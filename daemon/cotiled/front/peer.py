"""A packet socket, for asyncio."""

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from cotile_proto.ipc import packets


class Peer:
    """A packet socket. One task receives; any may send, and waits while the other end leaves messages unread."""

    def __init__(self, sock: socket.socket, limit: int = packets.NO_LIMIT) -> None:
        self._socket, self._limit = sock, limit
        self._loop = asyncio.get_running_loop()
        self._sending = asyncio.Lock()
        self._waits: set[asyncio.Future[None]] = set()

    async def receive(self) -> tuple[bytes, int | None]:
        """Returns the next message and its descriptor. Raises EOFError once either end has closed."""
        while True:
            try:
                return packets.receive(self._socket, self._limit, packets.NO_WAIT)
            except BlockingIOError:
                await self._ready(self._loop.add_reader, self._loop.remove_reader)
            except OSError:
                raise EOFError from None

    async def send(self, message: bytes, fd: int | None = None) -> None:
        """Sends a message; the caller keeps `fd`. It is dropped if the peer has gone: the receiver sees the end."""
        async with self._sending:
            while True:
                try:
                    return packets.send(self._socket, message, fd, packets.NO_WAIT)
                except BlockingIOError:
                    await self._ready(self._loop.add_writer, self._loop.remove_writer)
                except OSError:
                    return self.finish()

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
