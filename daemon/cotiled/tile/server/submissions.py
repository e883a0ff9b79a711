"""Accepts runs and launches."""

from __future__ import annotations

import math
from collections.abc import Sequence

from cotile_proto.errors import DependencyFailed, Error, InvalidArgument, Unavailable
from cotile_proto.v1.internal_pb2 import IsolatedRetry, Response
from cotile_proto.v1.tile_pb2 import Submission
from cotiled.tile.ops.model import remember
from cotiled.tile.ops.shape_plan import Grant
from cotiled.tile.scheduling.executor import client_error_or_exit
from cotiled.tile.scheduling.queues import Queue
from cotiled.tile.scheduling.task import Task
from cotiled.tile.server.client import Client


class SubmissionOptions:
    """A Submission message, checked."""

    __slots__ = ("after", "alone", "flow", "queue", "retries", "ticket", "timeout")

    def __init__(self, client: Client, message: Submission) -> None:
        self.queue = client.queue(message.queue)
        priority = self.queue.priority if message.queue else message.priority
        if priority not in client.flows:
            raise InvalidArgument(f"{priority} is no priority")
        if not 0 <= message.timeout_seconds < math.inf:
            raise InvalidArgument(f"a time-out must be a positive number of seconds, not {message.timeout_seconds}")
        self.flow, self.timeout, self.after = (client.flows[priority], message.timeout_seconds, tuple(message.after))
        self.ticket = message.ticket
        self.retries, self.alone = message.retries, message.alone or message.retries > 0


def submit(client: Client, task: Task, terms: SubmissionOptions, grant: Grant, weight: int = 0) -> None:
    task.flow, task.alone = terms.flow, terms.alone
    if terms.retries:
        _put_on_trial(
            client,
            task,
            IsolatedRetry(client=client.id, ticket=terms.ticket, model=grant.model.id, retries=terms.retries),
        )
    accept(client, task, terms.queue, _unfinished(client, terms.after) if terms.after else (), terms.timeout, weight)


def accept(
    client: Client, task: Task, queue: Queue, after: Sequence[Task] = (), timeout: float = 0.0, weight: int = 0
) -> None:
    """`weight` is the memory that the request's own data takes until it ends."""
    tile, quota = client.tile, client.quota
    if tile.stopping:
        raise Unavailable("the daemon is stopping")
    if task.channel is client.channel:  # A lane has one run at a time, and is a handle: it needs no count.
        if task.request in client.events or not task.request:
            raise InvalidArgument("work needs a request id, and one that is not in use")
        quota.take(tile.settings, "queued")
        client.events[task.request] = task
        task.watchers = [*task.watchers, _forget]
    if weight:
        try:
            quota.take(tile.settings, "memory", weight)
        except Error:
            if client.events.pop(task.request, None):
                quota.give("queued")
            raise
        task.watch(lambda _: quota.give("memory", weight))
    tile.accept(task, queue, after, timeout)


def _forget(task: Task) -> None:
    task.client.quota.give("queued")
    del task.client.events[task.request]
    if task.error:
        note_failure(task.client, task.request, task.error)


def note_failure(client: Client, request: int, error: Error) -> None:
    """A client learns of a failure within its credits, and from then on knows better than to name it."""
    remember(client.failures, request, error, 4 * client.tile.settings.max_client_queued)


def _unfinished(client: Client, events: Sequence[int]) -> list[Task]:
    for event in events:
        if event in client.failures:
            raise DependencyFailed.because(client.failures[event])
        if not 0 < event <= client.last_event:
            raise InvalidArgument(f"`after` names event {event}, which this client has not submitted")
    return [client.events[event] for event in dict.fromkeys(events) if event in client.events]


def _put_on_trial(client: Client, task: Task, trial: IsolatedRetry) -> None:
    """The front hears of a retry just before it runs, and so knows whom to blame if the worker then dies."""
    tile, execute = client.tile, task.execute

    def announced(dispatch: Sequence[Task], wide: bool) -> None:
        with tile.lock:
            tile.report(Response(isolated_retry=trial))
        try:
            execute(dispatch, wide)
        except Error as error:
            task.error = client_error_or_exit(error)  # A lost context ends the worker here, with the trial still open.
        finally:
            with tile.lock:
                tile.report(Response(isolated_retry=IsolatedRetry()))
            del task.execute

    task.execute = announced  # type: ignore[method-assign]
