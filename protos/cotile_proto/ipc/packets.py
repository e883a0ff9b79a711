"""Messages on a SOCK_SEQPACKET socket: the direct channel, and the daemon's own links.

    a short message    [ protobuf ]   + perhaps one descriptor
    a long message     [ 00 ]         + a sealed memfd that holds the protobuf, + perhaps one descriptor

No protobuf begins with a zero byte. A packet goes whole or not at all, so senders need no lock, and an
interrupted send leaves the socket usable.
"""

import fcntl
import mmap
import os
import socket
import struct
from collections.abc import Iterable
from typing import Any

from cotile_proto.errors import InvalidArgument, LimitExceeded
from cotile_proto.text import format_size

LONGEST_PACKET = 64 << 10
#: The longest message that protobuf reads.
NO_LIMIT = 2**31 - 1
#: Of each tensor in a memfd.
ALIGNMENT = 64
_LONG = b"\0"
_DESCRIPTOR_ROOM = socket.CMSG_LEN(2 * 4)
_RECEIVE_FLAGS = int(socket.MSG_CMSG_CLOEXEC)
_CUT_SHORT = int(socket.MSG_TRUNC | socket.MSG_CTRUNC)
NO_WAIT = int(socket.MSG_DONTWAIT)
NO_SIGNAL = int(socket.MSG_NOSIGNAL)


def pair() -> tuple[socket.socket, socket.socket]:
    one, other = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    one.settimeout(None)  # The program may have set a default.
    other.settimeout(None)
    return one, other


def adopt(fd: int) -> socket.socket:
    """The socket that a received descriptor is."""
    sock = socket.socket(fileno=fd)
    sock.settimeout(None)
    return sock


def aligned(offset: int) -> int:
    return -(-offset // ALIGNMENT) * ALIGNMENT


def new_memfd() -> int:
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
    try:
        safe = fcntl.fcntl(fd, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK
    except OSError:
        safe = 0
    if not safe or os.fstatvfs(fd).f_bsize != mmap.PAGESIZE:
        raise InvalidArgument("shared memory must be an ordinary memfd that is sealed against shrinking")
    return os.fstat(fd).st_size


def send(sock: socket.socket, message: bytes, fd: int | None = None, flags: int = 0) -> None:
    """Sends a message, with a descriptor that the caller keeps."""
    if fd is None and len(message) <= LONGEST_PACKET:
        sock.send(message, flags | NO_SIGNAL)
        return
    own = [sealed(len(message), [(0, message)])] if len(message) > LONGEST_PACKET else []
    fds = own if fd is None else [*own, fd]
    try:
        rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack(f"{len(fds)}i", *fds))
        sock.sendmsg([_LONG if own else message], [rights], flags | NO_SIGNAL)
    finally:
        close(*own)


def new_buffer() -> mmap.mmap:
    """Memory that one reader at a time can receive into. Only the pages that it uses take space."""
    return mmap.mmap(-1, LONGEST_PACKET, mmap.MAP_PRIVATE)


def receive(
    sock: socket.socket, limit: int = NO_LIMIT, flags: int = 0, buffer: mmap.mmap | None = None
) -> tuple[bytes, int | None]:
    """Returns the next message, and its descriptor, which the caller must close. Raises EOFError at the end.

    A `buffer` from `new_buffer` saves an allocation.
    """
    try:
        if buffer is None:
            message, extras, outcome, _ = sock.recvmsg(LONGEST_PACKET, _DESCRIPTOR_ROOM, flags | _RECEIVE_FLAGS)
        else:
            size, extras, outcome, _ = sock.recvmsg_into((buffer,), _DESCRIPTOR_ROOM, flags | _RECEIVE_FLAGS)
            message = buffer[:size]
    except ConnectionResetError:
        # The peer left with messages unread. The kernel says so once, before those that it had sent.
        return receive(sock, limit, flags, buffer)
    if message and not extras and not outcome & _CUT_SHORT:
        return message, None
    fds = [fd for _, kind, data in extras if kind == socket.SCM_RIGHTS for (fd,) in struct.iter_unpack("i", data)]
    try:
        if not message:
            raise EOFError
        if outcome & _CUT_SHORT or len(fds) > 1 + (message == _LONG):
            raise InvalidArgument("a packet is too long, or carries descriptors that cannot be taken")
        if message == _LONG and fds:
            if (size := sealed_size(fds[0])) > limit:
                raise LimitExceeded(f"a message of {format_size(size)} exceeds max_message ({format_size(limit)})")
            message = os.pread(fds[0], size, 0)
            os.close(fds.pop(0))
    except BaseException:
        close(*fds)
        raise
    return message, fds[0] if fds else None


def close(*fds: int | None) -> None:
    for fd in fds:
        if fd is not None:
            os.close(fd)
