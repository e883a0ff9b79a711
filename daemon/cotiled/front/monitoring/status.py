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
    result = Status(pid=os.getpid(), version=__version__, policy=front.policy(), totals=front.builder.totals)
    result.uptime_seconds = time.monotonic() - front.started
    result.memory.resident_bytes = sum(map(_resident, [os.getpid(), *(job.pid for job in front.jobs.children)]))
    workers = front.tiles.workers

    for device in front.catalog.known():
        entry = result.devices.add(name=device.name)
        if worker := workers.get(device.name):
            entry.MergeFrom(worker.figures.device)
            entry.restarts, entry.clients = worker.restarts, len(front.tiles.clients_of(worker))
            if worker.child:
                entry.worker_pid = worker.child.pid
                entry.memory.resident_bytes = _resident(worker.child.pid)
        for name in Memory.DESCRIPTOR.fields_by_name:
            setattr(result.memory, name, getattr(result.memory, name) + getattr(entry.memory, name))

    pushed = {figures.id: figures for worker in workers.values() for figures in worker.figures.clients}
    for client in front.clients.all():
        # A connection that only looks on, as `cotile status` does, is not among the clients.
        if client.greeted and (client.worker or client is not viewer):
            shown = result.clients.add(id=client.id, transport=client.transport)
            shown.device = client.worker.device.name if client.worker else ""
            if client.id in pushed:
                shown.MergeFrom(pushed[client.id])
            if viewer is None or viewer.identity.uid is not None or viewer.owner == client.owner:
                shown.MergeFrom(type(shown)(pid=client.identity.pid, uid=client.identity.uid, name=client.name))

    used = {figures.id: figures for worker in workers.values() for figures in worker.figures.models}
    holders = [{holding.copy.id for holding in client.holdings.values()} for client in front.clients.all()]
    for copy in front.copies.all.values():
        names = sorted(name for name, named in front.names.all.items() if named.copy.key == copy.key)
        visible = sees_all or names or (viewer and viewer.owner in copy.owners)
        if copy.child and copy.record:
            model = ModelStatus(
                id=copy.id, names=names, device=copy.worker.device.name, precision=copy.record.precision
            )
            model.clients, model.not_merged = (
                sum(copy.id in held for held in holders),
                copy.record.signature.unmergeable,
            )
            model.MergeFrom(used.get(copy.id, ModelStatus()))
            if visible:
                model.label, model.digest = copy.source.label, copy.source.main.digest
            elif model.not_merged:
                model.not_merged = "its rows are not independent"
            (result.programs if copy.recipe.program else result.models).append(model)
        elif visible and front.copies.set_aside(copy):
            result.warnings.append(
                f"{copy.source.label!r} is set aside for crashing the worker; SIGHUP lets it try again"
            )

    for name, why in front.names.failed.items():
        result.warnings.append(f"the model named {name!r} could not be loaded" + (f": {why}" if sees_all else ""))
    if installation.stamp() != process.INSTALLED:
        result.warnings.append(process.CHANGED)
    return result
