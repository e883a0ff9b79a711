"""Puts clients on tiles: picks the worker, and hands both the ends of a socket."""

import socket
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Protocol

from cotile_proto.errors import DeviceLost, Error, InvalidArgument, PolicyError, to_failure
from cotile_proto.ipc import packets
from cotile_proto.v1.internal_pb2 import Admit, Command, EngineWanted, Response
from cotile_proto.v1.model_pb2 import Device
from cotile_proto.v1.service_pb2 import OpenTile, TileOpened
from cotiled import policies
from cotiled.config.settings import LiveSettings, Settings
from cotiled.front.supervisor.devices import DeviceCatalog, kind_of
from cotiled.front.supervisor.process import ChildProcess
from cotiled.front.supervisor.worker import Loss, Worker

_ATTEMPTS = 3


@dataclass(eq=False)
class Attachment:
    """A client's assignment to a worker."""

    #: What the worker is told of the client.
    admit: Admit
    worker: Worker | None = None
    #: The worker process that has admitted it.
    process: ChildProcess | None = None
    #: For its next OpenTile: the retry to which the loss of the last worker was attributed.
    fault: TileOpened = field(default_factory=TileOpened)


class LoadedModels(Protocol):
    """What placement has to know of the models in the workers, and to tell them."""

    def hear(self, worker: Worker, response: Response) -> None: ...

    def worker_lost(self, worker: Worker, loss: Loss) -> None: ...

    def are_held_on(self, worker: Worker) -> bool: ...

    def unload_from(self, worker: Worker) -> None: ...


class Placement:
    #: Answers a worker that wants a variant for selective batching.
    supply_variant: Callable[[EngineWanted], object]
    #: Hears of each client that a worker has admitted, and of the spans and slow requests that a worker reports.
    on_admit: Callable[[Attachment], object]
    on_record: Callable[[Worker, Response], object]

    def __init__(self, settings: LiveSettings, devices: DeviceCatalog, models: LoadedModels) -> None:
        self._settings, self._devices, self._models = settings, devices, models
        self.workers: dict[str, Worker] = {}
        self._attachments: set[Attachment] = set()

    def attached_to(self, worker: Worker) -> list[Attachment]:
        return [attachment for attachment in self._attachments if attachment.worker is worker]

    def attach(self, admit: Admit) -> Attachment:
        self._attachments.add(attachment := Attachment(admit))
        return attachment

    def detach(self, attachment: Attachment) -> None:
        self._attachments.remove(attachment)
        if attachment.worker:
            attachment.worker.tell(Command(dismiss=attachment.admit.client))
            if attachment.worker.crash_report:
                attachment.worker.crash_report.drop(attachment.admit.client)

    async def worker(self, request: OpenTile) -> Worker:
        """Chooses a worker. It returns without yielding after its choice, so callers who come at once are spread."""
        return self._worker_of(await self._devices.choose(request, self._load))

    def _worker_of(self, device: Device) -> Worker:
        if device.name not in self.workers:
            self.workers[device.name] = Worker(device, self._settings, self._hear, self._lost)
        return self.workers[device.name]

    def _load(self, name: str) -> float:
        """How busy a tile is: by its clients, and among equals by the work that they have queued."""
        if not (worker := self.workers.get(name)):
            return 0
        queued = worker.statistics.device.usage.queued
        return len(self.attached_to(worker)) + queued / (queued + 1)

    async def claim(self, worker: Worker) -> None:
        """Stops the idle workers that a policy will not have beside this one, or refuses."""
        others = [other.device for other in self.workers.values() if other.process or self.attached_to(other)]
        for device in policies.conflicting_devices(self._settings.now, worker.device, others):
            other = self.workers[device.name]
            if self.attached_to(other) or self._models.are_held_on(other):
                raise PolicyError(
                    f"{device.name} is in use on the same GPU tile as {worker.device.name}, and under a safety "
                    f"policy one driver holds a tile at a time; use {device.name}, or wait for its clients to leave"
                )
            self._models.unload_from(other)
            await other.stop()

    @asynccontextmanager
    async def lent_to_job(self, targets: Sequence[Device]) -> AsyncIterator[bool]:
        """Pauses the workers that a policy will not have running while a compile job has these devices open."""
        known = self._devices.known()
        paused = {
            device.name: device
            for target in targets
            for device in policies.paused_for_compile(self._settings.now, target, known)
        }
        async with AsyncExitStack() as stack:
            for name in sorted(paused):  # In one order, so that two jobs cannot wait for each other.
                await stack.enter_async_context(self._worker_of(paused[name]).paused())
            yield bool(paused)

    async def retry_devices(self) -> None:
        """Looks again for a device that was missing, and opens those that could not be opened."""
        await self._devices.look()
        for worker in [worker for worker in self.workers.values() if worker.failure]:
            with suppress(Error):
                await self.claim(worker)
                await worker.ready()

    def check_no_conflicts(self, settings: Settings) -> None:
        """Refuses settings under which the workers that run now could not all stay."""
        running = [worker.device for worker in self.workers.values() if worker.process]
        for device in running:
            for other in policies.conflicting_devices(settings, device, running):
                raise PolicyError(
                    f"{device.name} and {other.name} both hold one GPU tile, which that policy forbids; "
                    "restart the daemon with it"
                )

    async def bind(self, client: Attachment, request: OpenTile) -> Worker:
        """Gives a client its tile. It stays on the one that it is given first."""
        if client.worker is None:
            worker = await self.worker(request)
            if client.worker is None:
                client.worker = worker
                try:
                    await self.claim(worker)
                except BaseException:
                    client.worker = None
                    raise
        elif request.device and request.device != client.worker.device.name:
            name = client.worker.device.name
            if kind_of((await self.worker(request)).device.name) != kind_of(name):
                raise InvalidArgument(f"this client is on {name}; connect another for {request.device!r}")
        return client.worker

    async def admit(self, client: Attachment, request: OpenTile) -> tuple[TileOpened, socket.socket]:
        """Returns the client's end of a new socket to the worker. What it held there before is dropped."""
        worker = await self.bind(client, request)
        for attempt in range(1, _ATTEMPTS + 1):
            theirs, workers = packets.pair()
            try:
                with workers:
                    process = await worker.ready()
                    await worker.call(process, Command(admit=client.admit), workers.fileno())
                    if worker.crash_report and worker.process is process and client in self._attachments:
                        worker.crash_report.hold(client.admit.client, workers)
                break
            except BaseException as error:
                theirs.close()
                # The client can see a worker die before the front does.
                if not isinstance(error, DeviceLost) or attempt == _ATTEMPTS:
                    raise
        opened, client.fault, client.process = client.fault, TileOpened(), process
        self.on_admit(client)
        opened.device.CopyFrom(worker.device)
        opened.device.ClearField("selector")  # It may name the daemon's own files.
        return opened, theirs

    def _hear(self, worker: Worker, response: Response) -> None:
        if response.wanted.HasField("batch"):
            self.supply_variant(response.wanted)
        elif response.HasField("spans") or response.HasField("slow"):
            self.on_record(worker, response)
        else:
            self._models.hear(worker, response)

    def _lost(self, worker: Worker, loss: Loss) -> None:
        for client in self.attached_to(worker):
            client.process = None
            if loss.culprit and loss.culprit.client == client.admit.client:
                fault = DeviceLost(f"{loss.how} while it ran this request alone")
                client.fault = TileOpened(verdict=to_failure(fault), culprit=loss.culprit.ticket)
        self._models.worker_lost(worker, loss)
