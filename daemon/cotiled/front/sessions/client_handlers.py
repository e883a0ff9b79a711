"""The handlers of an administrator's requests about the clients. Each has the name of its field in `Request`."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass

from cotile_proto.errors import InvalidArgument, NotFound, PermissionDenied, to_failure
from cotile_proto.v1.service_pb2 import DisconnectRequest, DrainRequest, Reply
from cotiled.config.settings import LiveSettings
from cotiled.front.lifecycle import Lifecycle
from cotiled.front.sessions.session import Session, Sessions
from cotiled.front.tasks import Progress, spawn
from cotiled.logs import log

_ENDED = Reply(failure=to_failure(PermissionDenied("an administrator has disconnected this client")))
#: How long a client that does not read may hold up its own end.
_NOTICE_SECONDS = 1.0


@dataclass
class ClientHandlers:
    _settings: LiveSettings
    _lifecycle: Lifecycle
    _sessions: Sessions

    async def disconnect(self, session: Session, request: DisconnectRequest, _: Progress) -> Reply:
        session.identity.require_administrator(self._settings.now, "disconnecting a client")
        target = next((each for each in self._sessions.all() if each.id == request.client), None)
        if target is None:
            raise NotFound(f"there is no client {request.client}; `cotile status` shows each one's ID")
        if target.hang_up is None:
            raise InvalidArgument(
                f"client {target.id} makes single calls, and has no connection that could be ended; "
                "it goes by itself once its calls pause for some seconds"
            )
        log.warning("an administrator disconnected a client", target=target.log_fields())
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.shield(spawn(target.notify(_ENDED))), _NOTICE_SECONDS)
        target.hang_up()
        return Reply()

    async def drain(self, session: Session, request: DrainRequest, _: Progress) -> Reply:
        session.identity.require_administrator(self._settings.now, "draining the daemon")
        if not self._lifecycle.draining.is_set():
            self._lifecycle.draining.set()
            log.info("draining", clients=self._sessions.count_admitted())
            spawn(self._stop_when_drained())
        return Reply()

    async def _stop_when_drained(self) -> None:
        while self._sessions.count_admitted():
            await asyncio.sleep(0.1)
        self._lifecycle.stopping.set()
