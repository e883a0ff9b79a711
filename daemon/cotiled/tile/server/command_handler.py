"""Handles a client's launches, copies, fills and command lists. A method has the name of its field in `Request`."""

from collections.abc import Callable, Hashable
from functools import partial

from cotile_proto.errors import LimitExceeded
from cotile_proto.v1 import tile_pb2 as pb
from cotile_proto.v1.service_pb2 import Reply
from cotiled import policies
from cotiled.config.settings import LiveSettings
from cotiled.tile.ops.command import BlockingTask, PreparedCommand, PreparedSeries, StreamTask
from cotiled.tile.ops.command_list import CommandList, Cursor
from cotiled.tile.ops.copying import PreparedCopy, PreparedFill
from cotiled.tile.ops.launch import PreparedLaunch
from cotiled.tile.ops.list_task import ListTask
from cotiled.tile.ops.model import ModelInstance
from cotiled.tile.ops.prepared import PreparedRun
from cotiled.tile.ops.run import RunTask
from cotiled.tile.ops.shape_plan import ModelHandle
from cotiled.tile.scheduling.executor import Executor
from cotiled.tile.scheduling.queues import Queue
from cotiled.tile.scheduling.task import NoReplies, Replies, Task
from cotiled.tile.server.cache import PreparedCache
from cotiled.tile.server.channel import Channel
from cotiled.tile.server.client import ClientResources
from cotiled.tile.server.message import Message
from cotiled.tile.server.submissions import SubmissionOptions, Submissions

_COMMANDS_A_MESSAGE = 64
#: Printed text goes in notices of this many characters. It is dropped while so many bytes wait for the client.
_NOTICE, _MOST_UNREAD = 8192, 4 << 20


