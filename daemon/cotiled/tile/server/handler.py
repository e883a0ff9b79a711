"""The worker's one handler for a client's requests, by whichever transport they came."""

import socket
from collections.abc import Callable
from functools import partial
from typing import Any

from google.protobuf.message import DecodeError

from cotile_proto.errors import InvalidArgument, Unsupported
from cotile_proto.ipc import packets
from cotile_proto.ipc.descriptors import OutOfDescriptors
from cotile_proto.ipc.mappings import Mapping
from cotile_proto.v1 import tile_pb2 as pb
from cotile_proto.v1.internal_pb2 import Admit, Response
from cotile_proto.v1.service_pb2 import Cancel, Reply
from cotiled.config.settings import LiveSettings
from cotiled.logs import log
from cotiled.tile.memory.allocator import Allocator
from cotiled.tile.memory.quota import Quota
from cotiled.tile.memory.sharing import SharedBuffers
from cotiled.tile.ops.prepared import PreparedRun
from cotiled.tile.ops.run import RunTask
from cotiled.tile.scheduling.executor import Executor
from cotiled.tile.scheduling.loop import Action
from cotiled.tile.scheduling.queues import Batched, Immediate, InOrder, OutOfOrder, Queue
from cotiled.tile.scheduling.task import client_error_or_exit
from cotiled.tile.server.buffer_handler import BufferHandler
from cotiled.tile.server.channel import Channel
from cotiled.tile.server.client import ClientResources
from cotiled.tile.server.command_handler import CommandHandler
from cotiled.tile.server.lanes import Lanes
from cotiled.tile.server.loader import Loader
from cotiled.tile.server.message import Message
from cotiled.tile.server.profile_handler import ProfileHandler
from cotiled.tile.server.submissions import SubmissionOptions, Submissions


