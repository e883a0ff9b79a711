"""Who is connected, and what each holds."""

import itertools
import secrets
import time
from collections.abc import Awaitable, Callable

from cotile_proto.errors import LimitExceeded, Unavailable
from cotile_proto.ipc import descriptors
from cotile_proto.v1.internal_pb2 import Admit
from cotile_proto.v1.service_pb2 import Hello, Reply
from cotiled.config.settings import LiveSettings
from cotiled.front.identity import Identity
from cotiled.front.lifecycle import Lifecycle
from cotiled.front.models.handles import HandleLoader, HandleTable
from cotiled.front.sessions.uploads import Uploads
from cotiled.front.supervisor.placement import Placement
from cotiled.front.tasks import spawn
from cotiled.logs import log

#: Sends the client a reply.
Send = Callable[[Reply], Awaitable[None]]

#: The transports on which a session may only look on. On the others, opening one is asking for work.
_WITH_ONLOOKERS = ("direct", "grpc")
#: How many administrators may look on while the daemon has no room for another client.
_RESERVE = 8


async def discard(reply: Reply) -> None:
    """The `Send` of a session that has no way back to its client."""


class Session:
    """One client, from its first request until it leaves."""

    def __init__(self, session_id: int, identity: Identity, transport: str, handles: HandleTable, send: Send) -> None:
        self.id, self.identity, self.transport, self.handles = session_id, identity, transport, handles
        self.attachment = handles.client
        self.key = secrets.token_urlsafe(24)
        self.name, self.owner = "", identity.owner(self.key)
        self.greeted = False
        #: The batch job and the rank that the client says it has.
        self.job = ""
        self.rank: int | None = None
        #: Whether it has asked for work. Until then it only looks on, as `cotile top` does, and holds up no drain.
        self.admitted = False
        #: Whether it is an administrator's that came when there was no room. It gets no work until there is.
        self.in_reserve = False
        self._send = send
        #: Ends the client's connection, if it has one.
        self.hang_up: Callable[[], object] | None = None
        self.uploads = Uploads()

    def greet(self, hello: Hello) -> None:
        self.greeted, self.name = True, hello.name[:64]
        self.attachment.admit.protocol = hello.protocol
        self.job, self.rank = hello.job[:32], hello.rank if hello.HasField("rank") else None
        if len(hello.secret) >= 16:
            self.owner = self.identity.owner(hello.secret)

    async def notify(self, notice: Reply) -> None:
        await self._send(notice)

    def log_fields(self) -> dict[str, object]:
        """Who the client is, for the log."""
        fields = {"client": self.id, "client_pid": self.identity.pid, "user": self.identity.user}
        return {
            **fields,
            **({"job": self.job} if self.job else {}),
            **({} if self.rank is None else {"rank": self.rank}),
        }


class Sessions:
    def __init__(
        self, settings: LiveSettings, lifecycle: Lifecycle, placement: Placement, loader: HandleLoader
    ) -> None:
        self._settings, self._lifecycle, self._placement, self._loader = settings, lifecycle, placement, loader
        self._ids = itertools.count(1)
        self.by_key: dict[str, Session] = {}
        self.last_came = 0.0

    def all(self) -> list[Session]:
        return list(self.by_key.values())

    def open(self, identity: Identity, transport: str, send: Send = discard) -> Session:
        in_reserve = False
        try:
            self._check_room(identity)
        except LimitExceeded:
            in_reserve = transport in _WITH_ONLOOKERS and identity.is_administrator(self._settings.now)
            if not in_reserve or sum(session.in_reserve for session in self.by_key.values()) >= _RESERVE:
                raise
            descriptors.check_room()
        if transport not in _WITH_ONLOOKERS:
            self._refuse_if_draining()

        admit = Admit(client=next(self._ids), user=identity.user, relayed=transport == "grpc")
        attachment = self._placement.attach(admit)
        handles = HandleTable(attachment, self._loader, self._settings, lambda notice: spawn(session.notify(notice)))
        session: Session = Session(admit.client, identity, transport, handles, send)
        session.admitted, session.in_reserve = transport not in _WITH_ONLOOKERS, in_reserve
        self.by_key[session.key], self.last_came = session, time.monotonic()
        return session

    def admit(self, session: Session) -> None:
        """Makes a client of an onlooker that asks for work."""
        if not session.admitted:
            self._refuse_if_draining()
            if session.in_reserve:
                self._check_room(session.identity)
            session.admitted, session.in_reserve = True, False
            if session.greeted:  # A single gRPC call is not worth a line.
                log.info("a client began work", name=session.name, **session.log_fields())

    def _check_room(self, identity: Identity) -> None:
        users = [session.identity.user for session in self.by_key.values() if not session.in_reserve]
        for name, count in (("max_connections", len(users)), ("max_user_connections", users.count(identity.user))):
            if count >= (limit := getattr(self._settings.now, name)):
                raise LimitExceeded(f"the daemon is at {name} ({limit}); close some, or raise the limit")
        descriptors.check_room(newcomer=True)

    def _refuse_if_draining(self) -> None:
        if self._lifecycle.draining.is_set():
            raise Unavailable("the daemon is draining, and takes no new clients")

    def count_admitted(self) -> int:
        return sum(session.admitted for session in self.by_key.values())

    def close(self, session: Session) -> None:
        """Gives back all that the session held."""
        del self.by_key[session.key]
        self._placement.detach(session.attachment)
        session.handles.close()
        session.uploads.close()
