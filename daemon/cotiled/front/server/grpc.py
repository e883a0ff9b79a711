"""The gRPC server: its services, and where it listens."""

import asyncio
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import grpc
from grpc_reflection.v1alpha import reflection

from cotile_proto.errors import InvalidArgument
from cotiled.config.settings import Settings
from cotiled.front.server import health
from cotiled.front.tasks import spawn
from cotiled.logs import log


class Service(Protocol):
    name: str

    def handler(self) -> grpc.GenericRpcHandler: ...

    async def ready(self) -> None:
        """Returns when a balancer may send it calls."""

    def close(self) -> None:
        """Takes no more requests."""

    async def end_streams(self) -> None: ...


_OPTIONS = [
    ("grpc.max_send_message_length", -1),
    ("grpc.so_reuseport", 0),  # Or a second daemon would silently share the port.
    # A host that vanished gives no end-of-file, and its clients would hold their memory for ever.
    ("grpc.keepalive_time_ms", 120_000),
    ("grpc.keepalive_timeout_ms", 600_000),
    ("grpc.http2.ping_timeout_ms", 600_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
]


class GrpcServer:
    def __init__(self, settings: Settings, services: Sequence[Service]) -> None:
        self._settings, self._services = settings, services
        self._health = health.Health(service.name for service in services)
        #: A server that has started takes no further socket, so there is one for each time that we have listened.
        self._servers: list[grpc.aio.Server] = []

    async def listen(self, path: str) -> None:
        """Listens on a Unix socket, and the first time on TCP too, if that is asked for."""
        server = grpc.aio.server(
            handlers=[*(service.handler() for service in self._services), self._health.handler()],
            options=[("grpc.max_receive_message_length", self._settings.max_message), *_OPTIONS],
        )
        names = [*(service.name for service in self._services), health.SERVICE.full_name, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, server)
        try:
            server.add_insecure_port("unix:" + path.replace("%", "%25"))  # gRPC decodes it as a URI.
        except RuntimeError:
            raise InvalidArgument(f"socket: cannot listen on {self._settings.socket}") from None
        if not self._servers:
            if self._settings.listen:
                _listen_on_tcp(server, self._settings)
            self._health.serve("")
            for service in self._services:
                spawn(self._announce(service))
        self._servers.append(server)
        await server.start()

    async def stop(self, grace: float) -> None:
        await asyncio.gather(*(server.stop(grace) for server in self._servers))

    async def _announce(self, service: Service) -> None:
        await service.ready()
        self._health.serve(service.name)

    async def report_not_serving(self, when: asyncio.Event) -> None:
        await when.wait()
        self._health.stop()

    async def give_notice(self, seconds: float) -> None:
        """Reports NOT_SERVING, and serves on until the balancers have had this long to see that."""
        self._health.stop()
        try:
            await asyncio.sleep(seconds)
        finally:
            for service in self._services:
                service.close()
        await asyncio.sleep(0)  # What a stream has just read begins, and so counts as in flight.

    async def end_streams(self) -> None:
        for service in self._services:
            await service.end_streams()


def _listen_on_tcp(server: grpc.aio.Server, settings: Settings) -> None:
    try:
        if settings.tls_cert:
            port = server.add_secure_port(settings.listen, _credentials(settings))
        else:
            port = server.add_insecure_port(settings.listen)
    except RuntimeError:
        reasons = "the port is taken, the address is not this host's"
        reasons += ", or the certificate or key is bad" * bool(settings.tls_cert)
        raise InvalidArgument(f"listen: cannot listen on {settings.listen}: {reasons}") from None
    log.info("listening on TCP", host=settings.listen.rpartition(":")[0], port=port, tls=bool(settings.tls_cert))


def _credentials(settings: Settings) -> grpc.ServerCredentials:
    def read(name: str) -> bytes:
        try:
            return Path(getattr(settings, name)).read_bytes().removeprefix(b"\xef\xbb\xbf")
        except OSError as error:
            raise InvalidArgument(f"{name}: {error.filename}: {error.strerror}") from None

    authority = read("tls_client_ca") if settings.tls_client_ca else None
    return grpc.ssl_server_credentials([(read("tls_key"), read("tls_cert"))], authority, bool(authority))
