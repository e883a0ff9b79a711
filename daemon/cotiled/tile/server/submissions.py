"""Accepts a client's work, and keeps the events by which its later work may wait for it."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from cotile_proto.errors import DependencyFailed, Error, InvalidArgument, Unavailable
from cotile_proto.v1.internal_pb2 import IsolatedRetry, Response
from cotile_proto.v1.tile_pb2 import Submission
from cotiled.config.settings import LiveSettings
from cotiled.logs import log
from cotiled.tile.memory.buffer import Buffer
from cotiled.tile.ops.model import ModelInstance, remember
from cotiled.tile.scheduling.executor import Executor
from cotiled.tile.scheduling.flows import WEIGHTS, Flow
from cotiled.tile.scheduling.queues import Queue
from cotiled.tile.scheduling.stats import Counters
from cotiled.tile.scheduling.task import Task
from cotiled.tile.server.client import ClientResources
from cotiled.tile.server.unread import UnreadReplies


class SubmissionOptions(NamedTuple):
    """A Submission message, checked."""

    queue: Queue[Task]
    #: Whether that is a queue of the client's making.
    in_queue: bool
    flow: Flow
    after: tuple[int, ...]
    timeout: float
    exclusive: bool
    #: Whether it is exclusive only for being a first retry.
    may_overlap: bool
    retries: int
    ticket: int
    #: Whether the answer has the timing.
    timed: bool


class Submissions:
    def __init__(
        self,
        resources: ClientResources,
        executor: Executor,
        settings: LiveSettings,
        tell_front: Callable[[Response], object],
    ) -> None:
        self._resources, self._quota = resources, resources.quota
        self._executor, self._settings, self._tell_front = executor, settings, tell_front
        self._charge_reply = UnreadReplies(self._quota, executor).charge
        self._counters = executor.statistics.total, resources.counters
        self._flows = {priority: Flow(priority) for priority in WEIGHTS}
        #: Unfinished work by its request's id, and the latest failures, which `after` may still name.
        self._events: dict[int, Task] = {}
        self._failures: dict[int, Error] = {}
        #: The highest id of any request so far.
        self.last_request = 0

    def flow(self, priority: int) -> Flow:
        if priority not in self._flows:
            raise InvalidArgument(f"{priority} is no priority")
        return self._flows[priority]

    def options(self, message: Submission) -> SubmissionOptions:
        queue, in_queue = self._resources.queue(message.queue), message.queue != 0
        flow, timeout = self.flow(queue.priority if in_queue else message.priority), message.timeout_seconds
        if not 0 <= timeout < math.inf:
            raise InvalidArgument(f"a time-out must be a positive number of seconds, not {timeout}")
        after, retries, timed = tuple(message.after), message.retries, in_queue or message.timed
        exclusive, may_overlap = message.alone or retries > 0, retries == 1 and not message.alone
        return SubmissionOptions(
            queue, in_queue, flow, after, timeout, exclusive, may_overlap, retries, message.ticket, timed
        )

    def counters(self, model: ModelInstance | None) -> Sequence[Counters]:
        total, own = self._counters
        return (total, own, model.counters) if model else self._counters

    def submit(self, task: Task, options: SubmissionOptions, model: ModelInstance | None, weight: int = 0) -> None:
        """Accepts work that came with a Submission. `weight` is the memory that its data takes until it ends."""
        task.flow, task.exclusive, task.timed = options.flow, options.exclusive, options.timed
        if model or task.stream:
            task.counters = self.counters(model)
        if options.retries and model:
            task.may_overlap = options.may_overlap
            # The front hears of a retry just before it runs, and so knows whom to blame if the worker then dies.
            retry = IsolatedRetry(
                client=self._quota.client, ticket=options.ticket, model=model.id, retries=options.retries
            )
            task.announce = partial(self._announce, retry)
        after = self._unfinished(options.after) if options.after else ()
        self.accept(task, options.queue, after, options.timeout, weight)

    def _announce(self, retry: IsolatedRetry, runs: bool, alone: bool) -> None:
        if alone:
            self._tell_front(Response(isolated_retry=retry if runs else IsolatedRetry()))
        else:
            self._tell_front(Response(overlapping_retries=1 if runs else -1))

    def hold_for(self, task: Task, earlier: Sequence[Task]) -> None:
        """Makes a task wait for earlier ones, however they end. The caller has given it a blocker for that."""
        resume = self._executor.resumer(task)
        self._executor.after_tasks(earlier, lambda: resume(None))
        for queue in {other.queue for other in earlier}:
            queue.flush()

    def submit_after(self, earlier: Sequence[Task], task: Task, options: SubmissionOptions, weight: int = 0) -> None:
        task.blockers += 1
        self.submit(task, options, None, weight)
        self.hold_for(task, earlier)

    def of_other_holders(self, buffers: Sequence[Buffer]) -> list[Task]:
        """Other clients' unfinished work on those that are shared, but for what may yet come to wait for this."""
        users = {user for buffer in buffers if buffer.holders for user in buffer.users - buffer.arriving}
        return [user for user in users if user.client != self._quota.client]

    def accept(
        self, task: Task, queue: Queue[Task], after: Sequence[Task] = (), timeout: float = 0.0, weight: int = 0
    ) -> None:
        """Charges for a task, and hands it to the executor."""
        quota, task.client, task.charge_reply = self._quota, self._quota.client, self._charge_reply
        if self._executor.stopping:
            raise Unavailable("the daemon is stopping")
        if task.is_transfer and not task.timed:
            task.flow = self._flows[queue.priority]
        if task.request:  # A lane's run has no id. A lane has one run at a time, and is a handle: it needs no count.
            if task.request in self._events:
                raise InvalidArgument("work needs a request id, and one that is not in use")
            quota.take("queued")
            self._events[task.request] = task
            task.watchers = [*task.watchers, self._forget]
        if weight:
            try:
                quota.take("memory", weight)
            except Error:
                if self._events.pop(task.request, None):
                    quota.give("queued")
                raise
            task.watch(lambda _: quota.give("memory", weight))
        self._executor.accept(task, queue, after, timeout)

    def cancel(self, request: int) -> bool:
        task = self._events.get(request)
        return bool(task and self._executor.cancel(task))

    def note_failure(self, request: int, error: Error) -> None:
        """Remembers a failure. A client learns of it within its credits, and from then on does not name it."""
        log.debug("a request failed", client=self._quota.client, request=request, error=type(error).__name__)
        remember(self._failures, request, error, 4 * self._settings.now.max_client_queued)

    def _forget(self, task: Task) -> None:
        self._quota.give("queued")
        del self._events[task.request]
        if task.error:
            self.note_failure(task.request, task.error)

    def _unfinished(self, events: Sequence[int]) -> list[Task]:
        for event in events:
            if event in self._failures:
                raise DependencyFailed.because(self._failures[event])
            if not 0 < event <= self.last_request:
                raise InvalidArgument(f"`after` names event {event}, which this client has not submitted")
        return [self._events[event] for event in dict.fromkeys(events) if event in self._events]