class CommandHandler:
    def __init__(
        self,
        channel: Channel,
        resources: ClientResources,
        submissions: Submissions,
        executor: Executor,
        settings: LiveSettings,
    ) -> None:
        self._channel, self._resources, self._submissions = channel, resources, submissions
        self._executor, self._settings = executor, settings
        self._launches = PreparedCache[tuple[PreparedLaunch, SubmissionOptions]]()
        self._transfers = PreparedCache[tuple[PreparedCommand, SubmissionOptions]]()

    def invalidate(self, thing: object) -> None:
        self._launches.invalidate(thing)
        self._transfers.invalidate(thing)
        if isinstance(thing, ModelHandle | ModelInstance):
            lists, models = self._resources.lists, self._resources.models
            for handle in lists:
                named = (models[each] for each in lists[handle].models if each in models)
                if any(thing in (model, model.model) for model in named):
                    lists[handle].forget_prepared()

    def on_launch(self, launch: pb.Launch, message: Message) -> None:
        resources, key = self._resources, launch.SerializeToString()
        if not (cached := self._launches.get(key)):
            prepared = PreparedLaunch(launch, resources.models[launch.program], resources.buffers)
            cached = prepared, self._submissions.options(launch.submission)
            self._launches.put(key, cached, [prepared.handle, cached[1].queue, *prepared.buffers], len(key))
        prepared, options = cached
        task = self._task(self._channel, message.work_id, prepared, options.queue, options.queue)
        self._submissions.submit(task, options, prepared.handle.model)

    def on_copy(self, copy: pb.Copy, message: Message) -> None:
        self._transfer(b"copy", copy, partial(PreparedCopy, copy, self._resources.buffers), message)

    def on_fill(self, fill: pb.Fill, message: Message) -> None:
        self._transfer(b"fill", fill, partial(PreparedFill, fill, self._resources.buffers), message)

    def _transfer(
        self, kind: bytes, request: pb.Copy | pb.Fill, prepare: Callable[[], PreparedCommand], message: Message
    ) -> None:
        submissions = self._submissions
        if not (cached := self._transfers.get(key := kind + request.SerializeToString())):
            cached = prepare(), submissions.options(request.submission)
            self._transfers.put(key, cached, [cached[1].queue, *cached[0].buffers], len(key))
        prepared, options = cached
        task = self._task(self._channel, message.work_id, prepared, options.queue, options.queue)
        task.is_transfer = task.is_transfer and not options.exclusive
        submissions.submit_after(submissions.of_other_holders(prepared.buffers), task, options)

    def _task(
        self, replies: Replies, request: int, prepared: PreparedCommand, queue: Queue[Task], group: Hashable = None
    ) -> Task:
        if not prepared.streams:
            return BlockingTask(replies, request, prepared, self._resources.buffers)
        task = StreamTask(replies, request, prepared, self._resources.stream(queue), group, self._print)
        if isinstance(prepared, PreparedSeries):
            task.watch(lambda _: prepared.learn())
        return task

    def _print(self, text: str) -> None:
        if sum(len(message) for message, _ in self._channel.backlog) < _MOST_UNREAD:
            for start in range(0, len(text), _NOTICE):
                self._channel.reply(Reply(printed=text[start : start + _NOTICE]))

    # Command lists

    def on_create_list(self, _: pb.CreateList, message: Message) -> None:
        self._channel.reply(Reply(id=message.work_id, handle=pb.Handle(handle=self._resources.add_list())))

    def on_extend_list(self, extend: pb.ExtendList, message: Message) -> None:
        resources, recorded = self._resources, self._resources.lists[extend.list]
        if len(extend.commands) > _COMMANDS_A_MESSAGE:
            raise LimitExceeded(f"a message adds at most {_COMMANDS_A_MESSAGE} commands to a list")
        resources.quota.take("memory", weight := CommandList.weigh(extend.commands))
        try:
            recorded.extend(extend.commands, resources.buffers, resources.models, self._settings.now)
        except BaseException:
            resources.quota.give("memory", weight)
            raise
        recorded.weight += weight
        self._channel.acknowledge(message.request.id)

    def on_close_list(self, close: pb.CloseList, message: Message) -> None:
        self._resources.close_list(close.list)
        self._channel.acknowledge(message.request.id)

    def on_submit_list(self, submit: pb.SubmitList, message: Message) -> None:
        resources, recorded = self._resources, self._resources.lists[submit.list]
        options = self._submissions.options(submit.submission)
        cursor = Cursor(
            recorded, submit.parameters, submit.repeat, resources.buffers, resources.models, self._settings.now
        )
        task = self._in_one_part(message.work_id, cursor, options)
        if task is None:
            next_part = partial(self._next_part, cursor, options)
            task = ListTask(self._channel, message.work_id, cursor, next_part, self._executor, resources.default_queue)
        task.resources, task.counters = [recorded, *cursor.buffers], self._submissions.counters(None)
        # A model's call runs one at a time. An in-order queue sees to that by itself.
        ordered = options.queue if options.queue.in_order else None
        earlier = [user for user in recorded.users if user.queue is not ordered] if recorded.has_runs else []
        self._submissions.submit_after(earlier, task, options, message.weight)

    def _in_one_part(self, request: int, cursor: Cursor, options: SubmissionOptions) -> Task | None:
        """The whole submission as one task for a stream, if it is that short. It can then be part of a chain."""
        if not cursor.at_end():
            work = cursor.take(singly=policies.runs_exclusively(self._settings.now, options.exclusive))
            if cursor.at_end() and isinstance(work, PreparedSeries):
                return self._task(self._channel, request, work, options.queue, options.queue)
            cursor.rewind()
        return None

    def _next_part(self, cursor: Cursor, options: SubmissionOptions) -> Task:
        work = cursor.take(singly=policies.runs_exclusively(self._settings.now, options.exclusive))
        if not isinstance(work, PreparedRun):
            return self._task(NoReplies(), 0, work, options.queue)
        task = RunTask(NoReplies(), 0, work, lambda warning: self._channel.reply(Reply(warning=warning)))
        task.counters = [work.handle.model.counters]
        task.watch(lambda ended: None if ended.error else cursor.ran(work))
        return task
