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
from cotile_proto.v1.internal_pb2 import Report
from cotiled import policies
from cotiled.child import CONTEXT_LOST
from cotiled.config.settings import Settings
from cotiled.drivers.base import Driver
from cotiled.logs import log
from cotiled.tile.memory.allocator import DeviceMemory
from cotiled.tile.scheduling.loop import Action, Crew, clock
from cotiled.tile.scheduling.queues import Queue
from cotiled.tile.scheduling.scheduler import Scheduler, Turn
from cotiled.tile.scheduling.stats import Figures
from cotiled.tile.scheduling.task import ENDED, READY, RUNNING, WAITING, Task

if TYPE_CHECKING:
    from cotiled.tile.ops.model import Model
    from cotiled.tile.server.channel import Channel
    from cotiled.tile.server.client import Client

_ERRANDS_AT_ONCE = 4


class Tile:
    """All but `execute` is called with the crew's lock held."""

    front: Channel

    def __init__(self, driver: Driver, settings: Settings, crew: Crew) -> None:
        self.driver, self.settings, self.crew, self.lock = driver, settings, crew, crew.lock
        self.scheduler: Scheduler[Task] = Scheduler(driver.lanes, driver.widens, settings.batch_wait)
        self.memory = DeviceMemory(self)
        self.figures = Figures(self)
        self.clients: dict[int, Client] = {}
        self.users: dict[str, Counter[str]] = {}
        self.models: dict[int, Model] = {}
        self.queues: set[Queue] = set()
        self.stopping = False
        self._errands: deque[Task] = deque()
        self._running_errands: list[Turn[Task]] = []
        self._doomed: deque[tuple[Task, Error]] = deque()
        self._alarm = 0.0

    def report(self, report: Report) -> None:
        self.front.send(report.SerializeToString())

    def after_reading(self, action: Action) -> None:
        self.crew.after_reading(action)

    def after_seconds(self, seconds: float, action: Action) -> Action:
        return self.crew.at(clock() + seconds, action)

    def retire(self, free: Action) -> None:
        """For the daemon's own frees. Work keeps alive what it names, so only a policy makes these wait."""
        policies.release(self, (), free, lambda: None, lambda: log.warning("the tile did not drain in time"))

    def running(self) -> list[Turn[Task]]:
        return self.scheduler.running + self._running_errands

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
            cancel_timer = self.crew.at(task.deadline, lambda: self._expire(task))
            task.watch(lambda _: cancel_timer())
        self.unblock(task)

    def unblock(self, task: Task) -> None:
        task.blockers -= 1
        if task.blockers or task.state != WAITING:
            return
        if not task.acquire():
            task.blockers = 1
        elif task.errand:
            task.state = READY
            self._errands.append(task)
        else:
            task.state = READY
            task.alone = policies.runs_alone(self.settings, task.alone)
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
                    (self._errands if task.errand else self.scheduler).remove(task)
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

    def take(self, now: float) -> tuple[Turn[Task], float] | None:
        if self._errands and len(self._running_errands) < _ERRANDS_AT_ONCE:
            errand = Turn([self._errands.popleft()], 1, now)
            self._running_errands.append(errand)
            errand.works[0].state = RUNNING
            return errand, errand.works[0].cost.seconds
        scheduler = self.scheduler
        while (turn := scheduler.take(now)) is not None:
            first = turn.works[0]
            if first.group is first.queue and not first.alone:
                self._add_followers(turn)
            seconds, expired = 0.0, False
            for task in turn.works:
                task.state = RUNNING
                seconds += task.cost.seconds
                if task.deadline and task.deadline <= now:
                    expired = True
            if not expired:
                return turn, seconds
            self._take_back(turn, now)
        if scheduler.ask_again and not now < self._alarm <= scheduler.ask_again:
            self._alarm = scheduler.ask_again
            self.crew.at(self._alarm, lambda: None)
        return None

    def _add_followers(self, turn: Turn[Task]) -> None:
        """The driver's own queue keeps the order, so launches that wait only for their place go too."""
        first = turn.works[0]
        room = 1.0 - first.share
        for task in first.queue.followers():
            room -= task.share
            if room < 0 or task.group is not first.group or task.alone or task.deadline:
                break
            self.scheduler.extend(turn, task)

    def _take_back(self, turn: Turn[Task], now: float) -> None:
        """Expired work never reaches the device, even if its timer has not fired yet."""
        self.scheduler.finish(turn, now)
        for task in turn.works:
            task.state = WAITING
        for task in turn.works:
            if task.deadline and task.deadline <= now:
                self._expire(task)
            elif not task.blockers and task.state == WAITING:
                task.blockers = 1
                self.unblock(task)

    def has_more(self) -> bool:
        return bool(self._errands) or self.scheduler.waiting()

    def is_occupied(self) -> bool:
        scheduler = self.scheduler
        work = scheduler.running or self._errands or self._running_errands or scheduler.waiting()
        return bool(work) or self.stopping or self.crew.draining

    def is_wide(self, width: int) -> bool:
        return width > 1 or not self.driver.widens

    def execute(self, turn: Turn[Task]) -> None:
        try:
            turn.works[0].execute(turn.works, self.is_wide(turn.width))
        except Exception as error:
            for task in turn.works:
                task.error = explained(error)

    def complete(self, turn: Turn[Task], now: float) -> None:
        tasks = turn.works
        if tasks[0].errand:
            self._running_errands.remove(turn)
            seconds = 0.0
        else:
            seconds = self.scheduler.finish(turn, now)
        elapsed = (now - turn.started) / len(tasks)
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
        if task.tally:
            self.figures.count(task.client.tally, task.tally, seconds, now - task.arrived, task.error is not None)
        for buffer in task.buffers:
            buffer.users.discard(task)
        if watchers := task.watchers:
            task.watchers = ()
            for watcher in watchers:
                watcher(task)
        task.queue.remove(task)


def explained(error: BaseException) -> Error:
    """What to tell the client of an exception. A lost context cannot be mended here: the worker ends."""
    if isinstance(error, DeviceLost):
        log.error("the driver lost its context", error=str(error))
        os._exit(CONTEXT_LOST)
    if isinstance(error, MemoryError):
        return LimitExceeded("the worker ran out of memory for this request")
    if not isinstance(error, Error):
        log.error("a request met an internal error", exc_info=error)
    return from_failure(to_failure(error))  # A copy, without the traceback that would keep arrays alive.
