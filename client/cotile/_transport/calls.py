"""Requests that await their replies. A link's reader thread delivers; any thread or event loop may wait."""

import copy
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, Protocol, TypeVar

import numpy as np

from cotile_proto.errors import Error, InvalidArgument, LimitExceeded, Timeout, from_failure
from cotile_proto.tensors import codec
from cotile_proto.text import format_size
from cotile_proto.v1.service_pb2 import Cancel, Reply, Request
from cotile_proto.v1.tile_pb2 import Flush, Free

T = TypeVar("T")

_NO_RESULT = Reply()
_FLUSH_ALL = Request(flush=Flush()).SerializeToString()


class Wire(Protocol):
    def send(self, request: int, message: bytes, payload: codec.Packer | int | None) -> None:
        """The payload is tensors, or a descriptor that the caller keeps."""

    def post(self, message: bytes) -> None:
        """Sends without waiting, locking or failing, so a finalizer may call it."""


class Deadline:
    """The end of a time-out; never, for None."""

    def __init__(self, timeout: float | None) -> None:
        if timeout is not None and not (isinstance(timeout, int | float | np.number) and timeout >= 0):
            raise InvalidArgument(f"a time-out is a number of seconds, or None, not {timeout!r}")
        self._timeout = None if timeout is None or timeout > 1e6 else float(timeout)
        self._end = None if self._timeout is None else time.monotonic() + self._timeout

    def left(self) -> float | None:
        return None if self._end is None else max(self._end - time.monotonic(), 0.0)

    def passed(self) -> Timeout:
        return Timeout(f"there was no answer within the time-out of {self._timeout:g} s")

    def acquire(self, lock: Any) -> None:
        left = self.left()
        if not lock.acquire(timeout=-1 if left is None else left):
            raise self.passed()

    def holding(self, lock: "threading.RLock", work: Callable[[], T]) -> T:
        """Ctrl-C can land just as the lock is got. So it is always released, and knows whether it was ours."""
        try:
            self.acquire(lock)
            return work()
        finally:
            try:  # noqa: SIM105 (Ctrl-C could land in `suppress` too)
                lock.release()
            except RuntimeError:
                pass


NEVER = Deadline(None)


class Pending:
    """One request. Once `done`, it never changes."""

    done = False
    reply = _NO_RESULT
    error: Error | None = None
    #: The reply's tensors, or the socket that it carried.
    payload: Any = None
    takes_socket = False
    progress: Callable[[str], object] | None = None
    _listeners: tuple[Callable[[], object], ...] = ()

    def __init__(self, calls: "Calls", request: int) -> None:
        self.calls, self.id = calls, request

    def when_done(self, listener: Callable[[], object]) -> None:
        """Calls it now, or later on the reader thread."""
        with self.calls.lock:
            if not self.done:
                self._listeners = (*self._listeners, listener)
                return
        listener()

    def settle(self, deadline: Deadline = NEVER) -> None:
        """Waits for the end, good or bad."""
        if not self.done:
            signal = threading.Lock()
            signal.acquire()
            self.when_done(listener := signal.release)
            try:
                deadline.acquire(signal)
            except BaseException:
                with self.calls.lock:
                    self._listeners = tuple(other for other in self._listeners if other is not listener)
                raise

    def outcome(self) -> Reply:
        if self.error:
            raise copy.copy(self.error)  # Each raise has a traceback of its own.
        return self.reply

    def result(self, deadline: Deadline = NEVER) -> Reply:
        """A time-out or a Ctrl-C cancels the request."""
        try:
            self.settle(deadline)
        except BaseException:
            self.abandon()
            self.when_done(self._free_kept)
            raise
        return self.outcome()

    def _free_kept(self) -> None:
        """The cancel came too late, and nobody will own the outputs that the run left on the device."""
        for value in self.reply.outputs.values:
            if value.tensor.HasField("buffer"):
                self.calls.post(Request(free=Free(buffer=value.tensor.buffer.handle)))

    def abandon(self) -> None:
        self.calls.post(Request(cancel=Cancel(request=self.id)))

    def tensors(self, _arena: int) -> codec.Array:
        payload: codec.Array = self.payload
        return payload


