"""Carries out the front's orders: whom to serve, and what to load."""

import ctypes
import gc
import os
import socket
from itertools import islice
from pathlib import Path

from cotile_proto.errors import Error, InvalidArgument, InvalidModel, from_failure, to_failure
from cotile_proto.ipc import packets
from cotile_proto.v1 import internal_pb2 as pb
from cotile_proto.v1.model_pb2 import Record
from cotiled import logs, policies
from cotiled.config.settings import Settings
from cotiled.drivers.base import Engine, Program
from cotiled.tile.ops.model import Model, variant_of
from cotiled.tile.ops.shape_plan import Grant
from cotiled.tile.scheduling.executor import Tile, client_error_or_exit
from cotiled.tile.scheduling.queues import Barrier
from cotiled.tile.server.channel import Channel
from cotiled.tile.server.handler import ClientHandler


class Control:
    def __init__(self, tile: Tile, front: socket.socket) -> None:
        self._tile = tile
        tile.front = Channel(front, tile.loop, 2**31 - 1, self._handle, lambda _: os._exit(0))

    def _handle(self, channel: Channel, message: bytes, fd: int | None) -> bool:
        command, tile = pb.Command.FromString(message), self._tile
        if command.settings:
            tile.settings = Settings.from_json(command.settings)
            tile.scheduler.batch_wait = tile.settings.batch_wait
            for queue in tile.queues:  # A policy that is switched on covers the work that waits, too.
                for task in queue.pending.values():
                    task.alone = policies.runs_exclusively(tile.settings, task.alone)
            logs.configure(tile.settings, "worker")
        match command.WhichOneof("kind"):
            case "load":
                self._load(command.id, command.load)
            case "set_handle":  # After what the client has sent already, which may name the old model.
                tile.after_reading(lambda: self._grant(command.id, command.set_handle))
            case "unload":
                self._unload(command.id, command.unload)
            case "drain":
                tile.after_reading(lambda: self._drain(command.id))
            case "admit" if fd is not None:
                if earlier := tile.clients.get(command.admit.client):
                    earlier.channel.close()
                ClientHandler(tile, command.admit, packets.adopt(os.dup(fd)))
                self._answer(command.id)
            case "dismiss" if command.dismiss in tile.clients:
                tile.clients[command.dismiss].channel.close()
                self._answer(command.id)
            case _:
                self._answer(command.id)
        return True

    def _answer(self, command: int, error: Error | None = None) -> None:
        if command:
            self._tile.report(pb.Response(id=command, failure=to_failure(error) if error else None))

    def _load(self, command: int, load: pb.LoadEngine) -> None:
        tile = self._tile

        def loaded(outcome: Engine | Program | Exception | None) -> None:
            if isinstance(outcome, Exception):
                if not isinstance(outcome, Error):
                    outcome = InvalidModel(f"the compiled model does not load: {outcome}")
                self._answer(command, client_error_or_exit(outcome))
                return
            if not load.HasField("wanted"):
                tile.models[load.model] = Model(tile, load.model, load.record)
            if model := tile.models.get(load.model):
                if isinstance(outcome, Program):
                    model.program = outcome
                elif outcome:
                    model.receive(variant_of(load.wanted), outcome, cached=load.cached)
            tile.statistics.changed()
            self._answer(command)

        if load.HasField("failure"):
            if model := tile.models.get(load.model):
                model.receive(variant_of(load.wanted), from_failure(load.failure), cached=False)
            self._answer(command)
        elif load.record.kind == Record.PER_SHAPE:
            loaded(None)
        else:
            tile.loop.aside(lambda: tile.driver.load(Path(load.folder), load.record), loaded)

    def _grant(self, command: int, message: pb.SetHandle) -> None:
        """Answered once the buckets' variants are there, and only then does the handle change."""
        tile, errors = self._tile, list[Error]()
        model, grant = tile.models.get(message.model), None

        def ready() -> None:
            try:
                if not errors and (client := tile.clients.get(message.client)):
                    client.set_grant(message.handle, grant)
            except Error as error:
                errors.append(error)
            self._answer(command, errors[0] if errors else None)

        def came(error: Error | None) -> None:
            errors.extend([error] if error else [])
            barrier.arrive()

        barrier = Barrier(ready)
        try:
            if model:
                grant = Grant(model, message)
                most = tile.settings.max_variants
                ahead = list(islice(grant.padding.combinations(), most + 1)) if model.per_shape else []
                if len(ahead) > most:
                    raise InvalidArgument(f"buckets: they make more shapes than max_variants ({most})")
                for variant in map(model.variant, ahead):
                    if not model.engine(variant):
                        barrier.expect()
                        model.want(variant, came)
        except Error as error:
            errors.append(error)
        barrier.arrive()

    def _unload(self, command: int, model_id: int) -> None:
        tile = self._tile
        held = [tile.models.pop(model_id)] if model_id in tile.models else []
        for model in held:
            model.abandon(InvalidArgument("the model was closed while a run still needed a compile; keep it open"))

        def give_back() -> None:
            held.clear()
            gc.collect()
            if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
                trim(0)

        tile.retire(lambda: tile.loop.aside(give_back, lambda _: self._answer(command)))
        tile.statistics.changed()

    def _drain(self, command: int) -> None:
        tile = self._tile
        tile.stopping = True
        barrier = Barrier(lambda: tile.after_reading(lambda: self._answer(command)))
        for queue in list(tile.queues):
            queue.flush()
            queue.fence(barrier)
        barrier.arrive()
