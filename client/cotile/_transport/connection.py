"""A client's connection through time: it outlives workers, daemons and forks."""

import itertools
import os
import threading
import time
import warnings
import weakref
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from cotile._discovery.finder import Finder
from cotile._discovery.options import ConnectOptions
from cotile._transport.calls import NEVER, Deadline
from cotile._transport.link import Link, WorkerConnection
from cotile_proto.errors import (
    DeviceLost,
    Error,
    InvalidArgument,
    PermissionDenied,
    PolicyError,
    Unavailable,
    from_failure,
)
from cotile_proto.v1.service_pb2 import Loaded, OpenTile, Reply

T = TypeVar("T")

#: How many workers in a row may be lost under one operation.
_MOST_LOSSES = 20

_connections: "weakref.WeakSet[Connection]" = weakref.WeakSet()


class Follower(Protocol):
    def replaced(self, loaded: Loaded) -> None: ...


class Patience:
    """Decides whether an operation that met a loss is tried again, and waits before it is."""

    def __init__(self, reconnect: float, deadline: Deadline) -> None:
        self._reconnect, self._deadline = reconnect, deadline
        self._give_up: float | None = None
        self.losses = 0

    def after(self, error: Error) -> None:
        if self._deadline.left() == 0:
            raise self._deadline.passed() from error
        if isinstance(error, DeviceLost):
            self.losses += 1
            self._give_up = None
            if self.losses > _MOST_LOSSES:
                raise error
            time.sleep(0.01 * (self.losses - 1))
        elif self._give_up is None and self._reconnect:
            self._give_up = time.monotonic() + self._reconnect
        elif self._give_up is None:
            raise error
        elif time.monotonic() < self._give_up:
            time.sleep(0.05)
        else:
            raise type(error)(
                f"{error}; it did not come back within {self._reconnect:g} s (COTILE_RECONNECT)"
            ) from None


class Connection:
    def __init__(self, target: ConnectOptions, finder: Finder | None = None, device: str = "") -> None:
        self.target, self.finder = target, finder or Finder(target)
        #: The tile's full name, once it has been on one.
        self.device = device
        self.closed = False
        #: An item for each reason why the client's own work is to run alone.
        self.alone: list[None] = [None] * target.sync_each_submission
        self.numbers = itertools.count(1)
        self.followers: weakref.WeakValueDictionary[int, Follower] = weakref.WeakValueDictionary()
        #: By ticket: the retries that cost a worker.
        self.verdicts: dict[int, Error] = {}
        self._locks: dict[int, threading.RLock] = {}
        #: The present link, in a list that the finalizer can hold without holding this.
        self._links: list[Link] = []
        weakref.finalize(self, _close_all, self._links).atexit = False
        _connections.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Connection, (self.target, self.finder, self.device)

    @property
    def _lock(self) -> "threading.RLock":
        """Made at first use in each process: gevent may patch `threading` after a fork."""
        return self._locks.get(pid := os.getpid()) or self._locks.setdefault(pid, threading.RLock())

    def link(self, deadline: Deadline = NEVER) -> Link:
        """The present link, or a new one. It tries once."""
        return deadline.holding(self._lock, self._link)

    def _link(self) -> Link:
        if self.closed:
            raise InvalidArgument("the client is closed")
        if not self._links or self._links[0].calls.lost:
            again = bool(self._links)
            _close_all(self._links)
            try:
                link = self.finder.attach(_notices(weakref.ref(self)))
            except PermissionDenied as error:  # A daemon's sockets are private for a moment as it starts.
                raise Unavailable(str(error)) if again else error from None
            self._links[:] = [link]
            if self.target.lts and not link.welcome.policy.lts:
                link.close()
                raise PolicyError(
                    "this client asks for the LTS policy (lts=, COTILE_LTS or ONEAPI_LTS), and the daemon runs "
                    "without it; restart the daemon with --lts"
                )
        return self._links[0]

    def tile(self, deadline: Deadline = NEVER, model: str = "") -> tuple[Link, WorkerConnection]:
        """The present tile, or the next. A client that asked for no device goes where the named `model` is."""

        def present() -> tuple[Link, WorkerConnection]:
            link, target = self._link(), self.target
            if link.tile is None or link.tile.calls.lost:
                request = OpenTile(device=self.device or target.device, providers=target.providers, tile=target.tile)
                request.model = "" if target.providers else model
                opened = link.open_tile(request, deadline)
                self.device = opened.device.name
                if opened.HasField("verdict"):
                    self.verdicts[opened.culprit] = from_failure(opened.verdict)
            assert link.tile
            link.tile.calls.owner = weakref.ref(self)
            return link, link.tile

        return deadline.holding(self._lock, present)

    def persist(self, operation: Callable[[], T], deadline: Deadline = NEVER) -> T:
        """Repeats an operation that may be repeated, through the loss of a worker or of the daemon."""
        patience = Patience(self.target.reconnect, deadline)
        while True:
            try:
                return operation()
            except (DeviceLost, Unavailable) as error:
                patience.after(error)

    def close(self) -> None:
        self.closed = True
        _close_all(self._links)

    def forked(self) -> None:
        for link in self._links:
            link.disown()
        self._links.clear()


def _close_all(links: list[Link]) -> None:
    for link in links:
        link.close()


def _notices(reference: "weakref.ref[Connection]") -> Callable[[Reply], None]:
    """The reader thread must not keep the connection alive."""

    def hear(reply: Reply) -> None:
        if reply.HasField("warning"):
            try:
                warnings.warn(f"cotile: {reply.warning}", RuntimeWarning, stacklevel=1)
            except RuntimeWarning as warning:  # A filter made it an error, which on this thread would end the link.
                warnings.showwarning(warning, RuntimeWarning, __file__, 0)
        elif (connection := reference()) and (follower := connection.followers.get(reply.loaded.handle)):
            follower.replaced(reply.loaded)

    return hear


def _after_fork() -> None:
    for connection in list(_connections):
        connection.forked()


os.register_at_fork(after_in_child=_after_fork)
