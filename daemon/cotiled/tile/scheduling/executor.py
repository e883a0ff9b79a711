"""The life of a task on the tile: accepted, unblocked, dispatched, ended."""

import math
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from cotile_proto.errors import Cancelled, DependencyFailed, Error, Timeout
from cotile_proto.v1.model_pb2 import Device
from cotile_proto.v1.trace_pb2 import Phase
from cotiled import policies
from cotiled.config.settings import LiveSettings
from cotiled.logs import log
from cotiled.tile.scheduling import chains
from cotiled.tile.scheduling.loop import Action, EventLoop, clock, unlocked
from cotiled.tile.scheduling.own_task import OwnTask
from cotiled.tile.scheduling.queues import Barrier, Immediate, InOrder, OutOfOrder, Queue
from cotiled.tile.scheduling.recorder import Recorder
from cotiled.tile.scheduling.scheduler import Dispatch, Scheduler
from cotiled.tile.scheduling.stats import Statistics, count, count_outcome
from cotiled.tile.scheduling.task import ENDED, READY, RUNNING, WAITING, DeviceFull, Resume, Task, client_error_or_exit

_TRANSFERS_AT_ONCE = 4
#: Work that can be stopped has ended by then.
_STOPPING = 0.05
#: Each takes a thread, so beyond this many they keep their slots.
_ABANDONED_PER_SLOT = 4
#: How long a run that found no memory beside others waits to have the tile to itself.
_ROOM_SECONDS = 30.0


def _pass_on(resume: Resume, ended: Task) -> None:
    resume(ended.error and DependencyFailed.because(ended.error))


