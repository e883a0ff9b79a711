"""The front's one entry for clients' requests, by whichever transport they came."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import structlog

from cotile_proto import PROTOCOL, __version__
from cotile_proto.errors import Error, Unsupported
from cotile_proto.ipc import descriptors
from cotile_proto.v1.service_pb2 import Reply, Request
from cotiled.front.lifecycle import Lifecycle
from cotiled.front.models.registry import Registry
from cotiled.front.sessions.client_handlers import ClientHandlers
from cotiled.front.sessions.daemon_handlers import DaemonHandlers
from cotiled.front.sessions.model_handlers import ModelHandlers
from cotiled.front.sessions.session import Session, Sessions
from cotiled.front.supervisor.placement import Placement
from cotiled.front.tasks import Progress, Requester, requester
from cotiled.logs import log

#: What a daemon still does while it stops.
_WHILE_STOPPING = ("status", "release", "stop", "drain", "disconnect", "fetch")
#: What anybody may still ask of a daemon that drains.
_LOOKING_ON = ("hello", "status", "devices", "policy", "cache", "reload", "trace", "stop", "drain", "disconnect")


@dataclass
class Handlers:
    _lifecycle: Lifecycle
    _sessions: Sessions
    _clients: ClientHandlers
    _placement: Placement
    _registry: Registry
    _models: ModelHandlers
    _daemon: DaemonHandlers

    async def handle(self, session: Session, request: Request, progress: Progress) -> Reply:
        """Carries out any operation of the front's but OpenTile."""
        name = request.WhichOneof("operation") or ""
        groups = self._models, self._daemon, self._clients
        method = next((getattr(group, name) for group in groups if hasattr(group, name)), None)
        if method is None:
            raise Unsupported(
                f"the front (cotile {__version__}, protocol {PROTOCOL}) has no such operation; "
                "the daemon may be older than the client"
            )
        if name not in _WHILE_STOPPING:
            self._lifecycle.check_running()
        if name not in _LOOKING_ON:
            self._sessions.admit(session)
        with self._lifecycle.working(), _logged(session, request.id, name):
            requester.set(Requester(session.identity.user, session.id))
            reply: Reply = await method(session, getattr(request, name), progress)
        return reply

    async def open_tile(self, session: Session, request: Request) -> tuple[Reply, socket.socket]:
        """Returns the reply, and the client's end of a new socket to its worker."""
        wanted = request.open_tile
        self._sessions.admit(session)
        with self._lifecycle.working(), _logged(session, request.id, "open_tile"):
            self._lifecycle.check_running()
            if wanted.model and not (wanted.device or session.attachment.worker):
                named = await self._registry.get(wanted.model)
                wanted.device = named.device if wanted.HasField("tile") else named.instance.worker.device.name
            descriptors.check_room()
            opened, sock = await self._placement.admit(session.attachment, wanted)
        return Reply(id=request.id, tile=opened), sock


@contextmanager
def _logged(session: Session, request: int, operation: str) -> Iterator[None]:
    """Makes the log events within it carry the client and the request, and logs a failure."""
    with structlog.contextvars.bound_contextvars(**session.log_fields(), request=request):
        try:
            with descriptors.explained():
                yield
        except Error as error:
            if operation != "release":  # The SDK gives back even a handle whose load failed.
                log.info("a request was refused", operation=operation, error=type(error).__name__)
            raise
        except Exception as error:
            log.error("a request met an internal error", operation=operation, exc_info=error)
            raise
