"""Tells a lost worker's clients whose kernels it was running.

A client learns of a loss when its socket to the worker ends. So the front holds the worker's end too, and writes its
notice there first.
"""

import os
import socket
from contextlib import suppress

from cotile_proto.errors import DeviceLost, to_failure
from cotile_proto.ipc import packets
from cotile_proto.text import listed
from cotile_proto.v1.service_pb2 import Reply
from cotiled import running_kernels


class CrashReport:
    """For one process of a worker that runs kernels."""

    def __init__(self) -> None:
        self.memfd = packets.new_memfd()
        os.ftruncate(self.memfd, running_kernels.SIZE)
        self._sockets: dict[int, socket.socket] = {}

    def hold(self, client: int, workers_end: socket.socket) -> None:
        self.drop(client)
        with suppress(OSError):  # With no descriptor to spare, the client gets the plain message.
            self._sockets[client] = workers_end.dup()

    def drop(self, client: int) -> None:
        """Lets go of a socket whose worker lives on."""
        if sock := self._sockets.pop(client, None):
            sock.close()

    def running(self) -> dict[int, list[str]]:
        return running_kernels.read(self.memfd)

    def tell(self, how: str, running: dict[int, list[str]]) -> None:
        """No client learns the names of another's kernels."""
        for client, sock in self._sockets.items() if running else ():
            if client not in running:
                cause = "while it ran another client's kernel, and none of this client's"
            else:
                cause = f"while it ran this client's kernel{'s' * (len(running[client]) > 1)} {listed(running[client])}"
                cause += ", beside another client's" * (len(running) > 1)
            lost = DeviceLost(f"{how} {cause}; what lived on the device is gone, and the next call gets a new worker")
            with suppress(OSError):
                packets.send(sock, Reply(failure=to_failure(lost)).SerializeToString(), None, packets.NO_WAIT)

    def close(self) -> None:
        for sock in self._sockets.values():
            with sock, suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)
                while sock.recv(1, socket.MSG_DONTWAIT):  # To close it with requests unread would void the notice.
                    pass
        os.close(self.memfd)
