"""The daemon's status, from what the front knows and the workers last pushed. It waits for nobody."""

import os
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

import psutil

from cotile_proto import __version__
from cotile_proto.text import counted, printable
from cotile_proto.v1.status_pb2 import Advice, ClientStatus, Memory, ModelStatus, Policy, Status, Totals
from cotiled.config.settings import LiveSettings, Settings
from cotiled.front.advice import advice
from cotiled.front.identity import Identity
from cotiled.front.lifecycle import Lifecycle
from cotiled.front.models.handles import HandleTable
from cotiled.front.models.instance import ModelInstance
from cotiled.front.models.instances import Instances
from cotiled.front.models.registry import Registry
from cotiled.front.models.sources import key_of
from cotiled.front.monitoring.warnings import Warnings
from cotiled.front.supervisor.devices import DeviceCatalog
from cotiled.front.supervisor.jobs import Jobs
from cotiled.front.supervisor.placement import Placement


class Client(Protocol):
    """What the status shows of a session."""

    id: int
    identity: Identity
    transport: str
    name: str
    owner: str
    job: str
    rank: int | None
    greeted: bool
    handles: HandleTable


def describe_client(client: Client) -> ClientStatus:
    """Who a client is, for a viewer who may know."""
    return ClientStatus(
        id=client.id,
        pid=client.identity.pid,
        uid=client.identity.uid,
        name=client.name,
        transport=client.transport,
        job=client.job,
        rank=client.rank,
    )


def policy_of(settings: Settings) -> Policy:
    return Policy(lts=settings.lts, sync_each_submission=settings.sync_each_submission)


def advice_to(viewer: Client | None) -> Advice:
    """A guest is not told where the daemon's files are."""
    result = Advice()
    result.CopyFrom(advice())
    if viewer and viewer.identity.uid is None:
        result.log = "the daemon's log"
    return result


def distinct_labels(instances: Sequence[ModelInstance], restricted: Client | None) -> dict[int, str]:
    """Each instance's label. Where different files share one, it gains their origin, or else their digest."""

    def choices(instance: ModelInstance) -> tuple[str, str, str]:
        source = instance.source
        own = source.origin and (not restricted or restricted.owner == instance.owners[0])
        located = f"{source.origin}/{source.label}" if own else source.label
        return source.label, located, f"{located} ({key_of(source)[:6]})"

    visible = [each for each in instances if not restricted or restricted.owner in each.owners]
    files = Counter(label for each in {choices(instance) for instance in visible} for label in set(each))
    return {
        each.id: next((label for label in choices(each) if files[label] <= 1), choices(each)[-1]) for each in instances
    }


def _resident(pid: int) -> int:
    with suppress(psutil.Error):
        return psutil.Process(pid).memory_info().rss
    return 0


@dataclass
class StatusReporter:
    settings: LiveSettings
    lifecycle: Lifecycle
    devices: DeviceCatalog
    placement: Placement
    jobs: Jobs
    instances: Instances
    registry: Registry
    warnings: Warnings
    totals: Totals
    clients: Callable[[], Sequence[Client]]

    def status(self, viewer: Client | None = None) -> Status:
        """Builds the status. A viewer who is no administrator is not told what other users' models and programs are."""
        sees_all = viewer is None or viewer.identity.is_administrator(self.settings.now)
        result = Status(pid=os.getpid(), version=__version__, policy=policy_of(self.settings.now), totals=self.totals)
        result.draining = self.lifecycle.draining.is_set()
        result.uptime_seconds = time.monotonic() - self.lifecycle.started
        result.memory.resident_bytes = sum(map(_resident, [os.getpid(), *(job.pid for job in self.jobs.processes)]))
        self._add_devices(result)
        self._add_clients(result, viewer)
        self._add_models(result, None if sees_all else viewer)
        for problem in self.warnings.now():
            detail = problem.describe(with_cause=sees_all or bool(viewer and viewer.owner in problem.owners))
            result.warning_details.append(detail)
            result.warnings.append(f"{detail.problem}; {detail.fix}")
        result.advice.CopyFrom(advice_to(viewer))
        return result

    def line(self) -> str:
        """The status in a line, for `systemctl status`, which any user may run."""
        serving = f"Serving {counted(len(self.clients()), 'client')} and {counted(len(self.instances.all), 'model')}"
        if not (problems := [problem.text for problem in self.warnings.now()]):
            return serving
        shown = printable(" | ".join(problems[:3]))
        return f"{counted(len(problems), 'warning')} (see `cotile doctor`): {shown}. {serving}"

    def _add_devices(self, result: Status) -> None:
        for device in self.devices.known():
            entry = result.devices.add(name=device.name)
            if worker := self.placement.workers.get(device.name):
                entry.MergeFrom(worker.statistics.device)
                entry.restarts, entry.clients = worker.restarts, len(self.placement.attached_to(worker))
                if worker.process:
                    entry.worker_pid = worker.process.pid
                    entry.memory.resident_bytes = _resident(worker.process.pid)
            for name in Memory.DESCRIPTOR.fields_by_name:
                setattr(result.memory, name, getattr(result.memory, name) + getattr(entry.memory, name))

    def _add_clients(self, result: Status, viewer: Client | None) -> None:
        pushed = {entry.id: entry for worker in self.placement.workers.values() for entry in worker.statistics.clients}
        for client in self.clients():
            worker = client.handles.client.worker
            # A connection that only looks on, as `cotile status` does, is not among the clients.
            if client.greeted and (worker or client is not viewer):
                shown = result.clients.add(id=client.id, transport=client.transport)
                shown.device = worker.device.name if worker else ""
                if client.id in pushed:
                    shown.MergeFrom(pushed[client.id])
                if viewer is None or viewer.identity.uid is not None or viewer.owner == client.owner:
                    shown.MergeFrom(describe_client(client))

    def _add_models(self, result: Status, restricted: Client | None) -> None:
        """Adds the models and programs. `restricted` is a viewer who sees only named models and its own."""
        pushed = {entry.id: entry for worker in self.placement.workers.values() for entry in worker.statistics.models}
        labels = distinct_labels([each for each in self.instances.all.values() if each.process], restricted)
        holders = Counter(
            each for client in self.clients() for each in {handle.instance for handle in client.handles.all.values()}
        )
        names_by_key = defaultdict(list)
        for name, named in sorted(self.registry.all.items()):
            names_by_key[named.instance.key].append(name)
        for instance in self.instances.all.values():
            names = names_by_key[instance.key]
            visible = not restricted or names or restricted.owner in instance.owners
            if instance.process and (record := instance.record):
                model = ModelStatus(id=instance.id, names=names, device=instance.worker.device.name)
                model.precision = record.precision
                model.clients = holders[instance]
                model.MergeFrom(pushed.get(instance.id, ModelStatus(not_merged=record.signature.unmergeable)))
                if visible:
                    model.label, model.digest = labels[instance.id], instance.source.main.digest
                elif model.not_merged:
                    model.not_merged = "its rows are not independent"
                (result.programs if instance.recipe.program else result.models).append(model)
