"""Shares the slots for jobs fairly among users, and among each user's clients.

A job's length is unknown until it ends, and long ones may hold every slot. So there is one more, the *express* slot,
for a client that has no job running. A job that stays there while another waits for it is preempted, and starts
again in an ordinary slot.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from cotiled.front.tasks import Requester

T = TypeVar("T")

#: How long a job waits before it may have the express slot, and how long it is safe there.
EXPRESS_AFTER, EXPRESS_SECONDS = 1.0, 10.0
_TICK = 0.25


@dataclass(eq=False)
class Job:
    requester: Requester
    arrived: float
    #: Called when it is given a slot, and when it is preempted.
    changed: Callable[[], object] = lambda: None
    started: float | None = None
    preempted: bool = False


@dataclass
class SlotScheduler:
    """Decides which jobs run. It reads no clock."""

    slots: int
    has_express: bool = True
    jobs: list[Job] = field(default_factory=list)
    express: Job | None = None
    #: When each user and client that has a job was last given an ordinary slot.
    _served: dict[Requester | str, float] = field(default_factory=dict)

    def remove(self, job: Job) -> None:
        self.jobs.remove(job)
        if self.express is job:
            self.express = None
        present = {key for other in self.jobs for key in (other.requester, other.requester.user)}
        self._served = {key: when for key, when in self._served.items() if key in present}

    def assign(self, now: float) -> None:
        while len(self._running()) < self.slots:
            if not (job := self._first([job for job in self.jobs if job.started is None or job is self.express])):
                return
            self._served[job.requester] = self._served[job.requester.user] = now
            if job is self.express:
                self.express = None
            else:
                self._set(job, now)
        if self.has_express:
            self._assign_express(now)

    def _assign_express(self, now: float) -> None:
        busy = {job.requester for job in self.jobs if job.started is not None or job.preempted}
        # The newest goes first among equals, or it would wait for each of many long jobs to have its turn here.
        job = self._first(
            [job for job in reversed(self.jobs) if job.requester not in busy and now - job.arrived >= EXPRESS_AFTER]
        )
        if job and (holder := self.express) and now - (holder.started or 0) >= EXPRESS_SECONDS:
            holder.preempted, self.express = True, None
            self._set(holder, None)
        if job and not self.express:
            self.express = job
            self._set(job, now)

    def _running(self) -> list[Job]:
        return [job for job in self.jobs if job.started is not None and job is not self.express]

    def _first(self, jobs: list[Job]) -> Job | None:
        """The job whose user, and then whose client, holds the fewest slots and was served longest ago."""
        held = Counter(key for job in self._running() for key in (job.requester, job.requester.user))

        def rank(job: Job) -> list[tuple[int, float]]:
            return [(held[key], self._served.get(key, -1)) for key in (job.requester.user, job.requester)]

        return min(jobs, key=rank, default=None)

    def _set(self, job: Job, started: float | None) -> None:
        job.started = started
        job.changed()


def _expire(scope: asyncio.Timeout) -> None:
    if not scope.expired():
        scope.reschedule(0)


class Slots:
    def __init__(self, count: int, *, express: bool = True) -> None:
        self._scheduler = SlotScheduler(count, express)
        self._timer: asyncio.TimerHandle | None = None

    async def run(self, requester: Requester, work: Callable[[], Awaitable[T]], waiting: Callable[[], object]) -> T:
        """Does `work` in a slot, and calls `waiting` if there is none yet. Preempted work is cancelled and repeated."""
        self._scheduler.jobs.append(job := Job(requester, time.monotonic()))
        try:
            self._assign()
            while True:
                while job.started is None:
                    job.changed = (changed := asyncio.Event()).set
                    waiting()
                    await changed.wait()
                try:
                    async with asyncio.timeout(None) as scope:
                        job.changed = partial(_expire, scope)
                        return await work()
                except TimeoutError:
                    if not scope.expired():
                        raise
        finally:
            self._scheduler.remove(job)
            self._assign()

    def _assign(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._scheduler.assign(time.monotonic())
        if any(job.started is None for job in self._scheduler.jobs):
            self._timer = asyncio.get_running_loop().call_later(_TICK, self._assign)
