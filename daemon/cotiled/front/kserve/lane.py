"""A shared-memory channel to a worker, with one request in flight at a time.

    its arena    [ large inputs | small inputs | region for the outputs ]

With the tensors in the arena, the same shapes make the same message, which the worker need not even parse, and
neither side maps fresh memory for a large tensor.
"""

import asyncio
import mmap
import socket
from typing import NamedTuple

from cotile_proto.errors import DeviceLost, Error
from cotile_proto.ipc import packets
from cotile_proto.v1.service_pb2 import Reply, Request
from cotiled.front.kserve.copying import Copier
from cotiled.front.kserve.tensors import Inference
from cotiled.front.server.relay import LOST


class Arena(NamedTuple):
    number: int
    memory: mmap.mmap


def suits_a_lane(inference: Inference) -> bool:
    """Whether the message fits in one packet, with a region for each input."""
    request = inference.request
    return request.ByteSize() + 32 * len(request.run.inputs) <= packets.LONGEST_PACKET - 1024


class Lane:
    def __init__(self, sock: socket.socket, arena: Arena) -> None:
        self._socket, self.arena = sock, arena
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(sock.fileno(), self._wake)
        self._waiter: asyncio.Future[None] | None = None
        self._reply: tuple[bytes, int | None] | None = None
        #: The most of the arena that a run has used, since this was last reset.
        self.peak = 0

    async def run(self, inference: Inference) -> tuple[Reply, int | None]:
        """Returns the reply and its payload. If this raises, the caller must close the lane, which cancels the run."""
        if inference.parts:
            await Copier().write(self._write, inference.parts)
        try:
            packets.send(self._socket, self._lay_out(inference).SerializeToString(), None, packets.NO_WAIT)
        except OSError:
            raise DeviceLost(LOST) from None
        self._waiter = self._loop.create_future()
        await self._waiter
        answer, self._reply = self._reply, None
        if not answer:
            raise DeviceLost(LOST)
        self.peak = max(self.peak, inference.room)
        return Reply.FromString(answer[0]), answer[1]

    def read(self, offset: int, size: int) -> bytes:
        self.peak = max(self.peak, offset + size)
        return self.arena.memory[offset : offset + size]

    def _write(self, offset: int, data: memoryview) -> None:
        self.arena.memory[offset : offset + len(data)] = data

    def _lay_out(self, inference: Inference) -> Request:
        """Copies the small inputs to the arena, and returns the request that names all of them there."""
        request, (number, memory) = Request(run=inference.request.run), self.arena
        end = inference.parts[-1][0] + len(inference.parts[-1][1]) if inference.parts else 0
        for value in request.run.inputs:
            if not value.tensor.HasField("region"):
                data, start = value.tensor.raw, packets.aligned(end)
                memory[start : (end := start + len(data))] = data
                value.tensor.region.offset, value.tensor.region.size = start, len(data)
            value.tensor.region.arena = number
        outputs = request.run.room
        outputs.arena, outputs.offset, outputs.size = number, packets.aligned(end), len(memory) - packets.aligned(end)
        return request

    def _wake(self) -> None:
        try:
            self._reply = packets.receive(self._socket, flags=packets.NO_WAIT)
        except BlockingIOError:
            return
        except (EOFError, OSError, Error):
            self._loop.remove_reader(self._socket.fileno())
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def close(self) -> None:
        self._loop.remove_reader(self._socket.fileno())
        self._socket.close()
        self.arena.memory.close()
        if self._reply:
            packets.close(self._reply[1])