class Executor:
    """The event loop's source of jobs, and the fences that the policies wait on."""

    #: Frees what it can on the device, and then calls its argument.
    make_room: Callable[[Action], object]

    def __init__(self, loop: EventLoop, scheduler: Scheduler[Task], settings: LiveSettings, device: Device) -> None:
        self.loop, self.scheduler, self._settings, self._device = loop, scheduler, settings, device
        self.statistics, self.chains = Statistics(), chains.Chains()
        #: Every client's, and those that are closed but still have work.
        self.queues: set[Queue[Task]] = set()
        #: The worker's own: the loads that a policy covers, and the pauses, which no fence waits for.
        self._loads = Queue(InOrder(), Immediate(), self.unblock)
        self._pauses = Queue(OutOfOrder(), Immediate(), self.unblock)
        self.queues.add(self._loads)
        #: Whether the daemon is stopping, and takes no more work.
        self.stopping = False
        self._transfers: deque[Task] = deque()
        self._running_transfers: list[Dispatch[Task]] = []
        self._cancelling: deque[tuple[Task, Error]] = deque()
        self._alarm = 0.0
        #: The dispatches that nobody waits for, and that have not stopped. Those that are False still hold their slots.
        self.abandoned: dict[Dispatch[Task], bool] = {}
        #: What waits for each running dispatch to end.
        self._awaited: dict[Dispatch[Task], list[Barrier]] = {}
        self.recorder: Recorder | None = None

    def reconfigure(self) -> None:
        """Applies new settings. A policy that is switched on covers the work that waits, too."""
        self.scheduler.batch_wait = self._settings.now.batch_wait
        for task in self.unfinished():
            self._apply_policy(task)

    def record(self, recorder: Recorder) -> None:
        """Starts or stops recording, as the recorder now wants. It covers the work that is here already."""
        self.recorder = recorder if recorder.wanted() else None
        recorder.catch_up(self.unfinished(), self.running())

    def _apply_policy(self, task: Task) -> None:
        task.exclusive = policies.runs_exclusively(self._settings.now, task.exclusive)
        if task.exclusive and task.queue is not self._pauses:
            task.isolation = policies.isolation(self._settings.now, self._device, is_retry=bool(task.announce))

    def unfinished(self) -> list[Task]:
        return [task for queue in self.queues for task in queue.pending.values()]

    def running(self) -> list[Dispatch[Task]]:
        released = [dispatch for dispatch, released in self.abandoned.items() if released]
        return self.scheduler.running + self._running_transfers + released

    def is_idle(self) -> bool:
        work = self.scheduler.demand or self._transfers or self._running_transfers
        return not (work or self.stopping or self.loop.draining)

    def accept(self, task: Task, queue: Queue[Task], after: Sequence[Task] = (), timeout: float = 0.0) -> None:
        """Puts a task in a queue. `after` is unfinished work whose failure fails this too."""
        task.queue, task.arrived = queue, clock()
        task.blockers += 1
        queue.add(task)
        for resource in task.resources:
            resource.users.add(task)
        for earlier in after:
            task.blockers += 1
            if task.stream and earlier.stream:
                task.after, earlier.dependents = [*task.after, earlier], [*earlier.dependents, task]
            earlier.watch(partial(_pass_on, self.resumer(task)))
            if earlier.queue is not queue:  # Or it might wait for a flush that nobody will ask for.
                earlier.queue.flush()
        if timeout:
            task.deadline = task.arrived + timeout
            cancel_timer = self.loop.at(task.deadline, lambda: self._expire(task))
            task.watch(lambda _: cancel_timer())
        if self.recorder:
            blocked = task.blockers > 1
            self.recorder.follow(task, Phase.WAITING_FOR_EARLIER_WORK if blocked else Phase.WAITING_FOR_THE_TILE)
        self.unblock(task)

    def load(self, work: Callable[[], Any], then: Callable[[Any], object]) -> None:
        """Has the driver load something. `then` gets the result or the exception, under the lock."""
        if policies.covers_loads(self._settings.now, self._device):
            task = OwnTask("load", work, then)
            task.is_transfer = True
            self.accept(task, self._loads)
        else:
            self.loop.in_background(work, then)

    def pause(self, wait: Action) -> None:
        """Keeps all other work off the tile while `wait` runs."""
        task = OwnTask("pause", wait, lambda _: None)
        task.exclusive, task.isolation = True, math.inf
        self.accept(task, self._pauses)

    def unblock(self, task: Task) -> None:
        task.blockers -= 1
        if task.blockers or task.state != WAITING:
            return
        if task.timeline:
            task.timeline.enter(Phase.WAITING_FOR_THE_TILE, clock())
        if not task.is_ready():
            task.blockers = 1
            task.wait(partial(self.resume, task))
        elif task.is_transfer and not self._transfers_take_turns():
            task.state = READY
            self._transfers.append(task)
        else:
            task.state, task.is_transfer = READY, False
            if task.exclusive or self._settings.now.sync_each_submission:
                self._apply_policy(task)
            self.scheduler.add(task, task.arrived)

    def _transfers_take_turns(self) -> bool:
        return bool(self._pauses.pending) or policies.everything_takes_turns(self._settings.now, self._device)

    def resume(self, task: Task, error: Error | None) -> None:
        """Ends one of a task's waits, well or with an error."""
        if error:
            self.cancel(task, error)
        else:
            self.unblock(task)

    def resumer(self, task: Task) -> Resume:
        """`resume`, for a long wait. It does not keep a cancelled task, whose data no longer counts against anyone."""
        reference = weakref.ref(task)
        return lambda error: self.resume(waiting, error) if (waiting := reference()) else None

    def cancel(self, task: Task, error: Error | None = None) -> bool:
        """Takes a task out, or stops it. Returns False if it is too late."""
        error = error or Cancelled("the request was cancelled")
        if task.state == RUNNING:
            if not task.stopped:
                task.stopped = error
                self.after_seconds(_STOPPING, self._release_abandoned)
            return task.stop()
        if task.state == ENDED:
            return False
        # Its dependents are cancelled in turn: a loop, where recursion would be as deep as the chain.
        self._cancelling.append((task, error))
        if len(self._cancelling) == 1:
            while self._cancelling:
                task, error = self._cancelling[0]
                if task.state == READY:
                    (self._transfers if task.is_transfer else self.scheduler).remove(task)
                if task.state != ENDED:
                    task.error = error
                    self._end(task, 0.0, clock())
                self._cancelling.popleft()
        return True

    def _release_abandoned(self) -> None:
        """Takes the slots from work that was told to stop, and goes on. Only on the CPU is it safe to forget it."""
        scheduler = self.scheduler
        for dispatch in [each for each in scheduler.running if each not in self.abandoned]:
            if all(task.stopped and (task.error or not task.replies.open) for task in dispatch.works):
                safe = policies.sharing_is_harmless(self._settings.now, self._device)
                self.abandoned[dispatch] = safe and len(self.abandoned) < _ABANDONED_PER_SLOT * scheduler.slots
                if self.abandoned[dispatch]:
                    scheduler.finish(dispatch, clock())
                self.statistics.changed()

    def _expire(self, task: Task) -> None:
        self.cancel(task, Timeout(f"the request passed its time-out of {task.deadline - task.arrived:.3g} s"))

    def after_tasks(self, tasks: Iterable[Task], action: Action) -> None:
        """Calls `action` when these tasks have ended, well or not."""
        barrier = Barrier(action)
        for task in tasks:
            barrier.expect()
            task.watch(lambda _: barrier.arrive())
        barrier.arrive()

    def after_queues(self, queues: Iterable[Queue[Task]], action: Action) -> None:
        """Flushes these queues, and calls `action` when the work that they now hold has ended."""
        barrier = Barrier(action)
        for queue in list(queues):
            queue.flush()
            queue.fence(barrier)
        barrier.arrive()

    def after_running(self, action: Action) -> None:
        """Calls `action` when the work that is with the driver now has come back from it."""
        barrier = Barrier(action)
        for dispatch in self.running():
            barrier.expect()
            self._awaited.setdefault(dispatch, []).append(barrier)
        barrier.arrive()

    def after_transfers(self, action: Action) -> None:
        """Calls `action` when the transfers that need no slot have ended."""
        self.after_tasks([*self._transfers, *(each.works[0] for each in self._running_transfers)], action)

    def after_all_work(self, action: Action, client: int = 0) -> None:
        """The LTS fence, for a free of `client`'s: calls `action` when all that any client has sent has ended."""
        began, recorder = clock(), self.recorder
        timeline = recorder.open(client, "free", 0, Phase.WAITING_IN_A_FENCE, began) if recorder else None

        def passed() -> None:
            self.statistics.fences += 1
            self.statistics.fence_seconds += clock() - began
            if recorder and timeline:
                recorder.close(timeline)
            action()

        self.loop.after_reading(lambda: self.after_queues(self.queues, passed))

    def after_seconds(self, seconds: float, action: Action) -> Action:
        return self.loop.after_seconds(seconds, action)

    def retire(self, free: Action) -> None:
        """Frees something of the daemon's own. Work keeps alive what it names, so only a policy makes this wait."""
        late = partial(log.warning, "the tile did not drain in time")
        policies.release(self._settings.now, self, (), free, lambda: None, late)

    def take(self, now: float) -> tuple[Dispatch[Task], float] | None:
        if self._transfers and len(self._running_transfers) < _TRANSFERS_AT_ONCE:
            transfer = self._transfers.popleft()
            transfer.state = RUNNING
            self._running_transfers.append(dispatch := Dispatch([transfer], 1, now))
            return dispatch, transfer.cost.seconds
        scheduler = self.scheduler
        while (taken := scheduler.take(now)) is not None:
            first = taken.works[0]
            if first.stream and not first.exclusive:
                for follower in chains.followers(taken.works):
                    scheduler.extend(taken, follower)
            seconds, expired = 0.0, False
            for task in taken.works:
                task.state = RUNNING
                seconds += task.cost.seconds
                if task.deadline and task.deadline <= now:
                    expired = True
            if not expired:
                if first.announce:
                    first.announce(True, not taken.overlaps)
                return taken, seconds
            self._take_back(taken, now)
        if scheduler.ask_again and not now < self._alarm <= scheduler.ask_again:
            self._alarm = scheduler.ask_again
            self.loop.at(self._alarm, lambda: None)
        return None

    def _take_back(self, dispatch: Dispatch[Task], now: float) -> None:
        """Undoes a dispatch. Expired work never reaches the device, even if its timer has not fired yet."""
        self.scheduler.finish(dispatch, now)
        self._wait_again(dispatch.works, now)

    def _wait_again(self, tasks: Sequence[Task], now: float) -> None:
        for task in tasks:
            task.state = WAITING
        for task in tasks:
            if task.stopped:
                self.cancel(task, task.stopped)
            elif task.deadline and task.deadline <= now:
                self._expire(task)
            elif not task.blockers and task.state == WAITING:
                task.blockers = 1
                self.unblock(task)

    def has_more(self) -> bool:
        return bool(self._transfers) or self.scheduler.waiting()

    @unlocked
    def execute(self, dispatch: Dispatch[Task]) -> None:
        if recorder := self.recorder:
            recorder.dispatched(dispatch)
        try:
            tasks = dispatch.works
            if tasks[0].stream:
                dispatch.reached = self.chains.execute(tasks)
                if recorder:
                    recorder.chain_ended(dispatch)
            else:
                tasks[0].execute(tasks, self.scheduler.is_contended(dispatch.slots))
        except Exception as error:
            for task in dispatch.works:
                task.error = client_error_or_exit(error)

    def complete(self, dispatch: Dispatch[Task], now: float) -> None:
        tasks = dispatch.works
        if tasks[0].is_transfer:
            self._running_transfers.remove(dispatch)
            seconds = 0.0
        elif self.abandoned and self.abandoned.pop(dispatch, False):
            seconds = (now - dispatch.started) / self.scheduler.slots / len(tasks)
        else:
            seconds = self.scheduler.finish(dispatch, now)
        if tasks[0].announce:
            tasks[0].announce(False, not dispatch.overlaps)
        if dispatch.reached:
            self._wait_again(tasks[dispatch.reached :], now)
            tasks = tasks[: dispatch.reached]
        elapsed = (now - dispatch.started) / len(tasks)
        for task in tasks:
            if task.error is None:
                task.cost.learn(elapsed)
                if task.timed:  # A chain may have timed it already, from the chain's own start.
                    delay, run = task.timing or (0.0, now - dispatch.started if task.batched else elapsed)
                    task.timing = dispatch.started - task.arrived + delay, run
            elif task.stopped:
                task.error = task.stopped
            elif self._retry(task):
                task.state, task.blockers, task.error = WAITING, 1, None
                if task.timeline:
                    task.timeline.enter(Phase.WAITING_FOR_THE_TILE, now)
                continue
            self._end(task, seconds, now)
        tasks[0].replies.flush()
        if self._awaited:
            for barrier in self._awaited.pop(dispatch, ()):
                barrier.arrive()

    def _retry(self, task: Task) -> bool:
        if not isinstance(task.error, DeviceFull) or task.given_room or not task.can_repeat():
            return task.retry(partial(self.resume, task))
        task.given_room, error = True, task.error
        if policies.sharing_is_harmless(self._settings.now, self._device):  # Other runs may have had the memory.
            task.exclusive = True
            cancel_timer = self.after_seconds(_ROOM_SECONDS, lambda: task.state == RUNNING or self.cancel(task, error))
            task.watch(lambda _: cancel_timer())
        self.make_room(partial(self.unblock, task))
        return True

    def _end(self, task: Task, seconds: float, now: float) -> None:
        task.state = ENDED
        if task.stream:
            task.after = task.dependents = ()
            if task.printed and task.on_print:
                task.on_print(task.printed)
        if task.error is None:
            task.answer()
        else:
            task.replies.fail(task.request, task.error)
        if task.counters:
            count(task.counters, seconds, now - task.arrived)
            if task.batched or task.error:
                count_outcome(task.counters, failed=task.error is not None, batched=task.batched)
        for resource in task.resources:
            resource.users.discard(task)
        if watchers := task.watchers:
            task.watchers = ()
            for watcher in watchers:
                watcher(task)
        task.queue.remove(task)
