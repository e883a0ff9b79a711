"""The worker's threads.

Waking a thread costs more than a small model's run, so the thread that reads a request also runs it.
One thread at a time, the leader, waits for the sockets and the timers. Before long work it hands the
lead to another; if work that should have been short is not, the overseer does that for it.

One lock covers all the tile's state. A thread lets go of it only to wait and to execute.
"""

import heapq
import itertools
import os
import select
import threading
import time
from collections.abc import Callable
from typing import Any, Protocol

Action = Callable[[], object]
clock = time.monotonic

#: Work that is expected to take less keeps the lead.
SHORT = 0.0004
#: While it has work waiting, the leader still looks at the sockets this often.
_LOOK = 0.0003
_OVERSEE = 0.02
#: How long the leader polls before it sleeps, if the last request came as soon as that, and from the
#: same socket as the one before. A crowd needs the core for its clients.
_SPIN = 0.00015


class Source(Protocol):
    def take(self, now: float) -> tuple[Any, float] | None:
        """The next job that may start, and how long it should take."""

    def has_more(self) -> bool: ...

    def execute(self, job: Any) -> None:
        """Called without the lock."""

    def complete(self, job: Any, now: float) -> None: ...


class Reader(Protocol):
    def on_ready(self, drain: bool) -> None: ...


