"""Copies tensors in short steps, between which the event loop serves others.

A thread would do too, but its caller could be cancelled, and close the memory that the thread is writing.
"""

import asyncio
from collections.abc import Callable, Iterable
from functools import partial
from io import FileIO

from cotile_proto.ipc import packets

STEP = 1 << 20

Data = bytes | bytearray | memoryview
#: Bytes, in pieces of at most STEP.
Pieces = list[bytes]


class Copier:
    """Does the copies of one request."""

    _copied = 0

    async def _pause(self) -> None:
        self._copied = 0
        await asyncio.sleep(0)

    async def write(self, put: Callable[[int, memoryview], object], parts: Iterable[tuple[int, Data]]) -> None:
        """Writes each part at its offset."""
        for offset, data in parts:
            for start in range(0, len(data), STEP):
                if self._copied >= STEP:
                    await self._pause()
                put(offset + start, piece := memoryview(data)[start : start + STEP])
                self._copied += len(piece)

    async def read(self, get: Callable[[int, int], bytes], offset: int, size: int) -> Pieces:
        """`get` takes an offset and a size."""
        pieces = []
        for start in range(0, size, STEP):
            if self._copied >= STEP:
                await self._pause()
            pieces.append(piece := get(offset + start, min(STEP, size - start)))
            self._copied += len(piece)
        return pieces


async def to_file(parts: Iterable[tuple[int, Data]]) -> FileIO:
    """A memfd with each part at its offset."""
    file = FileIO(packets.new_memfd(), "r+")
    try:
        await Copier().write(partial(packets.write_at, file.fileno()), parts)
    except BaseException:
        file.close()
        raise
    return file


def size_of(pieces: Iterable[Data]) -> int:
    return sum(map(len, pieces))
