"""Carries out the front's commands: whom to serve, and what to load."""

import os
import socket
import threading
from functools import partial
from itertools import islice
from pathlib import Path

from cotile_proto.errors import Error, InvalidArgument, from_failure, to_failure
from cotile_proto.ipc import descriptors, packets
from cotile_proto.v1 import internal_pb2 as pb
from cotile_proto.v1.model_pb2 import Record
from cotile_proto.v1.service_pb2 import Reply
from cotiled import drivers, logs
from cotiled.config.settings import LiveSettings, Settings
from cotiled.drivers.base import Engine, Program
from cotiled.tile.memory.allocator import Allocator
from cotiled.tile.memory.quota import Quota, Totals
from cotiled.tile.memory.releaser import Releaser
from cotiled.tile.memory.sharing import SharedBuffers
from cotiled.tile.ops.model import ModelInstance, variant_of
from cotiled.tile.ops.shape_plan import ModelHandle
from cotiled.tile.scheduling.executor import Executor
from cotiled.tile.scheduling.loop import unlocked
from cotiled.tile.scheduling.queues import Barrier
from cotiled.tile.scheduling.recorder import Recorder
from cotiled.tile.server.channel import Channel
from cotiled.tile.server.handler import ClientHandler
from cotiled.tile.server.heartbeat import Heartbeat
from cotiled.tile.server.loader import Loaded, Loader

#: The one user that all guests count as. Anybody can become a guest, so they share no buffers.
_GUESTS = "guest"
#: Records are dropped while this many messages wait for the front.
_MOST_UNREAD = 256


