"""The front's socket to a worker on behalf of a gRPC client. The worker sees a direct client like any other."""

import asyncio
import os
import socket
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress

from cotile_proto import blobs
from cotile_proto.errors import DeviceLost, Error, LimitExceeded, to_failure
from cotile_proto.ipc import descriptors, packets
from cotile_proto.ipc.packets import LARGE
from cotile_proto.text import format_size
from cotile_proto.v1.service_pb2 import Chunk, Reply
from cotiled.config.settings import Settings
from cotiled.front.peer import Peer
from cotiled.front.server.decoding import outline
from cotiled.front.tasks import spawn

#: Takes a serialised reply, and its payload, which it may read but not keep.
OnReply = Callable[[bytes, int | None], Awaitable[None]]

LOST = "the device's worker was lost"
_LAST_WORD = Reply(failure=to_failure(DeviceLost(f"{LOST}, and with it what lived on the device"))).SerializeToString()
#: How a failure with no id begins.
_FAILURE_NOTICE = _LAST_WORD[:1]
_MOST_PAYLOADS = 64
#: For the tensors' alignment.
_SLACK = 1 << 20


class Relay:
    """Passes a worker's replies to `on_reply`. The last is a DeviceLost without an id, unless the relay was closed."""

    def __init__(self, sock: socket.socket, on_reply: OnReply) -> None:
        self._peer, self._on_reply = Peer(sock), on_reply
        self.send = self._peer.send
        self.ended = spawn(self._listen())

    async def _listen(self) -> None:
        message = b""
        try:
            with suppress(EOFError, Error):
                while True:
                    message, fd = await self._peer.receive()
                    try:
                        await self._on_reply(message, fd)
                    finally:
                        packets.close(fd)
            if not message.startswith(_FAILURE_NOTICE):  # Otherwise the client has been told the cause.
                await self._on_reply(_LAST_WORD, None)
        finally:
            self._peer.close()

    def close(self) -> None:
        self.ended.cancel()
        self._peer.close()


def _new_payload() -> int:
    """A memfd, or DROPPED if none can be spared, which fails that one request."""
    try:
        descriptors.check_room()
        return packets.new_memfd()
    except descriptors.OutOfDescriptors:
        return packets.DROPPED


class Payloads:
    """Gathers each request's chunks in a memfd, as a direct client would have sent them."""

    def __init__(self, settings: Settings, user: str, by_user: Counter[str]) -> None:
        """`by_user` has the bytes of each user's unfinished payloads, on all streams. The worker cannot see them."""
        self._settings, self._user, self._by_user = settings, user, by_user
        self._held = 0
        self._open: dict[int, tuple[int, int]] = {}

    async def add(self, request: int, data: bytes | memoryview) -> None:
        if request not in self._open and len(self._open) >= _MOST_PAYLOADS:
            raise LimitExceeded(f"a stream may have {_MOST_PAYLOADS} payloads on their way")
        held = {
            "max_request": self._held,
            "max_client_memory": self._held,
            "max_user_memory": self._by_user[self._user],
        }
        for name, size in held.items():
            if size + len(data) > (limit := getattr(self._settings, name)) + _SLACK:
                raise LimitExceeded(f"the payloads on their way exceed {name} ({format_size(limit)})")
        fd, size = self._open.get(request) or (_new_payload(), 0)
        self._open[request] = fd, size + len(data)
        self._count(len(data))
        for start in range(0, len(data), LARGE) if fd != packets.DROPPED else ():
            if start:
                await asyncio.sleep(0)
            packets.write_at(fd, size + start, memoryview(data)[start : start + LARGE])

    def take(self, request: int) -> int | None:
        """Returns a request's sealed payload, if it has one. The caller closes it."""
        if request not in self._open:
            return None
        fd, size = self._open.pop(request)
        self._count(-size)
        if fd != packets.DROPPED:
            packets.seal(fd)
        return fd

    def _count(self, size: int) -> None:
        self._held += size
        self._by_user[self._user] += size

    def close(self) -> None:
        self._count(-self._held)
        while self._open:
            packets.close(self._open.popitem()[1][0])


async def send_in_chunks(write: Callable[[bytes], Awaitable[None]], message: bytes, fd: int | None) -> None:
    """Writes a reply to a gRPC stream, with its payload in chunks ahead of it."""
    if fd is not None:
        request = Reply.FromString(outline(message)).id
        for offset in range(0, os.fstat(fd).st_size, blobs.CHUNK_BYTES):
            await write(
                Reply(id=request, chunk=Chunk(data=os.pread(fd, blobs.CHUNK_BYTES, offset))).SerializeToString()
            )
    await write(message)