class ClientHandler:
    """Serves one client. An operation's method, here or in another handler, is `on_` and its field's name."""

    _channel: Channel
    _buffers: BufferHandler
    _commands: CommandHandler
    _methods: dict[str, Callable[[Any, Message], None]]

    def __init__(
        self,
        quota: Quota,
        executor: Executor,
        allocator: Allocator,
        loader: Loader,
        settings: LiveSettings,
        shared: SharedBuffers | None,
        tell_front: Callable[[Response], object],
    ) -> None:
        """`shared` has the buffers of the client's user; a guest has none."""
        self._quota, self._executor, self._settings, self._shared = quota, executor, settings, shared
        self._loader = loader
        self.resources = ClientResources(
            quota, executor, allocator, settings, shared or SharedBuffers(), self.invalidate
        )
        self._submissions = Submissions(self.resources, executor, settings, tell_front)
        self._lanes = Lanes(
            self.resources, self._submissions, executor, settings, self._parse, self._prepare_run, self._warn
        )

    def serve(self, sock: socket.socket, admit: Admit, left: Callable[[], object]) -> None:
        """Starts reading. A relayed client comes through the front, and has no shared memory."""

        def closed(_: Channel) -> None:
            left()
            self._lanes.close_all()
            self._buffers.cancel_all()
            self.resources.release_all()

        self._relayed = admit.relayed
        self._channel = Channel(sock, self._executor.loop, self._settings.now.max_message, self._handle, closed)
        self._channel.with_id = admit.protocol >= 2
        self.resources.arenas.notify = self._channel.reply
        parts = self._channel, self.resources, self._submissions, self._executor
        self._buffers, self._commands = BufferHandler(*parts, self._shared), CommandHandler(*parts, self._settings)
        profiles = ProfileHandler(
            self._channel, self.resources, self._submissions, self._loader, self._settings, self.invalidate
        )
        self._methods = {
            name.removeprefix("on_"): getattr(handler, name)
            for handler in (self, self._buffers, self._commands, profiles)
            for name in vars(type(handler))
            if name.startswith("on_")
        }

    def notify(self, notice: Reply) -> None:
        self._channel.reply(notice)

    def after_reading(self, action: Action) -> None:
        self._channel.after_reading(action)

    def disconnect(self) -> None:
        self._channel.close()

    def invalidate(self, thing: object) -> None:
        """Forgets the prepared work that uses something. Nothing else takes an entry out of date."""
        self._lanes.invalidate(thing)
        self._commands.invalidate(thing)

    def _handle(self, channel: Channel, data: bytes, fd: int | None) -> bool:
        if not (message := self._parse(data, fd)):
            return False
        name, number = message.request.WhichOneof("operation") or "", message.request.id
        try:
            if (method := self._methods.get(name)) is None:
                if fd == packets.DROPPED:  # Only the id of a long request has come.
                    raise OutOfDescriptors.here()
                raise Unsupported("the worker has no such operation; the daemon may be older than the client")
            method(getattr(message.request, name), message)
        except Exception as error:
            failure = client_error_or_exit(error)
            if number:
                self._submissions.note_failure(number, failure)
                channel.fail(number, failure)
        if number > self._submissions.last_request:
            self._submissions.last_request = number
        return True

    def _parse(self, data: bytes, fd: int | None) -> Message | None:
        try:
            return Message(data, fd, self.resources.arenas, self._settings.now.max_request)
        except DecodeError:
            log.warning("a client sent what is no request, and is disconnected", client=self._quota.client)
            self.disconnect()
            return None

    def _prepare_run(self, message: Message) -> tuple[PreparedRun, SubmissionOptions]:
        run, resources = message.request.run, self.resources
        prepared = PreparedRun(run, resources.models[run.model], resources.buffers, message.memory, self._settings.now)
        return prepared, self._submissions.options(run.submission)

    def _warn(self, warning: str) -> None:
        self._channel.reply(Reply(warning=warning))

    def _give_handle(self, message: Message, handle: int) -> None:
        if message.request.id:
            self._channel.reply(Reply(id=message.request.id, handle=pb.Handle(handle=handle)))

    # Runs

    def on_run(self, _: pb.Run, message: Message) -> None:
        prepared, options = self._prepare_run(message)
        task = RunTask(self._channel, message.work_id, prepared, self._warn)
        if prepared.into and prepared.can_chain():
            task.use_stream(self.resources.stream(options.queue), options.queue)
        self._submissions.submit(task, options, prepared.handle.model, message.weight)

    def on_cancel(self, cancel: Cancel, message: Message) -> None:
        self._give_handle(message, self._submissions.cancel(cancel.request) or self._buffers.cancel(cancel.request))

    # Queues

    def on_create_queue(self, create: pb.CreateQueue, message: Message) -> None:
        self._submissions.flow(create.priority)
        order, gate = OutOfOrder() if create.out_of_order else InOrder(), Batched() if create.batched else Immediate()
        self._give_handle(
            message, self.resources.add_queue(Queue(order, gate, self._executor.unblock, create.priority))
        )

    def on_flush(self, flush: pb.Flush, message: Message) -> None:
        if flush.queue:
            self.resources.queues[flush.queue].flush()
        else:
            self.resources.flush()
        self._channel.acknowledge(message.request.id)

    def on_close_queue(self, close: pb.CloseQueue, message: Message) -> None:
        self.resources.close_queue(close.queue, partial(self._channel.confirm, message.request.id))

    # Shared memory and lanes

    def on_map_arena(self, arena: pb.MapArena, message: Message) -> None:
        if message.fd is None or self._relayed or not arena.arena or arena.arena in self.resources.arenas:
            raise InvalidArgument("an arena needs a memfd, and a number that is not in use")
        memory = Mapping(message.fd, packets.sealed_size(message.fd), shared=True).array()
        self.resources.arenas.map(arena.arena, memory, reclaimable=arena.reclaimable)
        self._channel.acknowledge(message.request.id)

    def on_unmap_arena(self, arena: pb.UnmapArena, message: Message) -> None:
        self.resources.arenas.unmap(arena.arena)
        self._channel.acknowledge(message.request.id)

    def on_open_lane(self, _: pb.OpenLane, message: Message) -> None:
        if self._relayed:
            raise Unsupported("lanes belong to the direct channel")
        self._channel.reply(Reply(id=message.request.id), self._lanes.open())
