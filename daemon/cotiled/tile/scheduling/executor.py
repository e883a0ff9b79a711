"""The life of a task on the tile: accepted, unblocked, given a turn, ended."""

from __future__ import annotations

import os
from collections import Counter, deque
from collections.abc import Sequence
from typing import TYPE_CHECKING

from cotile_proto.errors import (
    Cancelled,
    DependencyFailed,
    DeviceLost,
    Error,
    LimitExceeded,
    Timeout,
    from_failure,
    to_failure,
)
from cotile_proto.v1.internal_pb2 import Response
from cotiled import policies
from cotiled.child import CONTEXT_LOST
from cotiled.config.settings import Settings
from cotiled.drivers.base import Driver
from cotiled.logs import log
from cotiled.tile.memory.allocator import DeviceMemory
from cotiled.tile.scheduling.loop import Action, EventLoop, clock
from cotiled.tile.scheduling.queues import Queue
from cotiled.tile.scheduling.scheduler import Dispatch, Scheduler
from cotiled.tile.scheduling.stats import Statistics
from cotiled.tile.scheduling.task import ENDED, READY, RUNNING, WAITING, Task

if TYPE_CHECKING:
    from cotiled.tile.ops.model import Model
    from cotiled.tile.server.channel import Channel
    from cotiled.tile.server.client import Client

_ERRANDS_AT_ONCE = 4


