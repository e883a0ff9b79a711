"""A client's connection through time: it outlives workers, daemons and forks."""

import itertools
import os
import threading
import weakref
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Protocol, TypeVar

from cotile._transport.link import Link, Notices
from cotile._transport.retry import retrying
from cotile._transport.waiting import Waiter, finish
from cotile._transport.worker import WorkerConnection
from cotile._warnings import warn_without_raising
from cotile_proto.errors import Error, InvalidArgument, PermissionDenied, Unavailable, from_failure
from cotile_proto.retry import RetryPolicy
from cotile_proto.v1.service_pb2 import Loaded, OpenTile, Reply, Request

T = TypeVar("T")

_connections: "weakref.WeakSet[Connection]" = weakref.WeakSet()


class Dialer(Protocol):
    """Knows where a client's daemon is, and what the client asks of it."""

    @property
    def address(self) -> str: ...

    def attach(self, notices: Notices, waiter: Waiter) -> Link: ...

    def tile_request(self) -> OpenTile: ...

    def retry_policy(self) -> RetryPolicy: ...


class Follower(Protocol):
    def replaced(self, loaded: Loaded) -> None:
        """Called when its model has been analysed, or another has taken the name that this follows."""


class ProcessLock:
    """A lock that each process makes at its first use, since gevent may patch `threading` after a fork."""

    def __init__(self) -> None:
        self._locks: dict[int, threading.RLock] = {}

    def get(self) -> "threading.RLock":
        return self._locks.get(pid := os.getpid()) or self._locks.setdefault(pid, threading.RLock())


class Connection:
    def __init__(self, dialer: Dialer, device: str = "", *, exclusive: bool = False) -> None:
        self.dialer = dialer
        #: The tile's full name, once the client has been on one.
        self.device = device
        #: An item for each reason why the client's work is to run with nothing else on the tile.
        self.exclusive: list[None] = [None] * exclusive
        #: For model handles and the tickets of retries.
        self.numbers = itertools.count(1)
        self.followers: weakref.WeakValueDictionary[int, Follower] = weakref.WeakValueDictionary()
        #: The crashes that the front attributed to this client's retries, by ticket.
        self.faults: dict[int, Error] = {}
        self._closed = False
        #: Set last when a tile is opened, so that whoever finds it live also finds the above up to date.
        self._opened: tuple[Link, WorkerConnection] | None = None
        self._lock = ProcessLock()
        #: The present link, in a list that the finalizer can hold without holding this.
        self._links: list[Link] = []
        weakref.finalize(self, _close_all, self._links).atexit = False
        _connections.add(self)

    async def retrying(self, attempt: Callable[[], Awaitable[T]], waiter: Waiter) -> T:
        """Repeats an operation that is safe to repeat, through the loss of a worker or of the daemon."""
        return await retrying(attempt, self.dialer.retry_policy(), waiter)

    async def ask(self, request: Request, waiter: Waiter) -> Reply:
        """Asks the front something that is safe to ask again."""

        async def attempt() -> Reply:
            return await (await self.link(waiter)).calls.start(request).result(waiter)

        return await self.retrying(attempt, waiter)

    async def link(self, waiter: Waiter) -> Link:
        """The present link, or a new one. It tries once."""
        for link in self._links:
            if not link.calls.lost:
                return link

        def reconnect(own: Waiter) -> Link:
            return own.holding(self._lock.get(), lambda: self._reconnect(own))

        return await waiter.blocking((self, "link"), reconnect)

    def _reconnect(self, waiter: Waiter) -> Link:
        if self._closed:
            raise InvalidArgument("the client is closed")
        if not self._links or self._links[0].calls.lost:
            again = bool(self._links)
            if again and isinstance(self._links[0].calls.lost, PermissionDenied):  # An administrator has ended it.
                self._links[0].calls.check()
            _close_all(self._links)
            try:
                self._links[:] = [self.dialer.attach(_notices(weakref.ref(self)), waiter)]
            except PermissionDenied as error:  # An older daemon's sockets are private for a moment as it starts.
                raise Unavailable(str(error)) if again else error from None
        return self._links[0]

    async def worker(self, waiter: Waiter, model: str = "") -> tuple[Link, WorkerConnection]:
        """The present worker, or the next. It tries once.

        A client that asked for no device goes where the named `model` is.
        """
        if (opened := self._opened) and not opened[1].calls.lost:
            return opened

        def open_tile(own: Waiter) -> tuple[Link, WorkerConnection]:
            return own.holding(self._lock.get(), lambda: self._open_tile(own, model))

        return await waiter.blocking((self, "worker"), open_tile)

    def _open_tile(self, waiter: Waiter, model: str) -> tuple[Link, WorkerConnection]:
        link = self._reconnect(waiter)
        if link.worker is None or link.worker.calls.lost:
            request = self.dialer.tile_request()
            request.device, request.model = self.device or request.device, "" if request.providers else model
            opened = finish(link.open_tile(request, waiter))
            if opened.HasField("verdict"):
                self.faults[opened.culprit] = from_failure(opened.verdict)
        assert link.worker
        self.device, link.worker.owner = link.worker.device.name, weakref.ref(self)
        self._opened = link, link.worker
        return self._opened

    def close(self) -> None:
        self._closed = True
        _close_all(self._links)

    def forked(self) -> None:
        for link in self._links:
            link.disown()
        self._links.clear()


def _close_all(links: list[Link]) -> None:
    for link in links:
        link.close()


def _notices(reference: "weakref.ref[Connection]") -> Notices:
    """What the reader thread calls with a notice. It must not keep the connection alive."""

    def hear(reply: Reply) -> None:
        if reply.HasField("warning"):
            warn_without_raising(reply.warning)  # On this thread, an error would end the link.
        elif reply.HasField("printed"):
            with suppress(Exception):  # A closed standard output must not end the link.
                print(reply.printed, end="", flush=True)
        elif (connection := reference()) and (follower := connection.followers.get(reply.loaded.handle)):
            follower.replaced(reply.loaded)

    return hear


def _after_fork() -> None:
    for connection in list(_connections):
        connection.forked()


os.register_at_fork(after_in_child=_after_fork)
