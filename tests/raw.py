"""A client that speaks the direct channel by hand, to do what the SDK never would."""

import itertools
import os
import select
import socket

from cotile_proto import PROTOCOL
from cotile_proto.errors import from_failure
from cotile_proto.ipc import packets
from cotile_proto.v1.service_pb2 import Reply, Request


def dial(daemon):
    sock = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    sock.connect(f"{daemon.socket}.direct")
    return sock


def receive(sock):
    assert select.select([sock], [], [], 60)[0], "no reply came"
    message, fd = packets.receive(sock)
    return Reply.FromString(message), fd


def hung_up(sock):
    """Reads to the end."""
    try:
        while True:
            packets.close(receive(sock)[1])
    except EOFError:
        return True


class Raw:
    def __init__(self, daemon, **hello):
        self._ids = itertools.count(1)
        self.sockets = [dial(daemon)]
        self.front = self.sockets[0]
        self.welcome = self.ask(self.front, hello={"protocol": PROTOCOL} | hello).welcome

    def send(self, sock, fd=None, **operation):
        packets.send(sock, Request(id=next(self._ids), **operation).SerializeToString(), fd)

    def ask(self, sock, fd=None, **operation):
        """Raises a failure. A socket that the reply carries goes last in `sockets`."""
        self.send(sock, fd, **operation)
        reply, fd = receive(sock)
        while reply.HasField("progress"):
            reply, fd = receive(sock)
        if fd is not None:
            self.sockets.append(packets.adopt(fd))
        if reply.HasField("failure"):
            raise from_failure(reply.failure)
        return reply

    def open(self, place):
        """A new socket to the "front", the "worker" or a "lane"."""
        if place != "front":
            self.ask(self.front, open_tile={})
        if place == "lane":
            self.ask(self.sockets[-1], open_lane={})
        return self.sockets[-1]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for sock in self.sockets:
            sock.close()


def descriptors(pid):
    return len(os.listdir(f"/proc/{pid}/fd"))
