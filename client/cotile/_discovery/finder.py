"""Finds the daemon, and opens a link to it."""

import os
import sys
from contextlib import suppress

from cotile._discovery.options import ConnectOptions
from cotile._transport.calls import Deadline
from cotile._transport.direct.socket import DirectLink
from cotile._transport.link import Link, Notices
from cotile_proto import PROTOCOL, __version__, paths
from cotile_proto.errors import InvalidArgument, Timeout, Unavailable
from cotile_proto.v1.service_pb2 import Hello, Request

_GREETING_SECONDS = 20.0


class Finder:
    """It looks once. From then on it goes only where it first found a daemon, and by the same road."""

    def __init__(self, target: ConnectOptions) -> None:
        self._target = target
        self.address, self._transport = target.address, target.transport
        #: The daemon is the user's own, which is started again when it is gone.
        self._own = False
        #: What makes a guest's uploads its own, after a reconnect or a fork too.
        self._secret = os.urandom(16).hex()

    def attach(self, notices: Notices) -> Link:
        if not self.address:
            return self._search(notices)
        try:
            return self._attach(self.address, notices)
        except Unavailable:
            if not (self._own and self._target.autostart):
                raise
        return self._start(self.address.removeprefix("unix:"), notices)

    def _search(self, notices: Notices) -> Link:
        own = paths.user_socket()
        if os.path.exists(own):
            paths.make_private_folder(os.path.dirname(own))
            with suppress(Unavailable):
                return self._attach_own(own, notices)
        if os.path.exists(paths.SYSTEM_SOCKET) or os.path.exists(paths.SYSTEM_CONFIG):
            try:
                return self._attach(f"unix:{paths.SYSTEM_SOCKET}", notices)
            except Unavailable as error:
                raise Unavailable(f"{error}; this host has a system daemon: `systemctl start cotiled`") from None
        if not self._target.autostart:
            raise Unavailable(f"no daemon is running at unix:{own}; start `cotiled`, or set COTILE_ADDRESS")
        return self._start(own, notices)

    def _start(self, path: str, notices: Notices) -> Link:
        from cotile._discovery import autostart

        return autostart.start(path, self._target, lambda: self._attach_own(path, notices))

    def _attach_own(self, path: str, notices: Notices) -> Link:
        link = self._attach(f"unix:{path}", notices, surely_local=True)
        self._own = True
        return link

    def _attach(self, address: str, notices: Notices, *, surely_local: bool = False) -> Link:
        path, link = address.removeprefix("unix:"), None
        if path != address:
            try:
                link = self._greet(DirectLink(path, notices))
            except Unavailable:
                # A forwarded socket has no direct one beside it.
                alone = os.path.exists(path) and not os.path.exists(paths.direct_socket(path))
                if surely_local or self._own or self._transport == "direct" or not alone:
                    raise
        elif self._transport == "direct":
            raise InvalidArgument(f"the direct channel needs a unix: address, not {address!r}")
        if link is None or self._transport == "grpc":
            from cotile._transport.grpc.link import GrpcLink

            proof = link
            try:
                link = self._greet(GrpcLink(address, self._target, notices, proof.welcome.key if proof else ""))
            finally:
                if proof:
                    proof.close()
        self.address, self._transport = address, link.transport
        return link

    def _greet(self, link: Link) -> Link:
        name = os.path.basename(sys.argv[0] if getattr(sys, "argv", None) else "").encode(errors="replace").decode()
        hello = Hello(protocol=PROTOCOL, version=__version__, secret=self._secret)
        hello.name = "python" if name in ("", "-", "-c", "-m") else name
        try:
            link.welcome = link.calls.call(Request(hello=hello), None, Deadline(_GREETING_SECONDS)).welcome
        except BaseException as error:
            link.close()
            if isinstance(error, Timeout):
                raise Unavailable(f"the daemon did not greet this client within {_GREETING_SECONDS:g} s") from None
            raise
        link.calls.max_message = link.welcome.max_message_bytes
        return link
