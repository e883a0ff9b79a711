"""One life of a connection to the daemon, by either road."""

import _thread
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from cotile._transport.calls import Calls, Deadline
from cotile_proto.errors import DeviceLost, Error, Unavailable
from cotile_proto.tensors import codec
from cotile_proto.tensors.shapes import Contract
from cotile_proto.v1.service_pb2 import OpenTile, Reply, TileOpened, Welcome
from cotile_proto.v1.tile_pb2 import Submission

Notices = Callable[[Reply], object]

DAEMON_GONE = "the connection to the daemon was lost"
WORKER_GONE = "the device's worker was lost, and with it what lived on the device"


class ModelInfo:
    """A model as the daemon now has it. It is replaced whole when the model behind a name is."""

    def __init__(self, handle: int, contract: Contract) -> None:
        self.handle, self.contract = handle, contract


class RunSpec(NamedTuple):
    """All of a plain run but its inputs."""

    form: ModelInfo
    outputs: tuple[str, ...]
    keep: tuple[str, ...]
    priority: int
    timeout: float
    alone: bool
    retries: int = 0
    ticket: int = 0

    def submission(self) -> Submission:
        fields: dict[str, Any] = {"priority": self.priority, "alone": self.alone, "retries": self.retries}
        return Submission(timeout_seconds=self.timeout, ticket=self.ticket, **fields)


class Road(Protocol):
    """How plain runs get to a worker."""

    def run(self, terms: RunSpec, inputs: Mapping[str, Any], deadline: Deadline) -> dict[str, Any]: ...

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> codec.Array: ...

    def close(self) -> None:
        """Safe in a forked child."""


class WorkerConnection:
    """A client's stay with one worker. Handles belong to it, and die with it."""

    road: Road

    def __init__(self, calls: Calls, opened: TileOpened, welcome: Welcome, inline: int) -> None:
        self.calls, self.device = calls, opened.device
        calls.credits, calls.max_message = welcome.credits, welcome.max_message_bytes
        self.max_request, self._inline = (welcome.max_request_bytes, min(inline, welcome.max_message_bytes // 2))

    def packer(self) -> codec.Packer:
        return codec.Packer(self._inline, self.max_request)


class Link(ABC):
    transport: str
    #: The requests to the front.
    calls: Calls
    welcome: Welcome

    def __init__(self, notices: Notices) -> None:
        self._notices = notices
        self._ids = itertools.count(1)
        self.tile: WorkerConnection | None = None

    @abstractmethod
    def open_tile(self, request: OpenTile, deadline: Deadline) -> TileOpened:
        """Replaces `tile`."""

    @abstractmethod
    def _hang_up(self, *, forked: bool) -> None:
        """A forked child lets go of its copies of the descriptors, and leaves the connection to the parent."""

    def _read_on_thread(self, read: Callable[[], None]) -> None:
        """Under gevent a forked child inherits the reader, and `threading` would complain when that ends."""
        _thread.start_new_thread(read, ())

    def _lose(self, error: Error) -> None:
        self.calls.fail(error)
        if self.tile:
            self.tile.calls.fail(DeviceLost(f"{error}, and with it what lived on the device"))
            self.tile.road.close()

    def close(self) -> None:
        self._lose(Unavailable("the client was closed"))
        self._hang_up(forked=False)

    def disown(self) -> None:
        self.calls.disown(Unavailable("the connection belongs to the parent process"))
        if self.tile:
            self.tile.calls.disown(DeviceLost("buffers, queues and events belong to the process that made them"))
        self._hang_up(forked=True)
