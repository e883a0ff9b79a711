"""A socket to one worker process, with the requests that await an answer on it, and its lanes."""

import asyncio
import itertools
import mmap
import os
import socket
from contextlib import nullcontext, suppress
from functools import cache, partial
from io import FileIO

from cotile_proto.errors import DeviceLost, Error, from_failure
from cotile_proto.ipc import descriptors, packets
from cotile_proto.v1.service_pb2 import Cancel, Reply, Request
from cotile_proto.v1.tile_pb2 import MapArena, OpenLane, UnmapArena
from cotiled import host
from cotiled.config.settings import Settings
from cotiled.front.kserve import copying
from cotiled.front.kserve.lane import Arena, Lane, suits_a_lane
from cotiled.front.kserve.tensors import Answer, Inference, TooLarge
from cotiled.front.server.relay import LOST, Relay
from cotiled.front.tasks import spawn

_MOST_LANES = 16
_SMALLEST_ARENA, _LARGEST_ARENA = 128 << 10, 32 << 20


@cache
def _keep_heap() -> None:
    """Has glibc keep up to 64 MiB of freed memory for reuse, until the heap is trimmed.

    It would otherwise give each large message's memory back, and fault it in again for the next, which costs
    more than all the rest of the message's handling.
    """
    host.bound_heap(64 << 20)


def _check(reply: Reply) -> None:
    if reply.HasField("failure"):
        raise from_failure(reply.failure)


async def _collect(reply: Reply, payload: int | None, lane: Lane | None, limit: int) -> Answer:
    """Copies a reply's outputs from wherever they lie."""
    _check(reply)
    copier, total, raw = copying.Copier(), 0, []
    for value in reply.outputs.values:
        region = (tensor := value.tensor).region
        total += (size := region.size) or len(tensor.raw)
        TooLarge.check("the outputs take", total, limit)
        read = lane.read if lane and region.arena else partial(_read_file, payload)
        if total > copying.STEP and size:
            raw.append(await copier.read(read, region.offset, size))
        else:
            raw.append([read(region.offset, size) if size else tensor.raw])
    return Answer(reply, raw)


def _read_file(fd: int | None, offset: int, size: int) -> bytes:
    assert fd is not None
    return os.pread(fd, size, offset)


