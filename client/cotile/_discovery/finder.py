"""Finds the daemon, and opens a link to it."""

import os
import sys
from contextlib import suppress
from typing import NamedTuple

from cotile._discovery import services
from cotile._discovery.options import ConnectOptions
from cotile._transport.direct.link import DirectLink
from cotile._transport.link import Link, Notices
from cotile._transport.waiting import StoppableWaiter, Waiter, finish
from cotile_proto import PROTOCOL, __version__, batch_jobs, paths, protocol
from cotile_proto.errors import Cancelled, InvalidArgument, PermissionDenied, PolicyError, Timeout, Unavailable
from cotile_proto.ipc import descriptors
from cotile_proto.retry import RetryPolicy
from cotile_proto.v1.service_pb2 import Hello, OpenTile, Request
from cotile_proto.v1.status_pb2 import Advice

_GREETING_SECONDS = 20.0


class Found(NamedTuple):
    """Where a client has found its daemon."""

    address: str
    transport: str
    #: What makes a guest's uploads its own, after a reconnect or a fork too.
    secret: str
    #: Whether the daemon is the user's own, which is started again when it is gone.
    own: bool = False


def _program_name() -> str:
    """The script, or the module of `python -m`. While that module's package is imported, only `orig_argv` has it."""
    name, words = os.path.basename(sys.argv[0] if getattr(sys, "argv", None) else ""), sys.orig_argv
    if name in ("-m", "__main__.py") and "-m" in words[:-1]:
        name = words[words.index("-m") + 1]
    return "python" if name in ("", "-", "-c", "-m") else name.encode(errors="replace").decode()


def _how_to_switch_lts_on(advice: Advice) -> str:
    match advice.started_by:
        case "systemd":
            return f"set `lts = true` in its cotile.toml, then {advice.restart}"
        case "client" | "job":
            return "run `cotile stop`, and then `cotile start --lts` before any client"
    return "restart the daemon with --lts"


class Finder:
    """Opens links to a client's daemon. It searches once, and then keeps to that address and transport."""

    def __init__(self, options: ConnectOptions, found: Found | None = None) -> None:
        self.options = options
        self.found = found or Found(options.address, options.transport, os.urandom(16).hex())

    @property
    def address(self) -> str:
        return self.found.address

    def tile_request(self) -> OpenTile:
        return OpenTile(device=self.options.device, providers=self.options.providers, tile=self.options.tile)

    def retry_policy(self) -> RetryPolicy:
        return RetryPolicy(self.options.reconnect)

    def attach(self, notices: Notices, waiter: Waiter) -> Link:
        with descriptors.explained():
            link = self._reach(notices, waiter) if self.address else self._search(notices, waiter)
        if self.options.lts and not link.welcome.policy.lts:
            link.close()
            raise PolicyError(
                "this client asks for the LTS policy (lts=, COTILE_LTS or ONEAPI_LTS), and the daemon runs "
                f"without it; {_how_to_switch_lts_on(link.welcome.advice)}"
            )
        return link

    def _reach(self, notices: Notices, waiter: Waiter) -> Link:
        try:
            return self._attach(self.address, notices, waiter, own=self.found.own)
        except Unavailable:
            path = self.address.removeprefix("unix:")
            if not (self.found.own and self.options.autostart) or services.start_command(path):
                raise
        return self._start(path, notices, waiter)

    def _search(self, notices: Notices, waiter: Waiter) -> Link:
        own = paths.user_socket()
        if os.path.exists(own):
            paths.make_private_folder(os.path.dirname(own))
            with suppress(Unavailable):
                return self._attach(f"unix:{own}", notices, waiter, own=True)
        if os.path.exists(paths.SYSTEM_SOCKET) or os.path.exists(paths.SYSTEM_CONFIG):
            return self._attach(f"unix:{paths.SYSTEM_SOCKET}", notices, waiter, own=False)
        if advice := services.advice(own):
            raise Unavailable(f"no daemon is running at unix:{own}{advice}")
        if not self.options.autostart:
            raise Unavailable(f"no daemon is running at unix:{own}; run `cotile start`, or set COTILE_ADDRESS")
        return self._start(own, notices, waiter)

    def _start(self, path: str, notices: Notices, waiter: Waiter) -> Link:
        from cotile._discovery import autostart

        def attach() -> Link:
            waiter.check()
            return self._attach(f"unix:{path}", notices, waiter, own=True)

        return autostart.for_client(path, self.options, attach, again=self.found.own)

    def _attach(self, address: str, notices: Notices, waiter: Waiter, *, own: bool) -> Link:
        path, link, transport = address.removeprefix("unix:"), None, self.found.transport
        if path != address:
            try:
                link = self._greet(self._open_direct(path, notices), waiter)
            except Unavailable:
                forwarded = os.path.exists(path) and not os.path.exists(paths.direct_socket(path))
                if own or transport == "direct" or not forwarded:
                    raise
        elif transport == "direct":
            raise InvalidArgument(f"the direct channel needs a unix: address, not {address!r}")
        if link is None or transport == "grpc":
            link = self._attach_grpc(address, notices, waiter, link)
        self.found = self.found._replace(address=address, transport=link.transport, own=own)
        return link

    def _open_direct(self, path: str, notices: Notices) -> Link:
        try:
            return DirectLink(path, notices)
        except Unavailable as error:
            raise Unavailable(f"{error}{services.advice(path)}") from None
        except PermissionDenied as error:
            raise PermissionDenied(f"{error}{services.how_to_join(path)}") from None

    def _attach_grpc(self, address: str, notices: Notices, waiter: Waiter, proof: Link | None) -> Link:
        """Opens a gRPC link. `proof` is a direct link, which lends the new one its identity and is then closed."""
        from cotile._transport.grpc.link import Credentials, GrpcLink

        options = self.options
        credentials = Credentials(options.token, options.ca, options.client_cert, options.client_key)
        try:
            return self._greet(GrpcLink(address, credentials, notices, proof.welcome.key if proof else ""), waiter)
        finally:
            if proof:
                proof.close()

    def _greet(self, link: Link, waiter: Waiter) -> Link:
        hello = Hello(protocol=PROTOCOL, version=__version__, secret=self.found.secret, name=_program_name())
        hello.MergeFrom(Hello(job=batch_jobs.job_of(os.environ), rank=batch_jobs.rank_of(os.environ)))
        try:
            greeting = StoppableWaiter(lambda: waiter.left() == 0, _GREETING_SECONDS)
            link.welcome = finish(link.calls.start(Request(hello=hello)).result(greeting)).welcome
            protocol.check_daemon(link.welcome)
        except BaseException as error:
            link.close()
            if isinstance(error, Timeout | Cancelled):
                waiter.check()
                raise Unavailable(f"the daemon did not greet this client within {_GREETING_SECONDS:g} s") from None
            raise
        link.calls.max_message = link.welcome.max_message_bytes
        return link
