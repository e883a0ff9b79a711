"""Records where requests' time goes, for a trace or for `slow_request`, and reports it to the front."""

from collections.abc import Callable, Container, Iterable
from itertools import islice

from cotile_proto.errors import Error
from cotile_proto.v1.internal_pb2 import Response, SlowRequest, Traced, UserSpans
from cotile_proto.v1.trace_pb2 import Phase, Span
from cotiled.config.settings import LiveSettings
from cotiled.tile.scheduling.loop import EventLoop, clock, unlocked
from cotiled.tile.scheduling.scheduler import Dispatch
from cotiled.tile.scheduling.task import Task
from cotiled.tile.scheduling.timeline import Kind, Timeline

#: Spans go to the front when there are this many, or this soon.
_PIECE_SPANS, _PIECE_SECONDS = 256, 0.1
#: The most unfinished requests that a trace ends with.
_MOST_UNFINISHED = 2048
#: The front logs each, and must have time for other things.
_SLOW_A_SECOND = 100


class Recorder:
    """Keeps the timelines. The executor has it only while it is `wanted`, so that it costs nothing otherwise."""

    def __init__(self, loop: EventLoop, settings: LiveSettings, tell_front: Callable[[Response], object]) -> None:
        self._loop, self._settings, self._tell_front = loop, settings, tell_front
        self._users: dict[int, str] = {}
        self._everyone, self._traced = False, frozenset[str]()
        self._unfinished: dict[Timeline, None] = {}
        #: The spans that the front has yet to get, by user.
        self._pieces: dict[str, Response] = {}
        #: When the present second began, how many slow requests it has had, and how many were not reported.
        self._second, self._slow, self._skipped = 0.0, 0, 0

    def admit(self, client: int, user: str, present: Container[int]) -> None:
        """Notes a client's user. Those who left are forgotten only now, since their frees followed their leaving."""
        self._users = {other: name for other, name in self._users.items() if other in present} | {client: user}

    def wanted(self) -> bool:
        return bool(self._everyone or self._traced or self._settings.now.slow_request)

    def records(self, client: int) -> bool:
        return bool(self._settings.now.slow_request) or self._traces(self._users.get(client, ""))

    def _traces(self, user: str) -> bool:
        return self._everyone or user in self._traced

    def trace(self, traced: Traced) -> None:
        """Changes who is traced. First the front gets all that has been recorded, and then what is unfinished."""
        self._send_all()
        now = clock()
        for timeline in islice((each for each in self._unfinished if self._traces(each.user)), _MOST_UNFINISHED):
            span = timeline.span(now)
            span.unfinished = True
            self._add(timeline.user, span)
        self._send_all()
        self._everyone, self._traced = traced.everyone, frozenset(traced.users)

    # Timelines

    def open(self, client: int, kind: str, model: int, phase: Kind, now: float) -> Timeline:
        timeline = Timeline(client, self._users.get(client, ""), kind, model, phase, now)
        self._unfinished[timeline] = None
        return timeline

    def close(self, timeline: Timeline, error: Error | None = None) -> None:
        del self._unfinished[timeline]
        now, traced = clock(), self._traces(timeline.user)
        slow = 0 < self._settings.now.slow_request < now - timeline.began and timeline.client
        if traced or slow:
            span = timeline.span(now)
            span.error = type(error).__name__ if error else ""
            if traced:
                self._add(timeline.user, span)
            if slow:
                self._report_slow(timeline, span)

    def discard(self, timeline: Timeline) -> None:
        del self._unfinished[timeline]

    # Tasks

    def follow(self, task: Task, phase: Kind) -> None:
        """Gives a task a timeline that begins at its arrival. A part of a command list has its list's already."""
        if not task.timeline and self.records(task.client):
            task.timeline = self.open(task.client, task.kind, task.model, phase, task.arrived)
            task.timeline.kernels = task.kernels
            task.watch(self._ended)

    def _ended(self, task: Task) -> None:
        if timeline := task.timeline:
            task.timeline = None
            self.close(timeline, task.error)

    def catch_up(self, unfinished: Iterable[Task], running: Iterable[Dispatch[Task]]) -> None:
        """After a change in who is recorded: gives timelines to the work that is here already, or takes them away."""
        started = {task: dispatch.started for dispatch in running for task in dispatch.works}
        for task in unfinished:
            if not task.timeline:
                self.follow(task, Phase.WAITING_FOR_EARLIER_WORK if task.blockers else Phase.WAITING_FOR_THE_TILE)
                if task.timeline and task in started:
                    task.timeline.enter(Phase.COPYING if task.is_transfer else Phase.RUNNING, started[task])
            elif not self.records(task.client):
                self._unfinished.pop(task.timeline, None)
                task.timeline = None

    @unlocked
    def dispatched(self, dispatch: Dispatch[Task]) -> None:
        tasks, now = dispatch.works, clock()
        for task in tasks:
            if timeline := task.timeline:
                timeline.enter(task.first_phase(), now)
                if len(tasks) > 1 and not task.stream:
                    timeline.batched_with = [other.client for other in tasks if other is not task]

    @unlocked
    def chain_ended(self, dispatch: Dispatch[Task]) -> None:
        """Gives each task its own part of a chain: by the device's clock if there is one, or else an equal part."""
        reached, now = dispatch.reached or len(dispatch.works), clock()
        for index, task in enumerate(dispatch.works):
            if timeline := task.timeline:
                began, timeline.phase = timeline.since, Phase.WAITING_FOR_THE_DRIVER
                if index < reached:
                    each = (now - began) / reached
                    delay, seconds = task.timing or (index * each, each)
                    timeline.enter(task.first_phase(), min(began + delay, now))
                    timeline.enter(Phase.WAITING_FOR_THE_DRIVER, min(began + delay + seconds, now))

    # Reports

    def _add(self, user: str, span: Span) -> None:
        if not self._pieces:
            self._loop.after_seconds(_PIECE_SECONDS, self._send_all)
        if user not in self._pieces:
            self._pieces[user] = Response(spans=UserSpans(user=user))
        spans = self._pieces[user].spans.spans
        spans.append(span)
        if len(spans) >= _PIECE_SPANS:
            self._tell_front(self._pieces.pop(user))

    def _send_all(self) -> None:
        while self._pieces:
            self._tell_front(self._pieces.popitem()[1])

    def _report_slow(self, timeline: Timeline, span: Span) -> None:
        if span.end - self._second > 1:
            self._second, self._slow = span.end, 0
        self._slow += 1
        if self._slow > _SLOW_A_SECOND:
            self._skipped += 1
            return
        timeline.enter(Phase.OMITTED, span.end)
        span.ClearField("phases")
        slow = SlowRequest(span=span, seconds=timeline.seconds, batched_with=timeline.batched_with)
        slow.skipped, self._skipped = self._skipped, 0
        self._tell_front(Response(slow=slow))
