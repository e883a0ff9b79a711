"""The HTTP server: where it listens, its TLS, and its connections."""

import asyncio
import logging
import ssl

from aiohttp import web

from cotile_proto.errors import InvalidArgument, LimitExceeded
from cotile_proto.ipc import descriptors
from cotiled.config.settings import LiveSettings, Settings
from cotiled.front.kserve.adapter import Adapter
from cotiled.front.kserve.http.routes import Routes, error_response
from cotiled.front.server.auth import Authenticator
from cotiled.logs import log

#: How long a connection may go without a request, and how long its TLS handshake may take.
_IDLE, _HANDSHAKE = 120.0, 10.0
#: How long a connection past the limit has to ask, and be told so.
_SURPLUS = 2.0
_LAST_ANSWERS = 2.0
_BACKLOG = 1024


class _LibraryLog(logging.Logger):
    """Passes on what aiohttp logs. That is about malformed requests, which are their senders' business."""

    def handle(self, record: logging.LogRecord) -> None:
        log.debug("an HTTP connection failed", error=str(record.exc_info[1]) if record.exc_info else record.msg)


class HttpServer(web.Server):
    def __init__(self, settings: LiveSettings, auth: Authenticator, adapter: Adapter) -> None:
        super().__init__(
            self._serve,
            handler_cancellation=True,
            auto_decompress=False,  # aiohttp would do it on the event loop.
            keepalive_timeout=_IDLE,
            access_log=None,
            logger=_LibraryLog("aiohttp"),
        )
        self._settings, self._routes = settings, Routes(settings.now, auth, adapter)
        self._draining = adapter.draining
        #: Each connection, and whether it was made during a drain.
        self._admitted: dict[web.RequestHandler, bool] = {}
        self._surplus: dict[web.RequestHandler, LimitExceeded] = {}

    async def listen(self) -> None:
        settings = self._settings.now
        host, _, port = settings.http_listen.rpartition(":")
        tls, create_server = _tls(settings), asyncio.get_running_loop().create_server
        handshake = _HANDSHAKE if tls else None
        try:
            self._listener = await create_server(
                self, host.strip("[]"), int(port), backlog=_BACKLOG, ssl=tls, ssl_handshake_timeout=handshake
            )
        except OSError as error:
            why = (error.strerror or "").rpartition(": ")[2].lower()
            raise InvalidArgument(f"http_listen: cannot listen on {settings.http_listen}: {why}") from None
        log.info("listening on HTTP", host=host, port=self._listener.sockets[0].getsockname()[1], tls=bool(tls))

    async def stop(self) -> None:
        """Gives the callers a moment to read the answers to the last runs."""
        self._listener.close()
        self.pre_shutdown()
        await self.shutdown(_LAST_ANSWERS)

    def connection_made(self, handler: web.RequestHandler, transport: asyncio.Transport) -> None:
        super().connection_made(handler, transport)
        try:
            for name in ("max_connections", "max_user_connections"):
                if len(self._admitted) >= (limit := getattr(self._settings.now, name)):
                    raise LimitExceeded(f"HTTP is at {name} ({limit}); close some, or raise the limit")
            descriptors.check_room(newcomer=True)
        except LimitExceeded as error:
            self._surplus[handler] = error
            asyncio.get_running_loop().call_later(_SURPLUS, transport.abort)
        else:
            self._admitted[handler] = self._draining.is_set()

    def connection_lost(self, handler: web.RequestHandler, exc: BaseException | None = None) -> None:
        super().connection_lost(handler, exc)
        self._admitted.pop(handler, None)
        self._surplus.pop(handler, None)

    async def _serve(self, request: web.BaseRequest) -> web.StreamResponse:
        if error := self._surplus.get(request.protocol):
            (response := error_response(error)).force_close()
            return response
        return await self._routes.serve(request, late=self._admitted.get(request.protocol, False))


def _tls(settings: Settings) -> ssl.SSLContext | None:
    if not settings.tls_cert:
        return None
    context, names = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), "tls_cert or tls_key"
    try:
        context.load_cert_chain(settings.tls_cert, settings.tls_key, password="")  # Or OpenSSL would prompt.
        if settings.tls_client_ca:
            names, context.verify_mode = "tls_client_ca", ssl.CERT_REQUIRED
            context.load_verify_locations(settings.tls_client_ca)
    except OSError as error:
        why = "the certificate or key is bad" if isinstance(error, ssl.SSLError) else error.strerror
        raise InvalidArgument(f"http_listen: {names} cannot be used: {why}") from None
    return context
