"""A link on the direct transport: one socket to the front, and one to the worker."""

import socket

from cotile._transport.calls import Calls
from cotile._transport.direct.socket import PacketSocket
from cotile._transport.direct.worker import DirectWorker
from cotile._transport.link import DAEMON_GONE, Link, Notices
from cotile._transport.waiting import Waiter
from cotile._transport.worker import WORKER_GONE
from cotile_proto import paths
from cotile_proto.errors import DeviceLost, PermissionDenied, Unavailable
from cotile_proto.v1.service_pb2 import OpenTile, Reply, Request, TileOpened


class DirectLink(Link):
    transport = "direct"
    worker: DirectWorker | None

    def __init__(self, path: str, notices: Notices) -> None:
        super().__init__(notices)
        sock = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        try:
            sock.settimeout(None)
            sock.connect(paths.direct_socket(path))
        except OSError as error:
            sock.close()
            if isinstance(error, PermissionError):
                raise PermissionDenied(f"this user may not use the socket {path}; join its group") from None
            raise Unavailable(f"no daemon answers at unix:{path} ({error.strerror or error})") from None
        self._sockets = [front := PacketSocket(sock)]
        self.calls = Calls(front, self._ids)

        def ended() -> None:
            self._lose(Unavailable(DAEMON_GONE))
            self._hang_up(forked=False)

        self._read_on_thread(lambda: front.read(self.calls, notices, ended))

    async def open_tile(self, request: OpenTile, waiter: Waiter) -> TileOpened:
        pending = self.calls.start(Request(open_tile=request), takes_socket=True)
        opened = (await pending.result(waiter)).tile
        sock = PacketSocket(pending.payload, with_id=self.welcome.protocol >= 2)
        for earlier in self._sockets[1:]:
            earlier.hang_up(forked=False)
        self._sockets[1:] = [sock]
        worker = self.worker = DirectWorker(sock, self._ids, opened.device, self.welcome)

        def ended() -> None:
            worker.calls.fail(DeviceLost(WORKER_GONE))
            worker.close()

        def notice(reply: Reply) -> None:
            if reply.reclaimed or reply.idle:
                worker.give_up_arenas(reply)
            else:
                self._notices(reply)

        self._read_on_thread(lambda: sock.read(worker.calls, notice, ended))
        return opened

    def _hang_up(self, *, forked: bool) -> None:
        for sock in self._sockets:
            sock.hang_up(forked=forked)
        if forked and self.worker:
            self.worker.disown()
