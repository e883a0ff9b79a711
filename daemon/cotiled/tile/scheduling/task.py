"""A piece of accepted work, from its arrival to its answer."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING

from cotile_proto.errors import Error

if TYPE_CHECKING:
    from cotiled.tile.memory.allocator import Buffer
    from cotiled.tile.scheduling.queues import Queue
    from cotiled.tile.scheduling.scheduler import Flow
    from cotiled.tile.scheduling.stats import Counters
    from cotiled.tile.server.channel import Channel
    from cotiled.tile.server.client import Client

WAITING, READY, RUNNING, ENDED = range(4)


class Cost:
    """How long work of one kind takes, learned from its runs."""

    __slots__ = ("known", "seconds")

    def __init__(self) -> None:
        self.seconds, self.known = 0.01, False

    def learn(self, seconds: float) -> None:
        # Quick to fall and slow to rise: a first run, or one that lost its core, says little of the next.
        if seconds < self.seconds or not self.known:
            self.seconds, self.known = seconds, True
        else:
            self.seconds += (min(seconds, 4 * self.seconds) - self.seconds) / 4


class Task:
    """Its fields belong to the tile's lock, except in `execute`, which runs without it.

    WAITING for its blockers, then READY in the scheduler, RUNNING, and ENDED. It can end from any state.
    """

    state = WAITING
    #: Its place in an in-order queue, a batched queue's gate, each unfinished event, a missing engine.
    blockers = 0
    #: Set once, and final: a failed task stays failed.
    error: Error | None = None
    #: Why it was told to stop while running.
    stopped: Error | None = None
    #: Called with the task when it ends.
    watchers: Sequence[Callable[[Task], object]] = ()
    #: Not released until the task has ended.
    buffers: Sequence[Buffer] = ()
    #: A copy or an allocation: no submission, so it takes no turn from the scheduler.
    transfer = False
    #: The model or program whose figures it counts in.
    counters: Counters | None = None
    alone = False
    deadline = 0.0
    #: Tasks of one group may share a turn, each filling this `share` of it.
    group: Hashable = None
    share = 1.0
    #: Its group may be worth waiting for.
    batchable = False

    queue: Queue
    flow: Flow
    serial: int
    arrived: float

    def __init__(self, client: Client, channel: Channel, request: int, cost: Cost) -> None:
        self.client, self.channel, self.request, self.cost = client, channel, request, cost

    def watch(self, watcher: Callable[[Task], object]) -> None:
        self.watchers = [*self.watchers, watcher]

    def acquire(self) -> bool:
        """Takes what it needs to run. If False, it has arranged to be unblocked when that is there."""
        return True

    def execute(self, dispatch: Sequence[Task], wide: bool) -> None:
        """Runs the tasks of a turn, of which this is the first. An exception fails them all."""
        raise NotImplementedError

    def stop(self) -> bool:
        """Tries to end it while it runs, and says whether that can work."""
        return False

    def again(self) -> bool:
        """After a failure: whether it has arranged to be unblocked for another try."""
        return False

    def answer(self) -> None:
        """Tells the client that it succeeded."""
        self.channel.acknowledge(self.request)
