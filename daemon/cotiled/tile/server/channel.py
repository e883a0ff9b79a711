"""The worker's end of a socket. It never blocks."""

import fcntl
import math
import socket
import sys
import termios
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from cotile_proto.errors import Error, to_failure
from cotile_proto.ipc import packets
from cotile_proto.ipc.descriptors import OutOfDescriptors
from cotile_proto.v1.service_pb2 import Reply
from cotiled.tile.scheduling.loop import Action, EventLoop, unlocked
from cotiled.tile.scheduling.task import Timing
from cotiled.tile.server import large

#: Handles a message, whose descriptor it may use but not keep. Returns whether more may be waiting.
Handler = Callable[["Channel", bytes, int | None], bool]

#: Only a thread that holds the lock reads, so one serves every channel.
_BUFFER = packets.new_buffer()
_SEND_FLAGS = packets.NO_WAIT | packets.NO_SIGNAL
#: The kernel counts at least this much for a packet.
_SMALLEST_PACKET = 512


class Channel:
    """A socket to a client or the front. While the peer leaves replies unread, its requests are left unread too."""

    def __init__(
        self, sock: socket.socket, loop: EventLoop, limit: int, handle: Handler, closed: Callable[["Channel"], object]
    ) -> None:
        self._socket, self._loop, self._limit = sock, loop, limit
        self._handle, self._closed = handle, closed
        self._at_once = limit if limit == packets.NO_LIMIT else min(limit, packets.LARGE)
        #: Whether the peer takes the id in a long message's packet.
        self.with_id = False
        #: While a large request is read on another thread, and no later one is: what waits for those.
        self._paused: list[Action] | None = None
        self.backlog: deque[tuple[bytes, int | None]] = deque()
        self._acknowledged: list[int] = []
        self._timings: list[float] = []
        self.open = True
        #: How many messages it has been given to send.
        self.sent = 0
        loop.watch(sock.fileno(), self)

    def on_ready(self, drain: bool) -> None:
        if self.backlog:
            self._send_backlog()
            return
        for _ in range(1024 if drain else 64):  # More than a socket holds; or a fair share.
            try:
                if self._limit == packets.NO_LIMIT:  # The front's commands wait for a free descriptor.
                    packets.check_receivable(self._socket)
                message, fd = packets.receive(self._socket, self._at_once, packets.NO_WAIT, _BUFFER)
            except BlockingIOError:
                break
            except packets.Unread as unread:
                self._read_large(unread.memfd, unread.fd)
                break
            except OutOfDescriptors as error:
                if self._limit != packets.NO_LIMIT:  # A long request was lost, and its packet had no id.
                    self.fail(0, error)
                break
            except (EOFError, OSError, Error):
                self.close()
                break
            try:
                more = self._handle(self, message, fd)
            finally:
                if fd is not None:
                    packets.close(fd)
            if not (more or drain) or self.backlog or not self.open:
                break
        if self._acknowledged:
            self.flush()

    def _read_large(self, memfd: int, payload: int | None) -> None:
        @unlocked
        def read() -> tuple[bytes, int | None]:
            try:
                return large.split(memfd, self._limit, has_payload=payload is not None)
            finally:
                packets.close(memfd)

        def resume(outcome: tuple[bytes, int | None] | Exception) -> None:
            waiting, self._paused = self._paused or [], None
            message, made = (b"", None) if isinstance(outcome, Exception) else outcome
            if self.open:
                self._watch()
                if isinstance(outcome, large.Refused):
                    self.fail(outcome.request, outcome)
                elif isinstance(outcome, Exception):
                    self.close()
                else:
                    self._handle(self, message, payload if made is None else made)
                    self.flush()
            packets.close(payload, made)
            for action in waiting:
                self.after_reading(action)

        self._paused = []
        self._loop.forget(self._socket.fileno())
        # A handler expects the leader's thread, and in `after_reading` it runs nothing inline.
        self._loop.in_background(read, lambda outcome: self._loop.after_reading(partial(resume, outcome)))

    def after_reading(self, action: Action) -> None:
        """Calls `action` once all that the peer has sent so far has been read, a large request too."""
        self._loop.after_reading(lambda: action() if self._paused is None else self._paused.append(action))

    def _watch(self) -> None:
        if self._paused is None:
            self._loop.watch(self._socket.fileno(), self, writing=bool(self.backlog))

    def send(self, message: bytes, fd: int | None = None) -> None:
        """Sends a message, now or when the peer has read the earlier ones. Takes `fd` over."""
        if self._acknowledged:
            self.flush()
        self.sent += 1
        if fd is None and not self.backlog and len(message) <= packets.LONGEST_PACKET:
            try:  # The usual case, without the two calls of the general one, which deals with any failure.
                self._socket.send(message, _SEND_FLAGS)
                return
            except OSError:
                pass
        if self.backlog:
            self.backlog.append((message, fd))
        elif not self._try(message, fd):
            self.backlog.append((message, fd))
            self._watch()

    def surely_read(self) -> int:
        """How many messages the peer has read, at the least. The kernel tells only the memory that the others take."""
        if not self.open:
            return self.sent
        waiting = int.from_bytes(fcntl.ioctl(self._socket, termios.TIOCOUTQ, bytes(4)), sys.byteorder)
        return self.sent - len(self.backlog) - math.ceil(waiting / _SMALLEST_PACKET)

    def reply(self, reply: Reply, fd: int | None = None) -> None:
        self.send(reply.SerializeToString(), fd)

    def fail(self, request: int, error: BaseException) -> None:
        self.reply(Reply(id=request, failure=to_failure(error)))

    def acknowledge(self, request: int, timing: Timing | None = None) -> None:
        """Notes a success with no result. Those share one reply, which goes at the next `flush` or `send`."""
        if request:
            self._acknowledged.append(request)
            self._timings += timing or (0.0, 0.0)

    def flush(self) -> None:
        if requests := self._acknowledged:
            timings, self._acknowledged, self._timings = self._timings, [], []
            self.reply(Reply(id=requests[0], also=requests[1:], timings=timings if any(timings) else None))

    def confirm(self, request: int) -> None:
        self.acknowledge(request)
        self.flush()

    def _try(self, message: bytes, fd: int | None) -> bool:
        try:
            if self.open:
                packets.send(self._socket, message, fd, packets.NO_WAIT, with_id=self.with_id)
        except (BlockingIOError, OutOfDescriptors):
            return False
        except OSError:
            # The end is noticed by reading, so that the sender is not torn down in mid-step.
            self._socket.shutdown(socket.SHUT_RDWR)
        if fd is not None:
            packets.close(fd)
        return True

    def _send_backlog(self) -> None:
        while self.backlog and self._try(*self.backlog[0]):
            self.backlog.popleft()
        if not self.backlog:
            self._watch()

    def close(self) -> None:
        if self.open:
            self.open = False
            if self._paused is None:
                self._loop.forget(self._socket.fileno())
            with suppress(OSError):  # The front may hold this end too.
                self._socket.shutdown(socket.SHUT_RDWR)
            self._socket.close()
            packets.close(*(fd for _, fd in self.backlog))
            self.backlog.clear()
            self._closed(self)
