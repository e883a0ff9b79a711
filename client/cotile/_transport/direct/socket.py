"""A packet socket to the front or to a worker."""

import _thread
import os
import select
import socket
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from cotile._transport.calls import Calls, Payload
from cotile._transport.link import Notices
from cotile_proto.errors import Error, LimitExceeded, from_failure, to_failure
from cotile_proto.ipc import mappings, packets
from cotile_proto.ipc.descriptors import OutOfDescriptors
from cotile_proto.tensors import codec
from cotile_proto.v1.service_pb2 import Reply, Request
from cotile_proto.v1.tile_pb2 import Free


def read_payload(fd: int) -> codec.Array:
    """Reads a reply's memfd, and closes it. Only a large one is mapped: a process can have only so many mappings."""
    try:
        size = packets.sealed_size(fd)
        if size > 4 << 20:
            return mappings.Mapping(fd, size, shared=False).array()
        payload = np.empty(size, np.uint8)
        os.preadv(fd, [payload.data], 0)
        return payload
    finally:
        packets.close(fd)


class PacketSocket:
    """Sends from any thread. The one thread that reads also closes it."""

    def __init__(self, sock: socket.socket, *, with_id: bool = False) -> None:
        """`with_id` says that the other end takes the id in a long message's packet."""
        self.socket, self._with_id = sock, with_id
        #: gevent's wrapper would wait in a post, and lets only one greenlet wait. The socket under it never waits.
        self._out: socket.socket = getattr(sock, "_sock", sock)
        #: What could not be posted without waiting. It goes ahead of the next message.
        self._unposted: deque[bytes] = deque()
        #: Held by the thread that waits for room for those.
        self._catching_up = _thread.allocate_lock()
        #: The buffers that one request will free. It too goes ahead of the next message.
        self._freed: deque[int] = deque()

    def send(self, request: int, message: bytes, payload: Payload) -> None:
        own = payload.memfd() if isinstance(payload, codec.Packer) else None
        try:
            self._post_all(0)
            self._send(message, payload if isinstance(payload, int) else own, 0)
        except OutOfDescriptors:
            raise
        except OSError as error:
            if not isinstance(error, ConnectionError) and self.socket.fileno() >= 0:
                raise LimitExceeded(f"the request cannot be sent: {error.strerror}") from None
            # The reader meets the same end, and fails the request.
        finally:
            packets.close(own)

    def _send(self, message: bytes, fd: int | None, flags: int) -> None:
        while True:
            try:
                return packets.send(self._out, message, fd, flags, with_id=self._with_id)
            except BlockingIOError:
                if flags:
                    raise
            self._await_room()

    def _await_room(self) -> None:
        with suppress(ValueError):  # The socket is closed, as the next send will find.
            poller = select.poll()
            poller.register(self._out, select.POLLOUT)
            poller.poll(100)

    def post(self, message: bytes) -> None:
        self._gather_frees()
        self._unposted.append(message)
        self._try_posting()

    def post_free(self, handle: int) -> None:
        """Frees a buffer together with those that follow it before another thread gets to run."""
        first = not self._freed
        self._freed.append(handle)
        if first or len(self._freed) == 1:  # Another thread may have added one, or taken all, meanwhile.
            try:
                _thread.start_new_thread(self._try_posting, ())
            except RuntimeError:
                self._try_posting()

    def flush_frees(self) -> None:
        if self._freed:
            self._try_posting()

    def _gather_frees(self) -> None:
        if self._freed:
            handles = []
            with suppress(IndexError):
                while True:
                    handles.append(self._freed.popleft())
            if handles:
                self._unposted.append(Request(free=Free(several=handles)).SerializeToString())

    def _try_posting(self) -> None:
        """Sends what fits, and leaves the rest to a thread: somebody may be waiting on a flush among it."""
        try:
            self._post_all(packets.NO_WAIT)
        except BlockingIOError:
            if self._catching_up.acquire(blocking=False):
                try:
                    _thread.start_new_thread(self._catch_up, ())  # `threading` takes locks, and a finalizer must not.
                except RuntimeError:
                    self._catching_up.release()
        except OSError:
            pass

    def _catch_up(self) -> None:
        self._await_room()
        self._catching_up.release()
        self._try_posting()

    def _post_all(self, flags: int) -> None:
        self._gather_frees()
        while self._unposted:
            try:
                message = self._unposted.popleft()
            except IndexError:  # Another thread took it.
                return
            try:
                self._send(message, None, flags)
            except (BlockingIOError, KeyboardInterrupt):  # To post a message twice does no harm.
                self._unposted.appendleft(message)
                raise

    def read(self, calls: Calls, notices: Notices, ended: Callable[[], object]) -> None:
        try:
            while True:
                try:
                    self._deliver(calls, notices, *packets.receive(self.socket))
                except OutOfDescriptors as error:  # A long reply was lost, and an old daemon does not say whose.
                    calls.abandon_all(error.with_traceback(None))
        except (EOFError, OSError, Error):
            pass
        finally:
            ended()
            self.socket.close()

    def _deliver(self, calls: Calls, notices: Notices, message: bytes, fd: int | None) -> None:
        reply, payload = Reply.FromString(message), None
        if fd is not None:
            if (pending := calls.find(reply.id)) and pending.takes_socket and fd != packets.DROPPED:
                calls.deliver(reply, packets.adopt(fd))
                return
            try:
                payload = read_payload(fd)
            except Error as error:
                reply = Reply(id=reply.id, failure=to_failure(error))
        if reply.id:
            calls.deliver(reply, payload)
        elif reply.HasField("failure"):
            calls.fail(from_failure(reply.failure))
        else:
            notices(reply)

    def hang_up(self, *, forked: bool) -> None:
        with suppress(OSError):
            if forked:
                os.close(self.socket.detach())
            else:
                self.socket.shutdown(socket.SHUT_RDWR)