class WorkerConnection:
    """Sends runs to one worker. It reads replies as they come, so a slow caller holds up nobody."""

    def __init__(self, sock: socket.socket, settings: Settings) -> None:
        credits = settings.max_client_queued
        self._relay = Relay(sock, self._deliver)
        self._relay.ended.add_done_callback(lambda _: self.close())
        self._credits = asyncio.Semaphore(credits)
        self._ids = itertools.count(1)
        self._waiting: dict[int, asyncio.Future[tuple[Reply, FileIO | None]]] = {}
        self._idle: list[Lane] = []
        #: How many more lanes may be opened. One that the worker refused is not asked for again.
        self._lanes_left = min(_MOST_LANES, credits)
        self._opening: asyncio.Task[None] | None = None
        #: The size of a new lane's arena. It grows with the requests and their answers.
        self._arena_size = _SMALLEST_ARENA
        #: All lanes together leave three quarters of the caller's memory to the requests that suit none.
        self._largest_arena = min(_LARGEST_ARENA, settings.max_client_memory // (4 * _MOST_LANES))
        self._max_message = settings.max_message
        self.open = True

    async def run(self, inference: Inference) -> Answer:
        """Waits for a credit, and runs. Cancelling this cancels the run."""
        await self._credits.acquire()
        if self.open and suits_a_lane(inference) and self._make_room(inference.room):
            while self._idle and len(self._idle[-1].arena.memory) < self._arena_size:
                self._discard(self._idle.pop())
            if self._idle:
                return await self._run_on(self._idle.pop(), inference)
            if self._lanes_left and (not self._opening or self._opening.done()):
                self._opening = spawn(self._open_lane())  # For later runs. This one does not wait for it.
        return await self._run_relayed(inference)

    async def _run_relayed(self, inference: Inference) -> Answer:
        inputs = None
        try:
            if inference.parts:
                inputs = await copying.to_file(inference.parts)
                packets.seal(inputs.fileno())
        except BaseException:
            self._credits.release()
            raise
        with inputs or nullcontext():
            reply, outputs = await self._ask(inference.request, inputs)
        with outputs or nullcontext():
            return await _collect(reply, outputs.fileno() if outputs else None, None, self._max_message)

    def _make_room(self, size: int) -> bool:
        """Makes later arenas hold this many bytes, if they may. Returns whether they do."""
        if self._arena_size < size <= self._largest_arena:
            self._arena_size = min(1 << (size - 1).bit_length(), self._largest_arena // mmap.PAGESIZE * mmap.PAGESIZE)
            _keep_heap()
        return size <= self._arena_size

    async def _run_on(self, lane: Lane, inference: Inference) -> Answer:
        try:
            reply, payload = await lane.run(inference)
        except BaseException as error:
            self._discard(lane)
            if isinstance(error, DeviceLost):
                self.close()
            raise
        finally:
            self._credits.release()
        try:
            if payload is not None:  # Some outputs did not fit, or are strings.
                self._make_room(inference.room + reply.ByteSize() + os.fstat(payload).st_size)
            return await _collect(reply, payload, lane, self._max_message)
        finally:
            self._keep(lane)
            packets.close(payload)

    async def _open_lane(self) -> None:
        self._lanes_left -= 1
        arena = next(self._ids)
        with suppress(Error), FileIO(packets.sealed(self._arena_size)) as memory:
            await self._credits.acquire()
            await self._ask(Request(map_arena=MapArena(arena=arena)), memory)
            await self._credits.acquire()
            _, sock = await self._ask(Request(open_lane=OpenLane()), None)
            assert sock
            with sock:
                self._keep(Lane(packets.adopt(os.dup(sock.fileno())), Arena(arena, mmap.mmap(memory.fileno(), 0))))

    def tidy(self) -> None:
        """Closes the idle lanes whose large arenas have been mostly unused since the last time."""
        lanes, self._idle = self._idle, []
        for lane in lanes:
            if len(lane.arena.memory) > max(4 * lane.peak, _SMALLEST_ARENA):
                self._discard(lane)
            else:
                lane.peak = 0
                self._idle.append(lane)
        if len(self._idle) < len(lanes):
            self._arena_size = max((len(lane.arena.memory) for lane in self._idle), default=_SMALLEST_ARENA)

    def _discard(self, lane: Lane) -> None:
        lane.close()
        self._lanes_left += 1
        self._tell(Request(unmap_arena=UnmapArena(arena=lane.arena.number)))

    def _keep(self, lane: Lane) -> None:
        if self.open:
            self._idle.append(lane)
        else:
            lane.close()

    async def _ask(self, request: Request, payload: FileIO | None) -> tuple[Reply, FileIO | None]:
        """Sends a request. It keeps the caller's credit until the worker has answered, even if the caller has left."""
        number = request.id = next(self._ids)
        answer: asyncio.Future[tuple[Reply, FileIO | None]] = asyncio.get_running_loop().create_future()
        self._waiting[number] = answer
        try:
            if not self.open:
                raise DeviceLost(LOST)
            await self._relay.send(request.SerializeToString(), payload.fileno() if payload else None)
        except BaseException:  # A packet goes whole or not at all, so the worker knows nothing of it.
            if not answer.cancel():
                answer.exception()
            if self._waiting.pop(number, None):
                self._credits.release()
            raise
        try:
            return await answer
        except asyncio.CancelledError:
            if number in self._waiting:
                self._tell(Request(cancel=Cancel(request=number)))
            raise

    def _tell(self, request: Request) -> None:
        spawn(self._relay.send(request.SerializeToString()))

    async def _deliver(self, message: bytes, fd: int | None) -> None:
        reply = Reply.FromString(message)
        if answer := self._waiting.pop(reply.id, None):
            self._credits.release()
            if not answer.done():
                try:
                    _check(reply)
                    with descriptors.explained():  # A file closes itself if its caller is cancelled meanwhile.
                        answer.set_result((reply, None if fd is None else FileIO(os.dup(fd))))
                except Exception as error:
                    answer.set_exception(error)

    def close(self) -> None:
        """Fails what waits. The worker then closes the lanes that are in use, which ends their runs."""
        self.open = False
        self._relay.close()
        while self._idle:
            self._idle.pop().close()
        while self._waiting:
            answer = self._waiting.popitem()[1]
            self._credits.release()
            if not answer.done():
                answer.set_exception(DeviceLost(LOST))
