"""The protocol has no sessions, so the front keeps a client on each caller's behalf while it keeps calling."""

import asyncio
import itertools
from collections import Counter
from typing import TypeVar

from cotile_proto.errors import DeviceLost, Error, LimitExceeded, from_failure
from cotile_proto.text import format_size
from cotile_proto.v1.service_pb2 import Hello, OpenTile, Reply
from cotiled.front.front import Front
from cotiled.front.identity import Identity
from cotiled.front.kserve.line import Line, Reader
from cotiled.front.kserve.tensors import Job
from cotiled.front.models.registry import NamedModel
from cotiled.front.supervisor.worker import Worker

T = TypeVar("T")

#: A seat is given up after one to two of these without a request.
_IDLE = 3.0
#: A worker blames a request long before this. It bounds the case of a worker that cannot start at all.
_MOST_TRIES = 16


async def _no_notices(reply: Reply, fd: int | None) -> None:
    pass


class Seat:
    """One caller on one tile."""

    def __init__(self, front: Front, identity: Identity, host: str, worker: Worker) -> None:
        self._front = front
        self._client = front.clients.add(identity, "inference", _no_notices)
        self._client.greet(Hello(name=host))
        self._client.worker = worker
        self._line: Line | None = None
        self._preparing = asyncio.Lock()
        #: The client's handle for each name, and the models that those stand for on the present line.
        self._handles: dict[str, int] = {}
        self._granted: dict[str, NamedModel] = {}
        self._tickets = itertools.count(1)
        self._verdicts: dict[int, Error] = {}
        #: The unfinished requests for each name, and the number and size of them all.
        self._users: Counter[str] = Counter()
        self._count = self._bytes = 0
        self._used = True

    async def run(self, name: str, named: NamedModel, job: Job, read: Reader[T]) -> T:
        """Tries again after a lost worker, alone, until the front lays a loss at this request's door."""
        self._check_room(job.size)
        self._users[name] += 1
        self._count, self._bytes, self._used = self._count + 1, self._bytes + job.size, True
        run, ticket, losses = job.request.run, 0, 0
        try:
            while True:
                try:
                    line = self._line
                    if not (line and line.open and self._granted.get(name) is named) or losses:
                        line = await self._prepare(name, named, ticket)
                    if ticket in self._verdicts:
                        break
                    if losses:
                        ticket = run.submission.ticket = next(self._tickets)
                        run.submission.retries += 1
                    run.model = self._handles[name]
                    return await line.run(job, read)
                except DeviceLost:
                    if (losses := losses + 1) == _MOST_TRIES:
                        raise
            raise self._verdicts.pop(ticket)
        finally:
            self._users[name] -= 1
            self._count, self._bytes = self._count - 1, self._bytes - job.size

    def _check_room(self, size: int) -> None:
        """Requests past the credits wait in the front's memory, which the worker's limits do not see."""
        settings = self._front.settings
        if self._count >= settings.max_user_queued:
            raise LimitExceeded(f"this caller has {self._count} unfinished requests, which is max_user_queued")
        if self._bytes + size > settings.max_client_memory:
            most = format_size(settings.max_client_memory)
            raise LimitExceeded(f"this caller's unfinished requests would take more than max_client_memory ({most})")

    async def _prepare(self, name: str, named: NamedModel, ticket: int) -> Line:
        """A line to the present worker, on which the name has a handle unless the ticket has a verdict."""
        front, client = self._front, self._client
        async with self._preparing:
            if not (self._line and self._line.open and client.child):
                if self._line:
                    self._line.close()
                opened, sock = await front.placement.admit(client, OpenTile())
                self._line = Line(sock, front.settings.max_client_queued)
                self._granted.clear()
                if opened.HasField("verdict"):
                    self._verdicts[opened.culprit] = from_failure(opened.verdict)
            latest = front.names.all.get(name, named)
            if latest.instance.worker is client.worker:  # A request that waited must not bring a replaced model back.
                named = latest
            if self._granted.get(name) is not named and ticket not in self._verdicts:
                holding = front.names.holding(client, named)
                loaded = await front.holdings.grant(client, self._handles.get(name, 0), holding)
                self._handles[name], self._granted[name] = loaded.handle, named
            return self._line

    def tidy(self) -> bool:
        """Lets go of the names that have gone. Returns whether the seat was idle since the last time."""
        for name in [name for name in self._handles if not self._users[name]]:
            named = self._front.names.all.get(name)
            if not named or named.instance.worker is not self._client.worker:
                self._granted.pop(name, None)
                self._front.holdings.release(self._client, self._handles.pop(name))
        self._users = +self._users
        used, self._used = self._used, self._count > 0
        return not used

    def close(self) -> None:
        if self._line:
            self._line.close()
        self._front.holdings.leave(self._client)


class Seats:
    """Callers count as one if they have the same identity and host. A Unix socket tells no two apart."""

    def __init__(self, front: Front) -> None:
        self._front = front
        self._seats: dict[tuple[Identity, str, Worker], Seat] = {}

    def of(self, identity: Identity, peer: str, worker: Worker) -> Seat:
        key = identity, peer.rpartition(":")[0], worker
        if not (seat := self._seats.get(key)):
            host = key[1].partition(":")[2].replace("%5B", "").replace("%5D", "") or "local"
            seat = self._seats[key] = Seat(self._front, identity, host, worker)
            asyncio.get_running_loop().call_later(_IDLE, self._tidy, key)
        return seat

    def _tidy(self, key: tuple[Identity, str, Worker]) -> None:
        if self._seats[key].tidy():
            self._seats.pop(key).close()
        else:
            asyncio.get_running_loop().call_later(_IDLE, self._tidy, key)
