"""A session's uploads: the file on its way in, and those that have come and are not loaded yet."""

import asyncio
import os
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from cotile_proto.errors import Error, InvalidArgument
from cotile_proto.ipc import packets
from cotile_proto.v1.service_pb2 import UploadRequest
from cotiled.front.models.sources import MOST_FILES
from cotiled.front.tasks import leased
from cotiled.store.blob_dir import Lease
from cotiled.store.models import Upload

#: Each costs the front a descriptor.
_FILES_KEPT = 256
#: How long they are kept for a request that does not come.
_KEPT_SECONDS = 300.0
_STEP = 512 << 10

#: A piece's data, if that is not in its request: a memfd, or a part of the message that was not decoded.
Piece = int | memoryview | None

_carried: ContextVar[Piece] = ContextVar("carried", default=None)


@contextmanager
def carrying(data: Piece) -> Iterator[None]:
    """Within the block, an upload's piece has this data."""
    token = _carried.set(data)
    try:
        yield
    finally:
        _carried.reset(token)


def _write_from(memfd: int, offset: int, upload: Upload) -> Lease | None:
    """Writes a memfd's contents, and closes it. They are copied first, since the client could still change them."""
    with open(memfd, "rb", buffering=0):
        size, buffer, lease = packets.sealed_size(memfd), memoryview(bytearray(_STEP)), None
        for start in range(0, size or 1, _STEP):
            part = buffer[: size - start]
            lease = upload.write(offset + start, part[: os.preadv(memfd, [part], start)])
    return lease


class Uploads:
    def __init__(self) -> None:
        self._current: Upload | None = None
        self._lock = asyncio.Lock()
        #: A full store must not evict these before they are loaded.
        self._finished: deque[Lease] = deque()
        self._expiry: asyncio.TimerHandle | None = None
        #: The digests of the files that were new to the store, and that no request has used yet.
        self.new: deque[str] = deque(maxlen=MOST_FILES)

    async def add(self, piece: UploadRequest, begin: Callable[[], Upload]) -> int:
        """Writes a piece, and returns its size. `begin` starts the upload of a new file.

        A piece that names no file gives up the one that is under way.
        """
        async with self._lock:
            try:
                if not piece.offset:
                    self._end()
                    if not piece.HasField("blob"):
                        return 0
                    self._current = await leased(begin)
                if not self._current or self._current.blob != piece.blob:
                    raise InvalidArgument("no upload of this file is under way; begin at offset 0")
                upload = self._current
                lease = await self._write(upload, piece)
            except Error:
                self._end()
                raise
            if lease:
                self._current = None
                self._keep(lease)
                self.new += [upload.blob.digest] * upload.is_new
            return upload.received - piece.offset

    def _keep(self, lease: Lease) -> None:
        self._finished.append(lease)
        if len(self._finished) > _FILES_KEPT:
            self._finished.popleft().close()
        if self._expiry:
            self._expiry.cancel()
        self._expiry = asyncio.get_running_loop().call_later(_KEPT_SECONDS, self.release_finished)

    async def _write(self, upload: Upload, piece: UploadRequest) -> Lease | None:
        """Writes on a thread, which has the upload to itself until it is done, even if the client leaves."""

        def abandon(written: asyncio.Future[Lease | None]) -> None:
            loop.run_in_executor(None, upload.close)
            if not written.exception() and (lease := written.result()):
                lease.close()

        def write() -> Lease | None:
            lease = (
                _write_from(data, piece.offset, upload) if isinstance(data, int) else upload.write(piece.offset, data)
            )
            if lease:
                upload.close()
            return lease

        carried = _carried.get()
        data = piece.data or (os.dup(carried) if isinstance(carried, int) else carried or b"")
        self._current, loop = None, asyncio.get_running_loop()
        writing = loop.run_in_executor(None, write)
        try:
            lease = await asyncio.shield(writing)
        except BaseException:
            writing.add_done_callback(abandon)
            raise
        self._current = upload
        return lease

    def _end(self) -> None:
        if self._current:
            asyncio.get_running_loop().run_in_executor(None, self._current.close)  # It removes what was written.
            self._current = None

    def release_finished(self) -> None:
        if self._expiry:
            self._expiry.cancel()
        while self._finished:
            self._finished.pop().close()

    def close(self) -> None:
        self._end()
        self.release_finished()
