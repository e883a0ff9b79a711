"""A link: one connection to the daemon, on either transport. A reconnect makes a new one."""

import _thread
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable

from cotile._transport.calls import Calls
from cotile._transport.waiting import Waiter
from cotile._transport.worker import WorkerConnection
from cotile_proto.errors import DeviceLost, Error, Unavailable
from cotile_proto.v1.service_pb2 import OpenTile, Reply, TileOpened, Welcome

#: Gets the replies that answer no request.
Notices = Callable[[Reply], object]

DAEMON_GONE = "the connection to the daemon was lost"


class Link(ABC):
    transport: str
    #: The requests to the front.
    calls: Calls
    welcome: Welcome

    def __init__(self, notices: Notices) -> None:
        self._notices = notices
        self._ids = itertools.count(1)
        self.worker: WorkerConnection | None = None

    @abstractmethod
    async def open_tile(self, request: OpenTile, waiter: Waiter) -> TileOpened:
        """Connects to the device's present worker, and replaces `worker`."""

    @abstractmethod
    def _hang_up(self, *, forked: bool) -> None:
        """Ends the connection. A forked child only closes its copies of the descriptors."""

    def _read_on_thread(self, read: Callable[[], None]) -> None:
        """Starts a reader. Under gevent a forked child inherits it, and `threading` would complain when it ends."""
        _thread.start_new_thread(read, ())

    def _lose(self, error: Error) -> None:
        self.calls.fail(error)
        if self.worker:
            self.worker.calls.fail(DeviceLost(f"{self.calls.lost}, and what lived on the device is gone"))
            self.worker.close()

    def close(self) -> None:
        self._lose(Unavailable("the client was closed"))
        self._hang_up(forked=False)

    def disown(self) -> None:
        """Leaves the connection to the parent, in a forked child."""
        self.calls.disown(Unavailable("the connection belongs to the parent process"))
        if self.worker:
            self.worker.calls.disown(DeviceLost("buffers, queues and events belong to the process that made them"))
        self._hang_up(forked=True)
