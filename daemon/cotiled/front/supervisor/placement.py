"""Puts clients on tiles: picks the worker, and hands both the ends of a socket."""

import socket
from collections.abc import Callable

from cotile_proto.errors import DeviceLost, InvalidArgument, PolicyError, to_failure
from cotile_proto.ipc import packets
from cotile_proto.v1.internal_pb2 import Admit, Command
from cotile_proto.v1.service_pb2 import OpenTile, TileOpened
from cotiled import policies
from cotiled.config.settings import Settings
from cotiled.front.models.instances import Instances
from cotiled.front.sessions.table import Client, Clients
from cotiled.front.supervisor.devices import DeviceCatalog, kind_of
from cotiled.front.supervisor.worker import Loss, Worker

_ATTEMPTS = 3


class Placement:
    def __init__(
        self, settings: Callable[[], Settings], catalog: DeviceCatalog, clients: Clients, instances: Instances
    ) -> None:
        self._settings, self._catalog, self._clients, self._instances = settings, catalog, clients, instances
        self.workers: dict[str, Worker] = {}

    def clients_of(self, worker: Worker | None) -> list[Client]:
        return [client for client in self._clients.all() if worker and client.worker is worker]

    async def worker(self, request: OpenTile) -> Worker:
        """It returns without yielding after its choice, so callers who come at once are spread."""
        device = await self._catalog.choose(request, self._load)
        if device.name not in self.workers:
            worker = self.workers[device.name] = Worker(device, self._settings)
            worker.on_response = self._instances.hear
            worker.on_loss = lambda loss: self._lost(worker, loss)
        return self.workers[device.name]

    def _load(self, name: str) -> float:
        """By clients, and among equals by the work that they have queued."""
        if not (worker := self.workers.get(name)):
            return 0
        queued = worker.statistics.device.usage.queued
        return len(self.clients_of(worker)) + queued / (queued + 1)

    async def claim(self, worker: Worker) -> None:
        """Stops the idle workers that a policy will not have beside this one, or refuses."""
        others = [other.device for other in self.workers.values() if other.child or self.clients_of(other)]
        for device in policies.conflicting_devices(self._settings(), worker.device, others):
            rival = self.workers[device.name]
            instances = [instance for instance in self._instances.all.values() if instance.worker is rival]
            if self.clients_of(rival) or any(instance.holders for instance in instances):
                raise PolicyError(
                    f"{device.name} is in use on the same GPU tile as {worker.device.name}, and under a safety "
                    f"policy one driver holds a tile at a time; use {device.name}, or wait for its clients to leave"
                )
            for instance in instances:
                self._instances.unload(instance)
            await rival.stop()

    def check_alone(self, settings: Settings) -> None:
        """Refuses settings under which the workers that run now could not all stay."""
        running = [worker.device for worker in self.workers.values() if worker.child]
        for device in running:
            for rival in policies.conflicting_devices(settings, device, running):
                raise PolicyError(
                    f"{device.name} and {rival.name} both hold one GPU tile, which that policy forbids; "
                    "restart the daemon with it"
                )

    async def bind(self, client: Client, request: OpenTile) -> Worker:
        """A client stays on the tile that it is given first."""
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

    async def admit(self, client: Client, request: OpenTile) -> tuple[TileOpened, socket.socket]:
        """Returns the client's end of a new socket to the worker. What it held there before is dropped."""
        worker = await self.bind(client, request)
        admit = Admit(client=client.id, user=client.identity.user, relayed=client.transport == "grpc")
        for attempt in range(1, _ATTEMPTS + 1):
            theirs, workers = packets.pair()
            try:
                with workers:
                    child = await worker.ready()
                    await worker.call(child, Command(admit=admit), workers.fileno())
                break
            except BaseException as error:
                theirs.close()
                # The client can see a worker die before the front does.
                if not isinstance(error, DeviceLost) or attempt == _ATTEMPTS:
                    raise
        opened, client.verdict, client.child = client.verdict, TileOpened(), child
        opened.device.CopyFrom(worker.device)
        opened.device.ClearField("selector")  # It may name the daemon's own files.
        return opened, theirs

    def _lost(self, worker: Worker, loss: Loss) -> None:
        for client in self.clients_of(worker):
            client.child = None
            if loss.culprit and loss.culprit.client == client.id:
                verdict = DeviceLost(f"{loss.how} while it ran this request alone")
                client.verdict = TileOpened(verdict=to_failure(verdict), culprit=loss.culprit.ticket)
        self._instances.lost(worker, loss)
