"""Queues. One piece decides the order and another when work is let go; each only adds blockers."""

from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from itertools import islice

from cotiled.tile.scheduling.task import Task

Unblock = Callable[[Task], None]
Pending = OrderedDict[int, Task]

#: A batched queue lets its work go when it has gathered this much.
BATCH_SIZE = 64


class Barrier:
    """Calls `action` when all that it waits for has arrived, and its maker too."""

    def __init__(self, action: Callable[[], object]) -> None:
        self._action, self._missing = action, 1

    def expect(self) -> None:
        self._missing += 1

    def wait_for(self, task: Task) -> None:
        self.expect()
        task.watch(lambda _: self.arrive())

    def arrive(self) -> None:
        self._missing -= 1
        if not self._missing:
            self._action()


class OutOfOrder:
    def add(self, task: Task, pending: Pending) -> None:
        pass

    def advance(self, pending: Pending, unblock: Unblock) -> None:
        pass

    def followers(self, pending: Pending) -> Iterator[Task]:
        return iter(())


class InOrder(OutOfOrder):
    """All but the oldest task are blocked."""

    def add(self, task: Task, pending: Pending) -> None:
        task.blockers += bool(pending)

    def advance(self, pending: Pending, unblock: Unblock) -> None:
        if pending:
            unblock(next(iter(pending.values())))

    def followers(self, pending: Pending) -> Iterator[Task]:
        for task in islice(pending.values(), 1, None):
            if task.blockers > 1:
                return
            yield task


class Immediate:
    def add(self, task: Task, unblock: Unblock) -> None:
        pass

    def flush(self, unblock: Unblock) -> None:
        pass


class Batched(Immediate):
    """Work gathers here, in the worker, where any client's free can flush it."""

    def __init__(self, size: int = BATCH_SIZE) -> None:
        self._size = size
        self._gathered: list[Task] = []

    def add(self, task: Task, unblock: Unblock) -> None:
        task.blockers += 1
        self._gathered.append(task)
        if len(self._gathered) >= self._size:
            self.flush(unblock)

    def flush(self, unblock: Unblock) -> None:
        gathered, self._gathered = self._gathered, []
        for task in gathered:
            unblock(task)


class Queue:
    def __init__(self, order: OutOfOrder, gate: Immediate, unblock: Unblock, priority: int = 0) -> None:
        self._order, self._gate, self._unblock = order, gate, unblock
        self.in_order = isinstance(order, InOrder)
        self.priority = priority
        #: Unfinished work, oldest first.
        self.pending: Pending = OrderedDict()
        self._serial = 0
        self._fences: deque[tuple[int, Barrier]] = deque()

    def add(self, task: Task) -> None:
        """The caller holds a blocker of its own on the task meanwhile."""
        self._serial = task.serial = self._serial + 1
        self._order.add(task, self.pending)
        self.pending[task.serial] = task
        self._gate.add(task, self._unblock)

    def remove(self, task: Task) -> None:
        pending = self.pending
        was_oldest = next(iter(pending)) == task.serial
        del pending[task.serial]
        if was_oldest:
            self._order.advance(pending, self._unblock)
            while self._fences and self._fences[0][0] < next(iter(pending), self._serial + 1):
                self._fences.popleft()[1].arrive()

    def flush(self) -> None:
        self._gate.flush(self._unblock)

    def fence(self, barrier: Barrier) -> None:
        """Makes the barrier wait for the work that is here now."""
        if self.pending:
            barrier.expect()
            self._fences.append((self._serial, barrier))

    def followers(self) -> Iterator[Task]:
        """The tasks behind the oldest that wait for nothing but their place."""
        return self._order.followers(self.pending)
