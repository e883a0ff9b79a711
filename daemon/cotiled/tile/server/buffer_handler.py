"""Handles a client's requests about buffers. A method has the name of its field in `Request`."""

import math
from collections.abc import Callable
from functools import partial

from cotile_proto.errors import Cancelled, Error, InvalidArgument, PermissionDenied, Timeout
from cotile_proto.tensors import codec
from cotile_proto.v1 import tile_pb2 as pb
from cotile_proto.v1.service_pb2 import Reply
from cotiled.tile.memory.buffer import Buffer
from cotiled.tile.memory.sharing import Shared, SharedBuffers
from cotiled.tile.ops.transfer import AllocateTask, ReadTask, WriteTask
from cotiled.tile.scheduling.executor import Executor
from cotiled.tile.scheduling.task import Task
from cotiled.tile.server.channel import Channel
from cotiled.tile.server.client import ClientResources
from cotiled.tile.server.message import Message
from cotiled.tile.server.submissions import Submissions


class BufferHandler:
    def __init__(
        self,
        channel: Channel,
        resources: ClientResources,
        submissions: Submissions,
        executor: Executor,
        shared: SharedBuffers | None,
    ) -> None:
        """A client that may share nothing has no `shared`."""
        self._channel, self._resources, self._submissions = channel, resources, submissions
        self._buffers, self._executor, self._shared = resources.buffers, executor, shared
        #: For each OpenBuffer that waits: what makes it fail.
        self._opening: dict[int, Callable[[Error], None]] = {}

    def cancel(self, request: int) -> bool:
        if give_up := self._opening.get(request):
            give_up(Cancelled("the request was cancelled"))
        return bool(give_up)

    def cancel_all(self) -> None:
        for request in list(self._opening):
            self.cancel(request)

    def on_allocate(self, allocate: pb.Allocate, message: Message) -> None:
        task = AllocateTask(self._channel, message.work_id, allocate.size, self._buffers)
        self._submissions.accept(task, self._resources.default_queue)

    def on_free(self, free: pb.Free, message: Message) -> None:
        if free.several:
            self._buffers.free_all(free.several[:])
        else:
            self._buffers.free(free.buffer, partial(self._channel.confirm, message.request.id))

    def on_read(self, read: pb.Read, message: Message) -> None:
        view = self._buffers.view(read.source)
        self._transfer(ReadTask(self._channel, message.work_id, view, self._buffers), view.buffer, read, message)

    def on_write(self, write: pb.Write, message: Message) -> None:
        data, view = codec.read_tensor(write.data, message.memory), self._buffers.view(write.target)
        self._transfer(
            WriteTask(self._channel, message.work_id, view, data, self._buffers), view.buffer, write, message
        )

    def _transfer(self, task: Task, buffer: Buffer, request: pb.Read | pb.Write, message: Message) -> None:
        """Accepts a read or a write. Outside a queue it follows all the work that names its buffer."""
        submissions = self._submissions
        if request.HasField("submission"):
            options = submissions.options(request.submission)
            task.is_transfer = not options.exclusive
            submissions.submit_after(submissions.of_other_holders([buffer]), task, options, message.weight)
            return
        own = [user for user in buffer.users if user.client == self._resources.quota.client]
        task.blockers += 1 + bool(buffer.holders)
        submissions.accept(task, self._resources.default_queue, weight=message.weight)
        submissions.hold_for(task, own)
        self._resources.flush()
        if buffer.holders:  # Their work may have been sent earlier, and not have been read yet.
            buffer.arriving.add(task)
            self._executor.loop.after_reading(partial(self._follow_other_holders, task, buffer))

    def _follow_other_holders(self, task: Task, buffer: Buffer) -> None:
        buffer.arriving.remove(task)
        self._submissions.hold_for(task, self._submissions.of_other_holders([buffer]))

    def on_share_buffer(self, share: pb.ShareBuffer, message: Message) -> None:
        self._names()
        self._buffers.share(share.name, share.tensor, writable=share.writable)
        self._channel.acknowledge(message.request.id)

    def on_open_buffer(self, wanted: pb.OpenBuffer, message: Message) -> None:
        names, name, request, quota = self._names(), wanted.name, message.work_id, self._resources.quota
        if request in self._opening or not 0 <= wanted.timeout_seconds < math.inf:
            raise InvalidArgument("opening a buffer needs a request id that is not in use, and a finite time-out")
        timers: list[Callable[[], object]] = []

        def end() -> None:
            del self._opening[request]
            quota.give("queued")
            for cancel_timer in timers:
                cancel_timer()

        def found(shared: Shared) -> None:
            end()
            self._open(request, shared)

        def give_up(error: Error) -> None:
            end()
            names.stop_waiting(name, found)
            self._channel.fail(request, error)

        quota.take("queued")
        self._opening[request] = give_up
        if wanted.HasField("timeout_seconds"):
            late = Timeout(f"no client of this user has shared {name!r} on this tile in {wanted.timeout_seconds:g} s")
            timers.append(self._executor.after_seconds(wanted.timeout_seconds, partial(give_up, late)))
        try:
            names.when_shared(name, found)
        except Error:
            end()
            raise

    def _open(self, request: int, shared: Shared) -> None:
        opened = pb.SharedBuffer(tensor=shared.tensor, size=shared.buffer.size, writable=shared.writable)
        try:
            opened.tensor.buffer.handle = self._buffers.open(shared)
        except Error as error:
            self._channel.fail(request, error)
        else:
            self._channel.reply(Reply(id=request, shared_buffer=opened))

    def _names(self) -> SharedBuffers:
        if not self._shared:
            raise PermissionDenied("buffers are shared among a user's clients, and a guest is no user; use the socket")
        return self._shared
