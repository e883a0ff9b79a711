"""A client's lanes: sockets that each carry one plain run at a time. Closing one cancels its run."""

from collections import deque
from collections.abc import Callable, Collection
from functools import partial

from cotile_proto.errors import Error, LimitExceeded, to_failure
from cotile_proto.ipc import descriptors, packets
from cotile_proto.v1.service_pb2 import Reply
from cotiled.config.settings import LiveSettings
from cotiled.drivers.memory import Bytes
from cotiled.tile.ops.prepared import PreparedRun
from cotiled.tile.ops.run import RunTask
from cotiled.tile.scheduling.executor import Executor
from cotiled.tile.scheduling.task import Task, client_error_or_exit
from cotiled.tile.server.cache import PreparedCache
from cotiled.tile.server.channel import Channel
from cotiled.tile.server.client import ClientResources
from cotiled.tile.server.inline import RepeatedRun, TimedRun
from cotiled.tile.server.message import Message
from cotiled.tile.server.submissions import SubmissionOptions, Submissions

_MOST_LANES = 128
#: A longer message has its tensors inside, and will not come again.
_LONGEST_CACHED = 4096


class Lanes:
    def __init__(
        self,
        resources: ClientResources,
        submissions: Submissions,
        executor: Executor,
        settings: LiveSettings,
        parse: Callable[[bytes, int | None], Message | None],
        prepare: Callable[[Message], tuple[PreparedRun, SubmissionOptions]],
        warn: Callable[[str], object],
    ) -> None:
        self._resources, self._submissions, self._executor, self._settings = resources, submissions, executor, settings
        self._parse, self._prepare, self._warn = parse, prepare, warn
        self._runs = PreparedCache[RepeatedRun]()
        self.invalidate = self._runs.invalidate
        #: Each lane, and the run that it waits for.
        self._lanes: dict[Channel, Task | None] = {}
        #: The id of a lane's last run that had one, and the buffers that the run made for the client.
        self._kept: dict[Channel, tuple[int, Collection[int]]] = {}
        #: The hashes of the last few messages that had a series.
        self._recent = deque[int](maxlen=4)

    def open(self) -> int:
        """Returns the client's end of a new lane."""
        if len(self._lanes) >= _MOST_LANES:
            raise LimitExceeded(f"a client may have {_MOST_LANES} lanes")
        descriptors.check_room()
        ours, theirs = packets.pair()
        with theirs:
            try:
                self._resources.quota.take("handles")
            except Error:
                ours.close()
                raise
            limit = self._settings.now.max_message
            self._lanes[Channel(ours, self._executor.loop, limit, self._handle, self._closed)] = None
            return theirs.detach()

    def close_all(self) -> None:
        for lane in list(self._lanes):
            lane.close()

    def _closed(self, lane: Channel) -> None:
        self._resources.quota.give("handles")
        self._kept.pop(lane, None)
        if task := self._lanes.pop(lane):
            self._executor.cancel(task)

    def _handle(self, lane: Channel, data: bytes, fd: int | None) -> bool:
        if self._lanes[lane]:  # A lane takes one run at a time.
            lane.close()
            return False
        message = None
        try:
            if (repeated := self._runs.get(data)) and not repeated.prepared.busy:
                repeated.repeat(lane)
            elif message := self._parse(data, fd):
                if message.request.HasField("cancel"):
                    self._abandon(lane, message.request.cancel.request)
                else:
                    self._begin(lane, message, data)
        except Exception as error:
            if lane.open:
                self._lanes[lane] = None
            missing = [number for number in _arenas_of(message) if number not in self._resources.arenas]
            lane.reply(Reply(failure=to_failure(client_error_or_exit(error)), reclaimed=missing))
        return False

    def _begin(self, lane: Channel, message: Message, data: bytes) -> None:
        prepared, options = self._prepare(message)
        submit = partial(self._submit, prepared, options, message.weight, message.arenas_used)
        if prepared.repeatable and self._may_come_again(message, data):
            counters = self._submissions.counters(prepared.handle.model)
            executor, client = self._executor, self._resources.quota.client
            parts = prepared, options, executor, counters, submit
            timed = options.timed or (executor.recorder and executor.recorder.records(client))
            repeated = TimedRun(client, *parts) if timed else RepeatedRun(*parts)
            # The executor stands for who is recorded.
            uses = [prepared.handle, prepared.handle.model, options.queue, executor, *message.arenas_used]
            self._runs.put(data, repeated, uses, prepared.plan.footprint)
        elif message.request.id and not prepared.into:
            self._kept[lane] = message.request.id, prepared.new_buffers.named
        submit(lane)

    def _may_come_again(self, message: Message, data: bytes) -> bool:
        """A decoder's steps never do, and dropping one from the cache would delay the next."""
        if message.fd is not None or len(data) >= _LONGEST_CACHED:
            return False
        if not message.request.run.series or hash(data) in self._recent:
            return True
        self._recent.append(hash(data))
        return False

    def _submit(
        self, prepared: PreparedRun, options: SubmissionOptions, weight: int, arenas: tuple[Bytes, ...], lane: Channel
    ) -> RunTask:
        def ended(task: Task) -> None:
            prepared.busy = task.stopped is not None  # A call that was told to stop is spent, and is replaced.
            self._resources.arenas.end_run(arenas, prepared.plan.footprint + prepared.outputs.unforeseen)
            if lane.open:
                self._lanes[lane] = None

        task = self._lanes[lane] = RunTask(lane, 0, prepared, self._warn)
        task.watch(ended)
        prepared.busy = True
        self._resources.arenas.begin_run(arenas)
        try:
            self._submissions.submit(task, options, prepared.handle.model, weight)
        except Error:
            ended(task)
            raise
        return task

    def _abandon(self, lane: Channel, request: int) -> None:
        """Frees what a run kept, if its caller gave up just as the reply went out."""
        last, handles = self._kept.get(lane, (0, ()))
        if request == last:
            self._resources.buffers.free_all(handles)
        lane.close()


def _arenas_of(message: Message | None) -> set[int]:
    if not message:
        return set()
    run = message.request.run
    return {
        run.room.arena,
        *(each.tensor.region.arena for each in run.inputs),
        *(each.region.arena for each in run.series),
    } - {0}
