"""Keeps a session on each caller's behalf while it keeps calling, since the protocol has none."""

import asyncio
import itertools
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from cotile_proto.errors import DeviceLost, Error, LimitExceeded, from_failure
from cotile_proto.retry import RetryPolicy
from cotile_proto.text import format_size
from cotile_proto.v1.service_pb2 import Hello, OpenTile
from cotiled import host
from cotiled.config.settings import LiveSettings
from cotiled.front.identity import Identity
from cotiled.front.kserve.connection import WorkerConnection
from cotiled.front.kserve.tensors import Answer, Inference
from cotiled.front.models.following import NamedModel
from cotiled.front.models.registry import Registry
from cotiled.front.sessions.session import Session, Sessions
from cotiled.front.supervisor.placement import Placement
from cotiled.front.supervisor.worker import Worker
from cotiled.front.tasks import spawn


class Sender(NamedTuple):
    """Where a request came from. A Unix socket tells no two hosts apart, and gives the host "local"."""

    identity: Identity
    host: str


_Key = tuple[Sender, Worker]

#: A caller's session is closed after one to two of these without a request.
_IDLE = 3.0


class Caller:
    """One caller on one tile."""

    def __init__(self, session: Session, settings: LiveSettings, placement: Placement, registry: Registry) -> None:
        self.session, self._settings, self._placement, self._registry = session, settings, placement, registry
        self._connection: WorkerConnection | None = None
        self._preparing = asyncio.Lock()
        #: The handle for each name, and the models that those stand for on the present connection.
        self._handles: dict[str, int] = {}
        self._opened: dict[str, NamedModel] = {}
        self._tickets = itertools.count(1)
        self._faults: dict[int, Error] = {}
        #: The unfinished requests for each name, and the number and size of them all.
        self._users: Counter[str] = Counter()
        self._count = self._bytes = 0
        self._used = True

    async def run(self, named: NamedModel, inference: Inference) -> Answer:
        self._check_room(inference.size)
        self._users[name := named.request.name] += 1
        self._count, self._bytes, self._used = self._count + 1, self._bytes + inference.size, True
        try:
            return await self._run(named, inference)
        finally:
            self._users[name] -= 1
            self._count, self._bytes = self._count - 1, self._bytes - inference.size

    async def _run(self, named: NamedModel, inference: Inference) -> Answer:
        """After a worker crash, retries in isolation. Fails if that retry crashes it too."""
        name, run, policy = named.request.name, inference.request.run, None
        while True:
            try:
                connection = self._connection
                if policy or not (connection and connection.open and self._opened.get(name) is named):
                    connection = await self._prepare(named, run.submission.ticket)
                if fault := self._faults.pop(run.submission.ticket, None):
                    break
                if policy:
                    run.submission.ticket, run.submission.retries = next(self._tickets), run.submission.retries + 1
                run.model = self._handles[name]
                return await connection.run(inference)
            except DeviceLost as loss:
                policy = policy or RetryPolicy()
                await asyncio.sleep(policy.delay_after(loss, time.monotonic()))
        raise fault

    def _check_room(self, size: int) -> None:
        """Refuses a caller that has too much waiting in the front's memory, which the worker's limits do not see."""
        settings = self._settings.now
        if self._count >= settings.max_user_queued:
            raise LimitExceeded(f"this caller has {self._count} unfinished requests, which is max_user_queued")
        if self._bytes + size > settings.max_client_memory:
            most = format_size(settings.max_client_memory)
            raise LimitExceeded(f"this caller's unfinished requests would take more than max_client_memory ({most})")

    async def _prepare(self, named: NamedModel, ticket: int) -> WorkerConnection:
        """Connects to the present worker, and gives the name a handle there unless the ticket has a fault."""
        name, attachment = named.request.name, self.session.attachment
        async with self._preparing:
            if not (self._connection and self._connection.open and attachment.process):
                self.disconnect()
                opened, sock = await self._placement.admit(attachment, OpenTile())
                self._connection = WorkerConnection(sock, self._settings.now)
                self._opened.clear()
                if opened.HasField("verdict"):
                    self._faults[opened.culprit] = from_failure(opened.verdict)
            latest = self._registry.all.get(name, named)
            if latest.instance.worker is attachment.worker:  # A request that waited must not undo a replacement.
                named = latest
            if self._opened.get(name) is not named and ticket not in self._faults:
                # This session ends when its caller pauses, which must not start a random sequence again.
                handles, number = self.session.handles, self._handles.get(name, 0)
                loaded = await self._registry.followers.set_handle(handles, number, named, own_state=False)
                self._handles[name], self._opened[name] = loaded.handle, named
            return self._connection

    def tidy(self) -> bool:
        """Lets go of the names that have gone. Returns whether the caller was idle since the last time."""
        for name in [name for name in self._handles if not self._users[name]]:
            named = self._registry.all.get(name)
            if not named or named.instance.worker is not self.session.attachment.worker:
                self._opened.pop(name, None)
                self.session.handles.release(self._handles.pop(name))
        if self._connection:
            self._connection.tidy()
        self._users = +self._users
        used, self._used = self._used, self._count > 0
        return not used

    def disconnect(self) -> None:
        if self._connection:
            self._connection.close()


@dataclass
class Callers:
    """The active callers, one for each sender and worker."""

    _settings: LiveSettings
    _sessions: Sessions
    _placement: Placement
    _registry: Registry
    _callers: dict[_Key, Caller] = field(default_factory=dict)

    def of(self, sender: Sender, worker: Worker) -> Caller:
        key = sender, worker
        if not (caller := self._callers.get(key)):
            session = self._sessions.open(sender.identity, "inference")
            session.greet(Hello(name=sender.host))
            session.attachment.worker = worker
            caller = self._callers[key] = Caller(session, self._settings, self._placement, self._registry)
            asyncio.get_running_loop().call_later(_IDLE, self._tidy, key)
        return caller

    def _tidy(self, key: _Key) -> None:
        if self._callers[key].tidy():
            (caller := self._callers.pop(key)).disconnect()
            self._sessions.close(caller.session)
            if not self._callers:
                spawn(asyncio.to_thread(host.trim_heap))
        else:
            asyncio.get_running_loop().call_later(_IDLE, self._tidy, key)