class Calls:
    """The unanswered requests to one party: the front, or a worker."""

    def __init__(self, wire: Wire, ids: Iterator[int]) -> None:
        self._wire, self._ids = wire, ids
        #: Re-entrant, because a finalizer or a signal handler may close the client on a thread that holds it.
        self.lock = threading.RLock()
        #: For those who turn replies into results.
        self.reading = threading.Lock()
        self._pending: dict[int, Pending] = {}
        #: Set for good when the party has gone.
        self.lost: Error | None = None
        self.credits = self.max_message = 2**31 - 1
        #: A weak reference to the connection. Buffers and events hold that, and the reader thread must not.
        self.owner: Callable[[], object] = lambda: None
        self._next_end: Pending | None = None

    def check(self) -> None:
        if self.lost:
            raise copy.copy(self.lost)

    def congestion(self) -> Pending | None:
        """With no credit left: a stand-in for whichever request ends next."""
        if len(self._pending) < self.credits:
            return None
        self._wire.post(_FLUSH_ALL)  # Or gathered work might hold every credit.
        with self.lock:
            if len(self._pending) < self.credits:
                return None
            self._next_end = self._next_end or Pending(self, 0)
            return self._next_end

    def submit(self, body: bytes, payload: codec.Packer | None = None, deadline: Deadline = NEVER) -> Pending:
        """Sends work, holding the caller back while the client has its fill of it outstanding."""
        while True:
            while next_end := self.congestion():
                next_end.settle(deadline)
            if pending := self._start(body, payload, self.credits):
                return pending

    def start(self, request: Request, payload: codec.Packer | int | None = None, **fields: Any) -> Pending:
        """`fields` are set on the Pending before any reply can come."""
        pending = self._start(request.SerializeToString(), payload, 2**62, fields)
        assert pending
        return pending

    def _start(
        self, body: bytes, payload: codec.Packer | int | None, most: int, fields: dict[str, Any] | None = None
    ) -> Pending | None:
        if len(body) + 16 > self.max_message:
            raise LimitExceeded(
                f"a message of {format_size(len(body))} exceeds max_message ({format_size(self.max_message)})"
            )
        pending = Pending(self, next(self._ids))
        if fields:
            vars(pending).update(fields)
        try:
            with self.lock:
                self.check()
                if len(self._pending) >= most:
                    return None
                self._pending[pending.id] = pending
            # Two serialised messages, joined, read as one with the fields of both.
            self._wire.send(pending.id, Request(id=pending.id).SerializeToString() + body, payload)
        except BaseException:
            self._end([pending.id], _NO_RESULT, None, None)
            pending.abandon()
            raise
        return pending

    def call(self, request: Request, payload: int | None = None, deadline: Deadline = NEVER) -> Reply:
        return self.start(request, payload).result(deadline)

    def post(self, request: Request) -> None:
        """Asks for no reply."""
        if not self.lost:
            self._wire.post(request.SerializeToString())

    def find(self, request: int) -> Pending | None:
        return self._pending.get(request)

    def deliver(self, reply: Reply, payload: Any = None) -> None:
        if reply.HasField("progress"):
            if (pending := self.find(reply.id)) and pending.progress:
                pending.progress(reply.progress.stage)
            return
        error = from_failure(reply.failure) if reply.HasField("failure") else None
        self._end([reply.id, *reply.also], reply, payload, error)

    def fail(self, error: Error) -> None:
        with self.lock:
            self.lost = self.lost or error
        self._end(list(self._pending), _NO_RESULT, None, self.lost)

    def _end(self, requests: list[int], reply: Reply, payload: Any, error: Error | None) -> None:
        listeners: list[Callable[[], object]] = []
        with self.lock:
            for request in requests:
                if pending := self._pending.pop(request, None):
                    pending.reply, pending.payload, pending.error, pending.done = reply, payload, error, True
                    if pending._listeners:
                        listeners += pending._listeners
                        pending._listeners = ()
            if next_end := self._next_end:
                self._next_end, next_end.done = None, True
                listeners += next_end._listeners
        for listener in listeners:
            listener()

    def disown(self, error: Error) -> None:
        """In a forked child, where the lock may be held by a thread that no longer exists."""
        self.lock, self.reading, self._next_end = threading.RLock(), threading.Lock(), None
        for pending in self._pending.values():
            pending._listeners = ()
        self.fail(error)