class Tile:
    """All but `execute` is called with the crew's lock held."""

    front: Channel

    def __init__(self, driver: Driver, settings: Settings, loop: EventLoop) -> None:
        self.driver, self.settings, self.loop, self.lock = driver, settings, loop, loop.lock
        self.scheduler: Scheduler[Task] = Scheduler(driver.lanes, driver.widens, settings.batch_wait)
        self.memory = DeviceMemory(self)
        self.statistics = Statistics(self)
        self.clients: dict[int, Client] = {}
        self.users: dict[str, Counter[str]] = {}
        self.models: dict[int, Model] = {}
        self.queues: set[Queue] = set()
        self.stopping = False
        self._transfers: deque[Task] = deque()
        self._running_transfers: list[Dispatch[Task]] = []
        self._doomed: deque[tuple[Task, Error]] = deque()
        self._alarm = 0.0

    def report(self, report: Response) -> None:
        self.front.send(report.SerializeToString())

    def after_reading(self, action: Action) -> None:
        self.loop.after_reading(action)

    def after_seconds(self, seconds: float, action: Action) -> Action:
        return self.loop.at(clock() + seconds, action)

    def retire(self, free: Action) -> None:
        """For the daemon's own frees. Work keeps alive what it names, so only a policy makes these wait."""
        policies.release(self, (), free, lambda: None, lambda: log.warning("the tile did not drain in time"))

    def running(self) -> list[Dispatch[Task]]:
        return self.scheduler.running + self._running_transfers

    def accept(self, task: Task, queue: Queue, after: Sequence[Task] = (), timeout: float = 0.0) -> None:
        """`after` is unfinished work whose failure fails this too."""
        task.queue, task.arrived = queue, clock()
        task.blockers += 1
        queue.add(task)
        for buffer in task.buffers:
            buffer.users.add(task)
        for earlier in after:
            task.blockers += 1
            earlier.watch(lambda ended: self._dependency_ended(task, ended))
            if earlier.queue is not queue:  # Or it might wait for a flush that nobody will ask for.
                earlier.queue.flush()
        if timeout:
            task.deadline = task.arrived + timeout
            cancel_timer = self.loop.at(task.deadline, lambda: self._expire(task))
            task.watch(lambda _: cancel_timer())
        self.unblock(task)

    def unblock(self, task: Task) -> None:
        task.blockers -= 1
        if task.blockers or task.state != WAITING:
            return
        if not task.acquire():
            task.blockers = 1
        elif task.transfer:
            task.state = READY
            self._transfers.append(task)
        else:
            task.state = READY
            task.alone = policies.runs_exclusively(self.settings, task.alone)
            self.scheduler.add(task, task.arrived)

    def cancel(self, task: Task, error: Error | None = None) -> bool:
        """Returns whether the task has been taken out, or is being stopped."""
        error = error or Cancelled("the request was cancelled")
        if task.state == RUNNING:
            task.stopped = task.stopped or error
            return task.stop()
        if task.state == ENDED:
            return False
        # Its dependents are doomed in turn: a loop, where recursion would be as deep as the chain.
        self._doomed.append((task, error))
        if len(self._doomed) == 1:
            while self._doomed:
                task, error = self._doomed[0]
                if task.state == READY:
                    (self._transfers if task.transfer else self.scheduler).remove(task)
                if task.state != ENDED:
                    task.error = error
                    self._end(task, 0.0, clock())
                self._doomed.popleft()
        return True

    def _expire(self, task: Task) -> None:
        self.cancel(task, Timeout(f"the request passed its time-out of {task.deadline - task.arrived:.3g} s"))

    def _dependency_ended(self, task: Task, ended: Task) -> None:
        if ended.error:
            self.cancel(task, DependencyFailed.because(ended.error))
        else:
            self.unblock(task)

    def take(self, now: float) -> tuple[Dispatch[Task], float] | None:
        if self._transfers and len(self._running_transfers) < _ERRANDS_AT_ONCE:
            transfer = Dispatch([self._transfers.popleft()], 1, now)
            self._running_transfers.append(transfer)
            transfer.works[0].state = RUNNING
            return transfer, transfer.works[0].cost.seconds
        scheduler = self.scheduler
        while (dispatch := scheduler.take(now)) is not None:
            first = dispatch.works[0]
            if first.group is first.queue and not first.alone:
                self._add_followers(dispatch)
            seconds, expired = 0.0, False
            for task in dispatch.works:
                task.state = RUNNING
                seconds += task.cost.seconds
                if task.deadline and task.deadline <= now:
                    expired = True
            if not expired:
                return dispatch, seconds
            self._take_back(dispatch, now)
        if scheduler.ask_again and not now < self._alarm <= scheduler.ask_again:
            self._alarm = scheduler.ask_again
            self.loop.at(self._alarm, lambda: None)
        return None

    def _add_followers(self, dispatch: Dispatch[Task]) -> None:
        """The driver's own queue keeps the order, so launches that wait only for their place go too."""
        first = dispatch.works[0]
        room = 1.0 - first.share
        for task in first.queue.followers():
            room -= task.share
            if room < 0 or task.group is not first.group or task.alone or task.deadline:
                break
            self.scheduler.extend(dispatch, task)

    def _take_back(self, dispatch: Dispatch[Task], now: float) -> None:
        """Expired work never reaches the device, even if its timer has not fired yet."""
        self.scheduler.finish(dispatch, now)
        for task in dispatch.works:
            task.state = WAITING
        for task in dispatch.works:
            if task.deadline and task.deadline <= now:
                self._expire(task)
            elif not task.blockers and task.state == WAITING:
                task.blockers = 1
                self.unblock(task)

    def has_more(self) -> bool:
        return bool(self._transfers) or self.scheduler.waiting()

    def is_occupied(self) -> bool:
        scheduler = self.scheduler
        work = scheduler.running or self._transfers or self._running_transfers or scheduler.waiting()
        return bool(work) or self.stopping or self.loop.draining

    def is_wide(self, width: int) -> bool:
        return width > 1 or not self.driver.widens

    def execute(self, dispatch: Dispatch[Task]) -> None:
        try:
            dispatch.works[0].execute(dispatch.works, self.is_wide(dispatch.width))
        except Exception as error:
            for task in dispatch.works:
                task.error = client_error_or_exit(error)

    def complete(self, dispatch: Dispatch[Task], now: float) -> None:
        tasks = dispatch.works
        if tasks[0].transfer:
            self._running_transfers.remove(dispatch)
            seconds = 0.0
        else:
            seconds = self.scheduler.finish(dispatch, now)
        elapsed = (now - dispatch.started) / len(tasks)
        for task in tasks:
            if task.error is None:
                task.cost.learn(elapsed)
            elif task.stopped:
                task.error = task.stopped
            elif task.again():
                task.state, task.blockers, task.error = WAITING, 1, None
                continue
            self._end(task, seconds, now)
        tasks[0].channel.flush()

    def _end(self, task: Task, seconds: float, now: float) -> None:
        task.state = ENDED
        if task.error is None:
            task.answer()
        else:
            task.channel.fail(task.request, task.error)
            log.debug("a request failed", client=task.client.id, request=task.request, error=type(task.error).__name__)
        if task.counters:
            self.statistics.count(
                task.client.counters, task.counters, seconds, now - task.arrived, task.error is not None
            )
        for buffer in task.buffers:
            buffer.users.discard(task)
        if watchers := task.watchers:
            task.watchers = ()
            for watcher in watchers:
                watcher(task)
        task.queue.remove(task)


def client_error_or_exit(error: BaseException) -> Error:
    """What to tell the client of an exception. A lost context cannot be mended here: the worker ends."""
    if isinstance(error, DeviceLost):
        log.error("the driver lost its context", error=str(error))
        os._exit(CONTEXT_LOST)
    if isinstance(error, MemoryError):
        return LimitExceeded("the worker ran out of memory for this request")
    if not isinstance(error, Error):
        log.error("a request met an internal error", exc_info=error)
    return from_failure(to_failure(error))  # A copy, without the traceback that would keep arrays alive.