class EventLoop:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._epoll = select.epoll()
        self._readers: dict[int, Reader] = {}
        self._bell = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._epoll.register(self._bell, select.EPOLLIN)
        self._timers: list[list[Any]] = []
        self._cancelled = 0
        self._order = itertools.count()
        self._after_reading: list[Action] = []
        self._leader: object = None
        self._asleep = False
        self._eager = False
        self._last_events: list[tuple[int, int]] = []
        self._resting: list[threading.Lock] = []
        #: When the leader began the work that it is doing itself; 0 while it does none.
        self._busy_since = 0.0
        self._overseeing = threading.Event()
        self._overseen = False
        #: While the leader is out on work that the source does not know of: who it is, and what tells the source.
        self._stepped_out: tuple[int, Action] | None = None
        #: The sockets are being read to their ends, for those who wait in `after_reading`.
        self.draining = False

    def watch(self, fd: int, reader: Reader, writing: bool = False) -> None:
        events = select.EPOLLOUT if writing else select.EPOLLIN
        (self._epoll.modify if fd in self._readers else self._epoll.register)(fd, events)
        self._readers[fd] = reader

    def forget(self, fd: int) -> None:
        self._epoll.unregister(fd)
        del self._readers[fd]

    def at(self, when: float, action: Action) -> Action:
        """Returns what cancels the timer."""
        timer = [when, next(self._order), action]
        heapq.heappush(self._timers, timer)
        if self._timers[0] is timer:
            self.ring()

        def cancel() -> None:
            timer[2] = None
            self._cancelled += 1
            if self._cancelled > 1000:
                self._timers[:] = sorted(timer for timer in self._timers if timer[2])
                self._cancelled = 0

        return cancel

    def after_reading(self, action: Action) -> None:
        self._after_reading.append(action)
        self.ring()

    def ring(self) -> None:
        """Makes the leader look again. Other threads call this when they leave it something to do."""
        if self._asleep:
            self._asleep = False
            os.eventfd_write(self._bell, 1)

    def aside(self, work: Callable[[], Any], then: Callable[[Any], object]) -> None:
        """Does slow work on a thread of its own. `then` gets its result or its exception, under the lock."""

        def run() -> None:
            try:
                outcome = work()
            except Exception as error:
                outcome = error
            with self.lock:
                if self._stepped_out:
                    self._hand_over()
                then(outcome)
                self.ring()

        threading.Thread(target=run, daemon=True).start()

    def run(self, source: Source) -> None:
        """Never returns: the calling thread becomes the overseer."""
        self._source = source
        with self.lock:
            self._recruit()
        while True:
            self._overseeing.wait()
            time.sleep(_OVERSEE)
            with self.lock:
                if self._busy_since and clock() - self._busy_since > _OVERSEE / 2:
                    self._hand_over()
                elif self._asleep:
                    self._overseen = False
                    self._overseeing.clear()

    def step_out(self, now: float, declare: Action) -> None:
        """Lets a reader do short work without the lock. `declare` is called before any other thread acts."""
        self._stepped_out = threading.get_ident(), declare
        self._mind(now)
        self.lock.release()

    def step_in(self) -> bool:
        """Returns whether the work stayed undeclared."""
        self.lock.acquire()
        undisturbed = self._stepped_out is not None and self._stepped_out[0] == threading.get_ident()
        if undisturbed:
            self._stepped_out, self._busy_since = None, 0.0
        return undisturbed

    def _declare(self) -> None:
        """Whoever stepped out has lost the lead by the time that it is back."""
        if stepped_out := self._stepped_out:
            self._stepped_out, self._leader, self._busy_since = None, None, 0.0
            stepped_out[1]()

    def _mind(self, now: float) -> None:
        self._busy_since = now
        if not self._overseen:
            self._overseen = True
            self._overseeing.set()

    def _hand_over(self) -> None:
        self._declare()
        self._leader, self._busy_since = None, 0.0
        self._recruit()

    def _recruit(self) -> None:
        """The source bounds the jobs that run at once, and with them the threads."""
        if self._resting:
            self._resting.pop().release()
        else:
            threading.Thread(target=self._serve, daemon=True).start()

    def _serve(self) -> None:
        me, lock, source = threading.Lock(), self.lock, self._source
        me.acquire()
        lock.acquire()
        now = looked = clock()
        while True:
            if self._stepped_out:
                self._declare()
            if self._leader is None:
                self._leader = me
            leading = self._leader is me
            if leading and now - looked > _LOOK:
                now = looked = self._look(me, wait=False)
                if self._leader is not me:
                    continue
            if (taken := source.take(now)) is None:
                if leading:
                    now = looked = self._look(me, wait=True)
                else:
                    self._resting.append(me)
                    lock.release()
                    me.acquire()
                    lock.acquire()
                    now = clock()
                continue
            job, seconds = taken
            if not leading:
                if source.has_more():
                    self.ring()
            elif seconds > SHORT:
                self._hand_over()
            else:
                self._mind(now)
            lock.release()
            source.execute(job)
            lock.acquire()
            if self._leader is me:
                self._busy_since = 0.0
            now = clock()
            source.complete(job, now)
            job = taken = None  # A resting thread must keep nothing alive.

    def _look(self, me: object, wait: bool) -> float:
        """Serves the sockets that are ready and the timers that are due. Returns the time."""
        waiting, timers = self._after_reading, self._timers
        if waiting:
            self._after_reading = []
        drain = self.draining = bool(waiting)
        for fd, _ in self._sleep() if wait and not drain else self._epoll.poll(0):
            if reader := self._readers.get(fd):
                reader.on_ready(drain)
                if self._leader is not me:
                    return clock()
            elif fd == self._bell:
                os.eventfd_read(fd)
        if drain:
            for action in waiting:
                action()
        now = clock()
        while timers and timers[0][0] <= now:
            if due := heapq.heappop(timers)[2]:
                due()
        return now

    def _sleep(self) -> list[tuple[int, int]]:
        poll, began = self._epoll.poll, clock()
        timeout = min(max(self._timers[0][0] - began, 0.0), 60.0) if self._timers else -1
        self._asleep = True
        self.lock.release()
        events = []
        while self._eager and not (events := poll(0, 64)) and clock() - began < _SPIN:
            os.sched_yield()  # On a full machine, whoever needs the core gets it.
        events = events or poll(timeout, 256)
        self._eager, self._last_events = events == self._last_events and clock() - began < _SPIN, events
        self.lock.acquire()
        self._asleep = False
        return events
