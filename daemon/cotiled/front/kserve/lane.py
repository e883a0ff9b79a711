"""A shared-memory channel to a worker for requests under 60 KiB, one in flight at a time.

    its arena    [ inputs | region for the outputs ]

With the tensors in the arena, the same shapes make the same message, which the worker need not even parse.
Without it, a small model's request from tritonclient takes 1.6 x as long.
"""

import asyncio
import mmap
import socket

from cotile_proto.errors import DeviceLost, Error
from cotile_proto.ipc import packets
from cotile_proto.v1.service_pb2 import Reply, Request
from cotiled.front.kserve.tensors import Inference
from cotiled.front.server.relay import LOST

_HALF = 64 << 10
ARENA_BYTES = 2 * _HALF


def suits_a_lane(inference: Inference) -> bool:
    """Whether the inputs fit in the arena with their alignment, and the message in one packet."""
    request = inference.request
    return not inference.parts and len(request.run.inputs) <= 64 and request.ByteSize() <= _HALF - 4096


class Lane:
    def __init__(self, sock: socket.socket, arena: int, memfd: int) -> None:
        self._socket, self.arena, self._memory = sock, arena, mmap.mmap(memfd, ARENA_BYTES)
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(sock.fileno(), self._wake)
        self._waiter: asyncio.Future[None] | None = None
        self._reply: tuple[bytes, int | None] | None = None

    async def run(self, inference: Inference) -> tuple[Reply, int | None]:
        """Returns the reply and its payload. If this raises, the caller must close the lane, which cancels the run."""
        request, end = Request(run=inference.request.run), 0
        for value in request.run.inputs:
            data, region = value.tensor.raw, value.tensor.region
            self._memory[end : end + len(data)] = data
            region.arena, region.offset, region.size = self.arena, end, len(data)
            end = packets.aligned(end + len(data))
        outputs = request.run.room
        outputs.arena, outputs.offset, outputs.size = self.arena, _HALF, _HALF
        try:
            packets.send(self._socket, request.SerializeToString(), None, packets.NO_WAIT)
        except OSError:
            raise DeviceLost(LOST) from None
        self._waiter = self._loop.create_future()
        await self._waiter
        answer, self._reply = self._reply, None
        if not answer:
            raise DeviceLost(LOST)
        reply = Reply.FromString(answer[0])
        for value in reply.outputs.values:
            if (region := value.tensor.region).arena:
                value.tensor.raw = self._memory[region.offset : region.offset + region.size]
        return reply, answer[1]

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
        self._memory.close()
        if self._reply:
            packets.close(self._reply[1])
