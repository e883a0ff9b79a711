"""The daemon's status, from what the front knows and the workers last pushed. It waits for nobody."""

import os
import time
from contextlib import suppress

import psutil

from cotile_proto import __version__
from cotile_proto.v1.status_pb2 import Memory, ModelStatus, Status
from cotiled import installation
from cotiled.front.front import Front
from cotiled.front.sessions.table import Client
from cotiled.front.supervisor import process


def _resident(pid: int) -> int:
    with suppress(psutil.Error):
        return psutil.Process(pid).memory_info().rss
    return 0


def status(front: Front, viewer: Client | None) -> Status:
    """A viewer who is no administrator is not told what other users' models and programs are."""
    sees_all = viewer is None or viewer.identity.is_administrator(front.settings)
    result = Status(pid=os.getpid(), version=__version__, policy=front.policy(), totals=front.compiler.totals)
    result.uptime_seconds = time.monotonic() - front.started
    result.memory.resident_bytes = sum(map(_resident, [os.getpid(), *(job.pid for job in front.jobs.children)]))
    workers = front.placement.workers

    for device in front.catalog.known():
        entry = result.devices.add(name=device.name)
        if worker := workers.get(device.name):
            entry.MergeFrom(worker.statistics.device)
            entry.restarts, entry.clients = worker.restarts, len(front.placement.clients_of(worker))
            if worker.child:
                entry.worker_pid = worker.child.pid
                entry.memory.resident_bytes = _resident(worker.child.pid)
        for name in Memory.DESCRIPTOR.fields_by_name:
            setattr(result.memory, name, getattr(result.memory, name) + getattr(entry.memory, name))

    pushed = {statistics.id: statistics for worker in workers.values() for statistics in worker.statistics.clients}
    for client in front.clients.all():
        # A connection that only looks on, as `cotile status` does, is not among the clients.
        if client.greeted and (client.worker or client is not viewer):
            shown = result.clients.add(id=client.id, transport=client.transport)
            shown.device = client.worker.device.name if client.worker else ""
            if client.id in pushed:
                shown.MergeFrom(pushed[client.id])
            if viewer is None or viewer.identity.uid is not None or viewer.owner == client.owner:
                shown.MergeFrom(type(shown)(pid=client.identity.pid, uid=client.identity.uid, name=client.name))

    used = {statistics.id: statistics for worker in workers.values() for statistics in worker.statistics.models}
    holders = [{holding.instance.id for holding in client.holdings.values()} for client in front.clients.all()]
    for instance in front.instances.all.values():
        names = sorted(name for name, named in front.names.all.items() if named.instance.key == instance.key)
        visible = sees_all or names or (viewer and viewer.owner in instance.owners)
        if instance.child and instance.record:
            model = ModelStatus(
                id=instance.id, names=names, device=instance.worker.device.name, precision=instance.record.precision
            )
            model.clients, model.not_merged = (
                sum(instance.id in held for held in holders),
                instance.record.signature.unmergeable,
            )
            model.MergeFrom(used.get(instance.id, ModelStatus()))
            if visible:
                model.label, model.digest = instance.source.label, instance.source.main.digest
            elif model.not_merged:
                model.not_merged = "its rows are not independent"
            (result.programs if instance.recipe.program else result.models).append(model)
        elif visible and front.instances.is_quarantined(instance):
            result.warnings.append(
                f"{instance.source.label!r} is set aside for crashing the worker; SIGHUP lets it try again"
            )

    for name, why in front.names.failed.items():
        result.warnings.append(f"the model named {name!r} could not be loaded" + (f": {why}" if sees_all else ""))
    if installation.stamp() != process.INSTALLED:
        result.warnings.append(process.CHANGED)
    return result
