"""A socket to one worker process, with the runs that await an answer on it."""

import asyncio
import socket
from collections.abc import Callable
from typing import Any, TypeVar

from cotile_proto import packets
from cotile_proto.errors import DeviceLost, Error, from_failure
from cotile_proto.v1.service_pb2 import Cancel, Reply, Request
from cotile_proto.v1.tile_pb2 import Outputs
from cotiled.front.inference.tensors import Job
from cotiled.front.peer import Peer
from cotiled.front.tasks import spawn

T = TypeVar("T")
#: Makes a result of a run's outputs and their payload, which it may read but not keep.
Reader = Callable[[Outputs, int | None], T]

_LOST = "the device's worker was lost"


class Line:
    """Replies are read as they come, so a caller that does not read its own holds up nobody."""

    def __init__(self, sock: socket.socket, credits: int) -> None:
        self._socket, self._peer = sock, Peer(sock)
        self._loop = asyncio.get_running_loop()
        #: A run keeps its credit until the worker has answered, even if its caller has left.
        self._credits = asyncio.Semaphore(credits)
        self._runs: dict[int, tuple[asyncio.Future[Any], Reader[Any]]] = {}
        self._last_id = 0
        self.open = True
        self._loop.add_reader(sock.fileno(), self._read)

    async def run(self, job: Job, read: Reader[T]) -> T:
        """Waits for a credit first. Cancelling this cancels the run."""
        await self._credits.acquire()
        number = self._last_id = job.request.id = self._last_id + 1
        answer: asyncio.Future[T] = self._loop.create_future()
        self._runs[number] = answer, read
        payload = None
        try:
            if not self.open:
                raise DeviceLost(_LOST)
            payload = packets.sealed(job.size, job.parts) if job.parts else None
            await self._peer.send(job.request.SerializeToString(), payload)
        except BaseException:  # A packet goes whole or not at all, so the worker knows nothing of it.
            answer.cancel()
            if self._runs.pop(number, None):
                self._credits.release()
            raise
        finally:
            if payload is not None:
                packets.close(payload)
        try:
            return await answer
        except asyncio.CancelledError:
            if number in self._runs:
                spawn(self._peer.send(Request(cancel=Cancel(request=number)).SerializeToString()))
            raise

    def _read(self) -> None:
        while True:
            try:
                message, payload = packets.receive(self._socket, flags=packets.NO_WAIT)
            except BlockingIOError:
                return
            except (EOFError, OSError, Error):
                self.close()
                return
            try:
                self._deliver(Reply.FromString(message), payload)
            finally:
                packets.close(payload)
            if not self._runs:
                return

    def _deliver(self, reply: Reply, payload: int | None) -> None:
        if not (run := self._runs.pop(reply.id, None)):
            return
        self._credits.release()
        answer, read = run
        if answer.done():
            return
        if reply.HasField("failure"):
            answer.set_exception(from_failure(reply.failure))
            return
        try:
            answer.set_result(read(reply.outputs, payload))
        except Exception as error:
            answer.set_exception(error)

    def close(self) -> None:
        self.open = False
        self._peer.close()
        while self._runs:
            answer, _ = self._runs.popitem()[1]
            self._credits.release()
            if not answer.done():
                answer.set_exception(DeviceLost(_LOST))
