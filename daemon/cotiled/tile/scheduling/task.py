"""A piece of accepted work, from its arrival to its answer."""

import os
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol, Self

from cotile_proto.errors import DeviceLost, Error, LimitExceeded, from_failure, to_failure
from cotile_proto.ipc import packets
from cotile_proto.v1.service_pb2 import Reply
from cotile_proto.v1.trace_pb2 import Phase
from cotiled.child import CONTEXT_LOST
from cotiled.drivers.base import Operation, Stream
from cotiled.logs import log
from cotiled.tile.scheduling.cost import Cost
from cotiled.tile.scheduling.flows import Flow
from cotiled.tile.scheduling.loop import unlocked
from cotiled.tile.scheduling.queues import Queue
from cotiled.tile.scheduling.stats import Counters
from cotiled.tile.scheduling.timeline import Kind, Timeline

WAITING, READY, RUNNING, ENDED = range(4)

#: Lets a task that waits go on, or with an error fails it.
Resume = Callable[[Error | None], object]
#: The seconds that a task waited, and those that it ran.
Timing = tuple[float, float]


class DeviceFull(LimitExceeded):
    """The device has no room. The tile makes what room it can, and tries once more."""

    @classmethod
    def of(cls, device: str, what: str) -> Self:
        return cls(
            f"{device} is full: it has no room for {what}, even without its pool and the models that nobody holds; "
            "free some buffers, or close some models"
        )


class Replies(Protocol):
    """Where a task's answer goes."""

    open: bool

    def send(self, message: bytes, fd: int | None = None) -> None: ...

    def fail(self, request: int, error: BaseException) -> None: ...

    def acknowledge(self, request: int, timing: Timing | None = None) -> None: ...

    def flush(self) -> None: ...


class NoReplies:
    """For a task that no request waits for."""

    open = True

    def send(self, message: bytes, fd: int | None = None) -> None: ...

    def fail(self, request: int, error: BaseException) -> None: ...

    def acknowledge(self, request: int, timing: Timing | None = None) -> None: ...

    def flush(self) -> None: ...


class Resource(Protocol):
    """Something that is not released while work names it."""

    users: "set[Task]"


class Task:
    """A unit of work: WAITING for its blockers, READY in the scheduler, RUNNING, ENDED. It can end from any state."""

    state = WAITING
    #: Its place in an in-order queue, a batched queue's gate, each unfinished event, a missing engine.
    blockers = 0
    #: Set once, and final: a failed task stays failed.
    error: Error | None = None
    #: Why it was told to stop while running.
    stopped: Error | None = None
    #: Called with the task when it ends.
    watchers: "Sequence[Callable[[Task], object]]" = ()
    #: Called with True just before it runs, and with False just after; and with whether it began on an empty tile.
    announce: Callable[[bool, bool], object] | None = None
    resources: Sequence[Resource] = ()
    #: A copy or an allocation is no submission, so it takes no slot from the scheduler.
    is_transfer = False
    #: Those of the tile, its client and its model. A transfer has none.
    counters: Sequence[Counters] = ()
    #: Whether it runs with nothing else on the tile.
    exclusive = False
    isolation = 0.0
    may_overlap = is_serial = False
    #: Counts a reply that carries memory against its client, and raises LimitExceeded if it may not be sent.
    charge_reply: "Callable[[Any, int], object] | None" = None
    deadline = 0.0
    #: Tasks of one group may share a dispatch, each filling this `share` of it.
    group: Hashable = None
    share = 1.0
    #: Whether its group is a batch, which may be worth a queue delay.
    batchable = False
    #: Whether it has run in a batch.
    batched = False
    #: The driver's stream that takes its `operation`, in a chain. Without one, `execute` does its work.
    stream: Stream | None = None
    #: The tasks whose events it waits for, and those that wait for its own.
    after: "Sequence[Task]" = ()
    dependents: "Sequence[Task]" = ()
    #: Whether it counts as a hang if it passes `submission_timeout`.
    watched = True
    #: Whether room has been made on the device for it.
    given_room = False
    #: Whose it is; 0 for the worker's own.
    client = 0
    #: Whether its answer has its timing, as that of work in a queue always does.
    timed = False
    timing: Timing | None = None
    #: The kernels that its operation launches.
    kernels: Sequence[str] = ()
    #: Set if one of those can print: what gets the text, and the text.
    on_print: Callable[[str], object] | None = None
    printed = ""
    #: Set while it is being recorded.
    timeline: Timeline | None = None

    queue: "Queue[Task]"
    flow: Flow
    serial: int
    arrived: float

    def __init__(self, replies: Replies, request: int, cost: Cost) -> None:
        self.replies, self.request, self.cost = replies, request, cost

    def watch(self, watcher: "Callable[[Task], object]") -> None:
        self.watchers = [*self.watchers, watcher]

    @property
    def kind(self) -> str:
        """What a trace calls it."""
        raise NotImplementedError

    @property
    def model(self) -> int:
        """The id of the model that it runs, if it does."""
        return 0

    def first_phase(self) -> Kind:
        """What it does when it is dispatched."""
        return Phase.COPYING

    def is_ready(self) -> bool:
        """Whether it has what it needs to run. If not, `wait` is called."""
        return True

    def wait(self, resume: Resume) -> None:
        """Asks for what it lacks, and has `resume` called when that has come."""

    @unlocked
    def execute(self, tasks: Sequence[Self], contended: bool) -> None:
        """Runs the tasks of a dispatch, of which this is the first. An exception fails them all."""
        raise NotImplementedError

    @unlocked
    def operation(self) -> Operation:
        raise NotImplementedError

    @unlocked
    def conclude(self) -> None:
        """Called when its operation has ended well."""

    def can_repeat(self) -> bool:
        """Whether it may be tried again, after it has found the device full."""
        return True

    def stop(self) -> bool:
        """Tries to end it while it runs, and says whether that can work."""
        return False

    def retry(self, resume: Resume) -> bool:
        """After a failure: arranges for `resume` to be called for another try, and says whether it did."""
        return False

    def answer(self) -> None:
        """Tells the client that it succeeded."""
        self.replies.acknowledge(self.request, self.timing)

    def answer_with(self, message: bytes, fd: int | None) -> None:
        """Sends a reply that has a result. Two serialised messages, joined, read as one."""
        if self.charge_reply and (fd is not None or len(message) > packets.LONGEST_PACKET):
            try:
                self.charge_reply(self.replies, len(message) + (0 if fd is None else os.fstat(fd).st_size))
            except LimitExceeded as error:
                packets.close(fd)
                self.error = client_error_or_exit(error)
                self.replies.fail(self.request, error)
                return
        self.replies.send(message + Reply(timings=self.timing).SerializeToString() if self.timing else message, fd)


@unlocked
def client_error_or_exit(error: BaseException) -> Error:
    """The error to tell the client of. A lost context cannot be mended here, so that ends the worker."""
    if isinstance(error, DeviceLost):
        log.error("the driver lost its context", error=str(error))
        os._exit(CONTEXT_LOST)
    if isinstance(error, DeviceFull):
        error.__context__ = None
        return error.with_traceback(None)
    if isinstance(error, MemoryError):
        return DeviceFull(f"the worker ran out of memory for this request: {error}".removesuffix(": "))
    if not isinstance(error, Error):
        log.error("a request met an internal error", exc_info=error)
    return from_failure(to_failure(error))  # A copy, without the traceback that would keep arrays alive.
