"""Chains: tasks that go to the driver's streams in one dispatch, and are waited for once.

A task joins the chain of the tasks that it waits for, by its place in an in-order queue or by their events.
The driver then keeps that order by itself, and the host is not asked between one and the next.
"""

from collections import Counter
from collections.abc import Iterator, Sequence

from cotiled.drivers.base import Event, Stream
from cotiled.running_kernels import RunningKernels
from cotiled.tile.scheduling.cost import Cost
from cotiled.tile.scheduling.loop import clock, unlocked
from cotiled.tile.scheduling.printing import Printing
from cotiled.tile.scheduling.queues import BATCH_SIZE, Queue
from cotiled.tile.scheduling.task import WAITING, Task, client_error_or_exit

#: A chain holds about this much of a client's work. Once with the driver, that cannot be cancelled.
CHAIN_SECONDS = 0.004


def stream_share(cost: Cost) -> float:
    """The share of a chain that a task takes."""
    return max(cost.seconds / CHAIN_SECONDS, 1 / BATCH_SIZE)


def followers(tasks: Sequence[Task]) -> Iterator[Task]:
    """The tasks that wait for nothing but these, or one another. The caller appends each to `tasks`."""
    first, passed = tasks[0], Counter[Task]()
    room = 1.0 - sum(task.share for task in tasks)
    behind: dict[Queue[Task], Iterator[Task]] = {}
    for task in tasks:
        if task.queue not in behind:
            behind[task.queue] = task.queue.behind_oldest()
        next_in_order = next(behind[task.queue], None)
        for follower in (*task.dependents, next_in_order) if next_in_order else task.dependents:
            if follower.blockers > 1:
                passed[follower] += 1
                if passed[follower] < follower.blockers:
                    continue
            able = follower.stream and follower.state == WAITING and not (follower.exclusive or follower.deadline)
            if able and follower.flow is first.flow and follower.share <= room and follower.is_ready():
                room -= follower.share
                yield follower


class Chains:
    """Runs chains. Each is one client's."""

    def __init__(self) -> None:
        self.running_kernels, self._printing = RunningKernels(), Printing()

    @unlocked
    def execute(self, tasks: Sequence[Task]) -> int:
        """Submits tasks and waits for them. It stops after one that fails, and returns how many it has dealt with."""
        entry = self.running_kernels.enter(tasks[0].client, [name for task in tasks for name in task.kernels])
        try:
            if not (printer := next((task for task in tasks if task.on_print), None)):
                return _submit_and_wait(tasks)
            with self._printing.captured(printer):
                return _submit_and_wait(tasks)
        finally:
            self.running_kernels.leave(entry)


@unlocked
def _submit_and_wait(tasks: Sequence[Task]) -> int:
    began = clock()
    events: dict[Task, Event] = {}
    by_stream: dict[Stream, list[Event]] = {}
    for task in tasks:
        assert task.stream
        after = [events[earlier] for earlier in task.after if earlier in events] if task.after else ()
        try:
            event = events[task] = task.stream.submit(task.operation(), after)
        except Exception as error:
            task.error = client_error_or_exit(error)
            break
        by_stream.setdefault(task.stream, []).append(event)
    for stream, submitted in reversed(by_stream.items()):
        stream.wait(submitted)
    _note_timings(events, clock() - began)
    for task in events:
        task.conclude()
    return min(len(events) + 1, len(tasks))


def _note_timings(events: dict[Task, Event], elapsed: float) -> None:
    """Times the tasks by the device's clock, from the start of the first. A clock that cannot be right is not used."""
    spans = {task: span for task, event in events.items() if task.stream and (span := task.stream.span(event))}
    origin, _ = min(spans.values(), default=(0.0, 0.0))
    for task, (start, end) in spans.items():
        if task.timed and 0 < origin <= start < end <= origin + 2 * elapsed:
            task.timing = start - origin, end - start
