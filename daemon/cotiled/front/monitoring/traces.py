"""Gathers the workers' spans into traces, and logs the slow requests that they report."""

import asyncio
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from cotile_proto.errors import InvalidArgument, LimitExceeded, PermissionDenied
from cotile_proto.v1.internal_pb2 import Command, Response, SlowRequest, Traced, UserSpans
from cotile_proto.v1.service_pb2 import Reply
from cotile_proto.v1.status_pb2 import ClientStatus, ModelStatus
from cotile_proto.v1.trace_pb2 import Phase
from cotiled.config.settings import LiveSettings, MiB
from cotiled.front.lifecycle import Lifecycle
from cotiled.front.models.instances import Instances
from cotiled.front.monitoring.status import Client, StatusReporter, describe_client
from cotiled.front.supervisor.placement import Attachment, Placement
from cotiled.front.supervisor.process import ChildProcess
from cotiled.front.supervisor.worker import Worker
from cotiled.front.tasks import Progress, spawn
from cotiled.logs import log

_LONGEST, _MOST_SPANS, _MOST_BYTES = 60, 100_000, 16 * MiB
#: How long a trace waits for a worker to begin or to end. One that is loading may not answer for longer.
_ANSWER_SECONDS = 5.0
_WAITS = {
    Phase.WAITING_FOR_EARLIER_WORK: "earlier work",
    Phase.WAITING_FOR_A_COMPILE: "a compile",
    Phase.WAITING_FOR_THE_TILE: "the tile",
    Phase.WAITING_FOR_THE_DRIVER: "the driver",
    Phase.WAITING_IN_A_FENCE: "a fence",
}


@dataclass(eq=False)
class _Recording:
    """A trace that is being made."""

    viewer: Client
    all_users: bool
    reply: Reply = field(default_factory=Reply)
    spans: int = 0
    size: int = 0
    full: bool = False
    #: Ends it early.
    stop: asyncio.Event = field(default_factory=asyncio.Event)
    #: Whether its time is up, so that it takes the requests that are unfinished.
    ending: bool = False
    #: The clients and the models that its spans name.
    clients: dict[int, ClientStatus] = field(default_factory=dict)
    named_clients: set[int] = field(default_factory=set)
    named_models: set[int] = field(default_factory=set)

    def sees(self, user: str) -> bool:
        return self.all_users or user == self.viewer.identity.user

    def add(self, device: str, piece: UserSpans) -> None:
        if self.full or not self.sees(piece.user) or (piece.spans[0].unfinished and not self.ending):
            return
        spans = piece.spans[: _MOST_SPANS - self.spans]
        self.reply.trace.pieces.add(device=device, spans=spans)
        self.named_clients.update(span.client for span in spans)
        self.named_models.update(span.model for span in spans)
        self.spans, self.size = self.spans + len(spans), self.size + piece.ByteSize()
        if self.spans >= _MOST_SPANS or self.size >= _MOST_BYTES:
            self.reply.trace.cut_short = f"a trace holds {_MOST_SPANS} requests or {_MOST_BYTES // MiB} MiB of records"
            self.full = True
            self.stop.set()

    def note(self, client: Client) -> None:
        """Keeps a client's description, since it may leave before the trace ends."""
        if self.sees(client.identity.user) and len(self.clients) < _MOST_SPANS:
            self.clients[client.id] = describe_client(client)