class Control:
    def __init__(
        self, front: socket.socket, executor: Executor, allocator: Allocator, releaser: Releaser, settings: LiveSettings
    ) -> None:
        self._executor, self._allocator, self._releaser, self._settings = executor, allocator, releaser, settings
        self._loop = executor.loop
        self._front = Channel(front, self._loop, packets.NO_LIMIT, self._handle, lambda _: os._exit(0))
        self._loader = Loader(executor, allocator, releaser, self._tell_front)
        #: Ends the pause that the front has asked for.
        self._resume = threading.Event()
        self._clients: dict[int, ClientHandler] = {}
        self._users: dict[str, Totals] = {}
        self._shared: dict[str, SharedBuffers] = {}
        self._models: dict[int, ModelInstance] = {}
        self._recorder = Recorder(self._loop, settings, self._report)
        executor.record(self._recorder)

    def start(self, command: int) -> None:
        """Answers the command that opened the device, and starts the heartbeat."""
        self._answer(command)
        resources = lambda: (client.resources for client in self._clients.values())  # noqa: E731
        Heartbeat(self._front, self._executor, self._allocator, resources, self._models.values()).beat()

    def _handle(self, channel: Channel, message: bytes, fd: int | None) -> bool:
        command = pb.Command.FromString(message)
        if command.settings:
            self._settings.now = Settings.from_json(command.settings)
            self._executor.reconfigure()
            self._record()
            logs.configure(self._settings.now, "worker")
        match command.WhichOneof("kind"):
            case "load" if command.load.wanted.HasField("batch"):
                self._load_variant(command.id, command.load)
            case "load":
                self._load(command.id, command.load)
            case "set_handle":  # After what the client has sent already, which may name the old model.
                reader = self._clients.get(command.set_handle.client, self._loop)
                reader.after_reading(partial(self._set_handle, command.id, command.set_handle))
            case "set_signature" if model := self._models.get(command.set_signature.model):
                model.set_signature(command.set_signature.signature)
            case "unload":
                self._unload(command.id, command.unload)
            case "room_made":
                self._loader.room_made()
            case "pause":
                self._pause(command.id)
            case "resume":
                self._resume.set()
            case "drain":
                self._loop.after_reading(partial(self._drain, command.id))
            case "ending":
                for client in list(self._clients.values()):
                    client.notify(Reply(failure=command.ending))
                self._answer(command.id)
            case "admit" if fd is not None:
                try:
                    descriptors.check_room(newcomer=True)
                    self._admit(command.admit, packets.adopt(os.dup(fd)))
                    self._answer(command.id)
                except descriptors.OutOfDescriptors as error:
                    self._answer(command.id, error)
            case "running_kernels" if fd is not None:
                self._executor.chains.running_kernels.share(fd)
                self._answer(command.id)
            case "traced":
                self._recorder.trace(command.traced)
                self._record()
                self._answer(command.id)
            case "dismiss" if command.dismiss in self._clients:
                self._clients[command.dismiss].disconnect()
                self._answer(command.id)
            case _:
                self._answer(command.id)
        return True

    def _tell_front(self, response: pb.Response) -> None:
        self._front.send(response.SerializeToString())

    def _report(self, records: pb.Response) -> None:
        if len(self._front.backlog) < _MOST_UNREAD:
            self._tell_front(records)

    def _record(self) -> None:
        """Applies a change in who is recorded, to the unfinished work and to the runs that lanes repeat."""
        self._executor.record(self._recorder)
        self._invalidate(self._executor)

    def _answer(self, command: int, error: Error | None = None, report: Record | None = None) -> None:
        if command:
            self._tell_front(pb.Response(id=command, failure=to_failure(error) if error else None, record=report))

    def _admit(self, admit: pb.Admit, sock: socket.socket) -> None:
        if earlier := self._clients.get(admit.client):
            earlier.disconnect()
        quota = Quota(admit.client, self._users.setdefault(admit.user, Totals()), self._settings)
        shared = None if admit.user == _GUESTS else self._shared.setdefault(admit.user, SharedBuffers())
        client = ClientHandler(
            quota, self._executor, self._allocator, self._loader, self._settings, shared, self._tell_front
        )
        self._clients[admit.client] = client
        self._recorder.admit(admit.client, admit.user, self._clients.keys())
        client.serve(sock, admit, left=partial(self._clients.pop, admit.client))

    def _invalidate(self, thing: object) -> None:
        for client in self._clients.values():
            client.invalidate(thing)

    def _load(self, command: int, load: pb.LoadEngine) -> None:
        def loaded(outcome: Loaded | None) -> None:
            if isinstance(outcome, Error):
                self._answer(command, outcome)
                return
            if not load.HasField("wanted"):
                device = self._allocator.driver.device
                self._models[load.model] = ModelInstance(
                    load.model,
                    Path(load.folder),
                    load.record,
                    self._executor,
                    self._settings,
                    self._tell_front,
                    self._invalidate,
                    compiles_variants=drivers.spec_of(device).compiles_variants(device),
                )
            if model := self._models.get(load.model):
                if load.HasField("wanted") and not model.per_shape:  # The entry may have been replaced.
                    model.record.kind, model.record.main = load.record.kind, load.record.main
                if isinstance(outcome, Program):
                    model.program = outcome
                elif outcome:
                    model.receive(
                        variant_of(load.wanted), outcome, load.cached, load.record.warnings if model.per_shape else ()
                    )
            self._executor.statistics.changed()
            self._answer(command, report=outcome.report if isinstance(outcome, Engine) else None)

        if load.HasField("failure"):
            if model := self._models.get(load.model):
                model.receive(variant_of(load.wanted), from_failure(load.failure))
            self._answer(command)
        elif not load.HasField("wanted") and _has_no_first_engine(load.record):
            loaded(None)
        else:
            self._loader.load(Path(load.folder), load.record, None, loaded)

    def _load_variant(self, command: int, load: pb.LoadEngine) -> None:
        def loaded(outcome: Loaded) -> None:
            if (model := self._models.get(load.model)) and not isinstance(outcome, Program):
                model.batcher.variants.receive(load.wanted.batch, outcome)
            self._executor.statistics.changed()
            self._answer(command)

        if load.HasField("failure"):
            loaded(from_failure(load.failure))
        else:
            self._loader.load(Path(load.folder), load.record, None, loaded)

    def _set_handle(self, command: int, message: pb.SetHandle) -> None:
        """Makes a client's handle stand for a model, and answers, once the engines that it needs are there."""
        model, handle, errors = self._models.get(message.model), None, list[Error]()

        def ready() -> None:
            try:
                if not errors and (client := self._clients.get(message.client)):
                    client.resources.set_model(message.handle, handle)
            except Error as error:
                errors.append(error)
            self._answer(command, errors[0] if errors else None)

        def came(error: Error | None) -> None:
            errors.extend([error] if error else [])
            barrier.arrive()

        def opened(outcome: Loaded) -> None:
            if handle and isinstance(outcome, Engine):
                handle.own_engine = outcome
            came(outcome if isinstance(outcome, Error) else None)

        barrier = Barrier(ready)
        try:
            if model:
                handle, most = ModelHandle(model, message), self._settings.now.max_variants
                ahead = (
                    list(islice(handle.padding.combinations(), most + 1))
                    if model.per_shape and not model.record.value_inputs
                    else []
                )
                if len(ahead) > most:
                    raise InvalidArgument(f"buckets: they make more shapes than max_variants ({most})")
                for variant in map(model.variant, ahead):
                    if not model.engine(variant):
                        barrier.expect()
                        model.want(variant, came)
                if message.own_state and model.record.HasField("random") and not model.per_shape:
                    barrier.expect()
                    self._loader.load(model.folder, model.record, handle.seed, opened)
        except Error as error:
            errors.append(error)
        barrier.arrive()

    def _unload(self, command: int, model_id: int) -> None:
        held: list[object] = []
        if model_id in self._models:
            closed = InvalidArgument("the model was closed while a run still needed a compile; keep it open")
            self._models[model_id].abandon(closed)
            held.append(self._models.pop(model_id))
        self._releaser.unload(held, partial(self._answer, command))
        self._executor.statistics.changed()

    def _pause(self, command: int) -> None:
        """Answers when the tile is empty, and keeps it so until the front says to resume."""
        resume = self._resume = threading.Event()

        @unlocked
        def stand_still() -> None:
            self._loop.with_lock(partial(self._executor.after_transfers, partial(self._answer, command)))
            resume.wait()

        self._executor.pause(stand_still)

    def _drain(self, command: int) -> None:
        self._executor.stopping = True
        answer = partial(self._answer, command)
        self._executor.after_queues(self._executor.queues, partial(self._loop.after_reading, answer))


def _has_no_first_engine(record: Record) -> bool:
    """Whether its engines are each for a shape, or for a handle. One whose placement is unknown is tried at once."""
    return record.kind == Record.PER_SHAPE or (record.HasField("random") and bool(record.placement))
