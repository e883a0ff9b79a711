"""A submission of a command list that takes more than one dispatch."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Self

from cotile_proto.errors import Error
from cotiled.tile.ops.command_list import Cursor
from cotiled.tile.scheduling.cost import Cost
from cotiled.tile.scheduling.executor import Executor
from cotiled.tile.scheduling.loop import unlocked
from cotiled.tile.scheduling.queues import Queue
from cotiled.tile.scheduling.stats import Counters
from cotiled.tile.scheduling.task import RUNNING, WAITING, Replies, Resume, Task, client_error_or_exit


class ListTask(Task):
    """Keeps the submission's place in its queue, and its buffers, while the list is done in parts.

    Each part is a task of its own, which the scheduler weighs against other clients' work as any other. This one
    counts as running from its first part to its last, so that no fence and no later work can pass a part.
    """

    kind = "command list"
    is_transfer = True  # Its own dispatch does nothing, and needs no slot.
    #: The part under way, and what lets this task go on after the last.
    _part: Task | None = None
    _resume: Resume | None = None

    def __init__(
        self,
        replies: Replies,
        request: int,
        cursor: Cursor,
        next_part: Callable[[], Task],
        executor: Executor,
        parts: Queue[Task],
    ) -> None:
        """`next_part` moves the cursor on. The parts go to the queue `parts`, which is out of order."""
        super().__init__(replies, request, Cost(0.0))
        self._cursor, self._next_part, self._executor, self._parts = cursor, next_part, executor, parts
        self._first_start: float | None = None
        self._run_seconds = 0.0

    def is_ready(self) -> bool:
        return self._cursor.at_end()

    def wait(self, resume: Resume) -> None:
        self.state, self._resume = RUNNING, resume
        self._start_part()

    def stop(self) -> bool:
        if part := self._part:
            self._executor.cancel(part)
        return bool(part)

    @unlocked
    def execute(self, tasks: Sequence[Self], contended: bool) -> None:
        pass

    def answer(self) -> None:
        self.timing = (self._first_start or self.arrived) - self.arrived, self._run_seconds
        super().answer()

    def _start_part(self) -> None:
        try:
            self._part = part = self._next_part()
        except Exception as error:  # Not at once: whoever has unblocked this task does not expect it to end.
            self._part = None
            self._executor.loop.after_reading(partial(self._finish, client_error_or_exit(error)))
            return
        part.flow, part.exclusive, part.client, part.timed = self.flow, self.exclusive, self.client, True
        part.counters, part.timeline = [Counters(), *part.counters], self.timeline
        part.watch(self._part_ended)
        self._executor.accept(part, self._parts)

    def _part_ended(self, part: Task) -> None:
        for counters in self.counters:
            counters.device_seconds += part.counters[0].device_seconds
        if part.timing:
            self._first_start = self._first_start or part.arrived + part.timing[0]
            self._run_seconds += part.timing[1]
        if (error := self.stopped or part.error) or self._cursor.at_end():
            self._finish(error)
        else:
            self._start_part()

    def _finish(self, error: Error | None) -> None:
        resume, self.state, self._part, self._resume = self._resume, WAITING, None, None
        if resume:
            resume(error)