class Tracer:
    def __init__(
        self,
        settings: LiveSettings,
        lifecycle: Lifecycle,
        placement: Placement,
        instances: Instances,
        reporter: StatusReporter,
    ) -> None:
        self._settings, self._lifecycle, self._placement = settings, lifecycle, placement
        self._instances, self._reporter = instances, reporter
        self._clients: Callable[[], Sequence[Client]] = reporter.clients
        self._recordings: list[_Recording] = []
        #: The worker processes that know who is traced.
        self._told = weakref.WeakSet[ChildProcess]()
        #: Held while the workers are told, so that each trace gets its unfinished requests once.
        self._telling = asyncio.Lock()
        placement.on_admit, placement.on_record = self._admitted, self._hear

    async def trace(self, viewer: Client, seconds: float, progress: Progress) -> Reply:
        """Records the viewer's user's requests, or everyone's for an administrator."""
        user = viewer.identity.user
        if viewer.identity.uid is None:
            raise PermissionDenied("a trace has one user's requests, and a guest is no user; use the daemon's socket")
        if not 0 < seconds <= _LONGEST:
            raise InvalidArgument(f"a trace lasts for more than 0 and at most {_LONGEST} seconds, not {seconds:g}")
        if any(other.viewer.identity.user == user for other in self._recordings):
            raise LimitExceeded("this user is making a trace already; wait for it to end")
        recording = _Recording(viewer, viewer.identity.is_administrator(self._settings.now))
        trace, models = recording.reply.trace, self._models(viewer)
        for client in self._clients():
            recording.note(client)
        self._recordings.append(recording)
        try:
            trace.start, trace.all_users = time.monotonic(), recording.all_users
            log.info("a trace began", seconds=seconds, all_users=recording.all_users)
            await self._tell_workers()
            progress("recording")
            await self._wait(recording, seconds)
            await self._tell_workers(ending=recording)
        finally:
            self._recordings.remove(recording)
            spawn(self._tell_workers())
        models |= self._models(viewer)
        trace.end = time.monotonic()
        trace.clients.extend(each for each in recording.clients.values() if each.id in recording.named_clients)
        trace.models.extend(each for each in models.values() if each.id in recording.named_models)
        return recording.reply

    def end(self, viewer: Client) -> None:
        for recording in self._recordings:
            if recording.viewer is viewer:
                recording.stop.set()

    async def _wait(self, recording: _Recording, seconds: float) -> None:
        waits = [asyncio.create_task(event.wait()) for event in (recording.stop, self._lifecycle.stopping)]
        try:
            await asyncio.wait(waits, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for wait in waits:
                wait.cancel()
        if self._lifecycle.stopping.is_set():
            recording.reply.trace.cut_short = "the daemon is stopping"

    def _models(self, viewer: Client) -> dict[int, ModelStatus]:
        models = self._reporter.status(viewer).models
        return {each.id: ModelStatus(id=each.id, label=each.label, names=each.names) for each in models}

    def _traced(self) -> Command:
        everyone = any(recording.all_users for recording in self._recordings)
        users = [recording.viewer.identity.user for recording in self._recordings]
        return Command(traced=Traced(users=users, everyone=everyone))

    async def _tell_workers(self, ending: _Recording | None = None) -> None:
        async with self._telling:
            if ending:
                ending.ending = True
            workers = [(worker, worker.process) for worker in self._placement.workers.values() if worker.process]
            self._told = weakref.WeakSet(process for _, process in workers)
            calls = (worker.call(process, self._traced()) for worker, process in workers)
            # A late worker still gets its command.
            await asyncio.wait([asyncio.gather(*calls, return_exceptions=True)], timeout=_ANSWER_SECONDS)

    def _admitted(self, attachment: Attachment) -> None:
        if self._recordings and (process := attachment.process):
            if process not in self._told:
                self._told.add(process)
                process.tell(self._traced())
            if client := self._client(attachment.admit.client):
                for recording in self._recordings:
                    recording.note(client)

    def _client(self, number: int) -> Client | None:
        return next((client for client in self._clients() if client.id == number), None)

    def _hear(self, worker: Worker, response: Response) -> None:
        if response.HasField("slow"):
            self._log(worker, response.slow)
        for recording in self._recordings if response.HasField("spans") else ():
            recording.add(worker.device.name, response.spans)

    def _name_of(self, model: int) -> str:
        """A model's name if it has one, or else its label."""
        names = (name for name, named in self._reporter.registry.all.items() if named.instance.id == model)
        instance = self._instances.all.get(model)
        return next(names, instance.source.label if instance else "")

    def _log(self, worker: Worker, slow: SlowRequest) -> None:
        span, seconds = slow.span, slow.seconds
        client = self._client(span.client)
        waits = {why: seconds[kind] for kind, why in _WAITS.items() if seconds[kind]}
        times = {
            "total_ms": sum(seconds),
            "waiting_ms": sum(waits.values()),
            "copying_ms": seconds[Phase.COPYING],
            "running_ms": seconds[Phase.RUNNING],
        }
        details = {
            "client_name": client and client.name,
            "client_pid": client and client.identity.pid,
            "user": client and client.identity.user,
            "job": client and client.job,
            "rank": client and client.rank,
            "model": self._name_of(span.model),
            "kernels": list(span.kernels),
            "waited_for": max(waits, key=waits.__getitem__, default=""),
            "batched_with": list(slow.batched_with),
            "error": span.error,
            "not_logged": slow.skipped or None,
        }
        log.warning(
            "a request was slow",
            kind=span.kind,
            device=worker.device.name,
            client=span.client,
            **{name: round(value * 1000, 3) for name, value in times.items()},
            **{name: value for name, value in details.items() if value not in (None, "", [])},
        )
