"""Messages on a SOCK_SEQPACKET socket: the direct channel, and the daemon's own links.

    a short message    [ protobuf ]   + perhaps one descriptor
    a long message     [ 00 | id ]    + a sealed memfd that holds the protobuf, + perhaps one descriptor

The id is a copy of the protobuf's first field, by which a receiver with no descriptor free knows what it has lost.
It is left out for a peer of protocol 1, and on a lane.

No protobuf begins with a zero byte. A packet goes whole or not at all, so senders need no lock, and an
interrupted send leaves the socket usable.
"""

import fcntl
import mmap
import os
import re
import socket
import struct
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from cotile_proto.errors import InvalidArgument, LimitExceeded
from cotile_proto.ipc import descriptors
from cotile_proto.text import format_size

LONGEST_PACKET = 64 << 10
#: The longest message that protobuf reads.
NO_LIMIT = 2**31 - 1
#: The daemon copies a longer message on a thread, and takes its data out before it decodes the rest.
LARGE = 2 << 20
#: The most that it decodes of one request.
MOST_DECODED = 16 << 20
#: Of each tensor in a memfd.
ALIGNMENT = 64
LONG = b"\0"
#: Stands for a descriptor that the receiver had no room for. `adopt` and `sealed_size` raise for it.
DROPPED = -1
_DESCRIPTOR_ROOM = socket.CMSG_LEN(2 * 4)
_RECEIVE_FLAGS = int(socket.MSG_CMSG_CLOEXEC)
_CUT_SHORT = int(socket.MSG_TRUNC | socket.MSG_CTRUNC)
NO_WAIT = int(socket.MSG_DONTWAIT)
NO_SIGNAL = int(socket.MSG_NOSIGNAL)
_PEEK, _HAS_DESCRIPTORS = NO_WAIT | int(socket.MSG_PEEK), int(socket.MSG_CTRUNC)
_ID_FIELD = re.compile(rb"(\x08[\x80-\xff]{0,9}[\x00-\x7f])?")


class Unread(LimitExceeded):
    """A message that is longer than the caller reads at once. The caller must close its memfd and its descriptor."""

    def __init__(self, memfd: int, fd: int | None = None) -> None:
        super().__init__("a message is too long")
        self.memfd, self.fd = memfd, fd


def pair() -> tuple[socket.socket, socket.socket]:
    with descriptors.explained():
        one, other = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    one.settimeout(None)  # The program may have set a default.
    other.settimeout(None)
    return one, other


def _arrived(fd: int) -> int:
    if fd == DROPPED:
        raise descriptors.OutOfDescriptors.here()
    return fd


def adopt(fd: int) -> socket.socket:
    """The socket that a received descriptor is."""
    sock = socket.socket(fileno=_arrived(fd))
    sock.settimeout(None)
    return sock


def aligned(offset: int) -> int:
    return -(-offset // ALIGNMENT) * ALIGNMENT


def new_memfd() -> int:
    with descriptors.explained():
        return os.memfd_create("cotile", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)


def write_at(fd: int, offset: int, data: Any) -> None:
    view = memoryview(data)
    while view:
        count = os.pwrite(fd, view, offset)
        view, offset = view[count:], offset + count


def seal(fd: int) -> None:
    fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL)


def sealed(size: int, parts: Iterable[tuple[int, Any]] = ()) -> int:
    """A memfd that can never change size, with each part written at its offset."""
    fd = new_memfd()
    try:
        os.ftruncate(fd, size)
        for offset, data in parts:
            write_at(fd, offset, data)
        seal(fd)
    except BaseException:
        os.close(fd)
        raise
    return fd


def sealed_size(fd: int) -> int:
    """The size of a peer's memfd. Touching one that could shrink, or lack huge pages, would be fatal."""
    _arrived(fd)
    try:
        safe = fcntl.fcntl(fd, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK
    except OSError:
        safe = 0
    if not safe or os.fstatvfs(fd).f_bsize != mmap.PAGESIZE:
        raise InvalidArgument("shared memory must be an ordinary memfd that is sealed against shrinking")
    return os.fstat(fd).st_size


def id_field(message: bytes) -> bytes:
    """The start of a Request or a Reply, which is a message that has only its id."""
    return found[0] if (found := _ID_FIELD.match(message)) else b""


def send(sock: socket.socket, message: bytes, fd: int | None = None, flags: int = 0, *, with_id: bool = False) -> None:
    """Sends a message, with a descriptor that the caller keeps."""
    if len(message) > LONGEST_PACKET:
        memfd = sealed(len(message), [(0, message)])
        try:
            send_long(sock, message, memfd, fd, flags, with_id=with_id)
        finally:
            close(memfd)
    elif fd is None:
        sock.send(message, flags | NO_SIGNAL)
    else:
        _send_packet(sock, message, [fd], flags)


def send_long(sock: socket.socket, message: bytes, memfd: int, fd: int | None, flags: int, *, with_id: bool) -> None:
    """Sends a message that has been copied to `memfd`."""
    _send_packet(sock, LONG + id_field(message) if with_id else LONG, [memfd] if fd is None else [memfd, fd], flags)


def _send_packet(sock: socket.socket, packet: bytes, fds: list[int], flags: int) -> None:
    rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack(f"{len(fds)}i", *fds))
    with descriptors.explained():
        sock.sendmsg([packet], [rights], flags | NO_SIGNAL)


def new_buffer() -> mmap.mmap:
    """Memory that one reader at a time can receive into. Only the pages that it uses take space."""
    return mmap.mmap(-1, LONGEST_PACKET, mmap.MAP_PRIVATE)


def receive(
    sock: socket.socket, limit: int = NO_LIMIT, flags: int = 0, buffer: mmap.mmap | None = None
) -> tuple[bytes, int | None]:
    """Returns the next message, and its descriptor, which the caller must close. Raises EOFError at the end.

    A `buffer` from `new_buffer` saves an allocation. A message longer than `limit` raises Unread.
    A long message is lost if no descriptor is free. Then its id comes alone, with DROPPED; or if the packet
    has none, OutOfDescriptors is raised. The socket stays usable.
    """
    if buffer is None:
        message, fds = receive_packet(sock, flags)
    else:  # Every run comes this way twice, so a plain packet is spared a further call.
        try:
            size, extras, outcome, _ = sock.recvmsg_into((buffer,), _DESCRIPTOR_ROOM, flags | _RECEIVE_FLAGS)
        except ConnectionResetError:
            return receive(sock, limit, flags, buffer)
        if size and not extras and not outcome & _CUT_SHORT:
            return buffer[:size], None
        message, fds = _checked(buffer[:size], extras, outcome)
    if not fds:
        return message, None
    if not message.startswith(LONG):
        return message, fds[0]
    if fds[0] == DROPPED and message != LONG:
        return message.removeprefix(LONG), DROPPED
    try:
        too_long = sealed_size(fds[0]) > limit
        message = b"" if too_long else read_long(fds[0], limit)
    except BaseException:
        close(*fds)
        raise
    if too_long:
        raise Unread(*fds)
    close(fds.pop(0))
    return message, fds[0] if fds else None


def receive_packet(sock: socket.socket, flags: int) -> tuple[bytes, list[int]]:
    try:
        packet, extras, outcome, _ = sock.recvmsg(LONGEST_PACKET, _DESCRIPTOR_ROOM, flags | _RECEIVE_FLAGS)
    except ConnectionResetError:
        # The peer left with messages unread. The kernel says so once, before those that it had sent.
        return receive_packet(sock, flags)
    return _checked(packet, extras, outcome)


def _checked(packet: bytes, extras: list[tuple[int, int, bytes]], outcome: int) -> tuple[bytes, list[int]]:
    if packet and not extras and not outcome & _CUT_SHORT:
        return packet, []
    fds = [fd for _, kind, data in extras if kind == socket.SCM_RIGHTS for (fd,) in struct.iter_unpack("i", data)]
    fds += [DROPPED] * bool(outcome & socket.MSG_CTRUNC)
    if packet and not outcome & socket.MSG_TRUNC and len(fds) <= 1 + packet.startswith(LONG):
        return packet, fds
    close(*fds)
    raise InvalidArgument("a packet is too long, or carries too many descriptors") if packet else EOFError


def long_size(memfd: int, limit: int) -> int:
    if (size := sealed_size(memfd)) > limit:
        raise LimitExceeded(f"a message of {format_size(size)} exceeds max_message ({format_size(limit)})")
    return size


def read_long(memfd: int, limit: int) -> bytes:
    return os.pread(memfd, long_size(memfd, limit), 0)


def check_receivable(sock: socket.socket) -> None:
    """Raises OutOfDescriptors if receiving the next packet now would drop its descriptors. It never waits."""
    with suppress(ConnectionResetError):
        if sock.recvmsg(1, 0, _PEEK)[2] & _HAS_DESCRIPTORS:
            descriptors.check_free(4)


def close(*fds: int | None) -> None:
    for fd in fds:
        if fd is not None and fd != DROPPED:
            os.close(fd)
