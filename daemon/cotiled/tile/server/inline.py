"""The inline fast path: a short run that repeats on a lane is run the moment it is read, if the tile is idle.

There is then nothing to schedule, order or fence, and making a task of it would cost more than the run. If it
fails, or lasts until another thread comes to the tile, it is made a task after all. The one hook that this needs
is `EventLoop.run_inline`.
"""

from collections.abc import Callable, Sequence
from typing import Any

from cotile_proto.errors import Error
from cotile_proto.v1.service_pb2 import Reply
from cotile_proto.v1.trace_pb2 import Phase
from cotiled.drivers.base import Engine
from cotiled.tile.ops.outputs import Answer
from cotiled.tile.ops.prepared import PreparedRun
from cotiled.tile.ops.run import RunTask
from cotiled.tile.scheduling.executor import Executor
from cotiled.tile.scheduling.loop import SHORT, clock, unlocked
from cotiled.tile.scheduling.scheduler import Dispatch
from cotiled.tile.scheduling.stats import Counters, count
from cotiled.tile.scheduling.task import RUNNING, Task, client_error_or_exit
from cotiled.tile.scheduling.timeline import Timeline, run_recorded
from cotiled.tile.server.channel import Channel
from cotiled.tile.server.submissions import SubmissionOptions

#: An uncontended run takes every core, so others would wait for it even if they were read meanwhile.
_UNCONTENDED_SECONDS = 0.008


class RepeatedRun:
    """A prepared run that a lane may ask for again."""

    _lane: Channel
    _began: float
    _slots: int
    _engine: Engine
    _contended: bool
    _answer: Answer | None
    _error: Error | None
    _dispatch: Dispatch[Task] | None = None

    def __init__(
        self,
        prepared: PreparedRun,
        options: SubmissionOptions,
        executor: Executor,
        counters: Sequence[Counters],
        submit: Callable[[Channel], RunTask],
    ) -> None:
        """`submit` makes a task of the run in the ordinary way."""
        self.prepared, self._flow, self._executor, self._submit = prepared, options.flow, executor, submit
        self._model, plan = prepared.handle.model, prepared.plan
        self._counters, self._own_engine, self._timed = counters, prepared.handle.own_engine, options.timed
        # The scheduler must see what it may batch or rank, and the front must hear of a retry.
        special = plan.group or plan.variant or options.retries or options.after or options.flow.weight != 1
        expires_soon = 0 < options.timeout < 2 * _UNCONTENDED_SECONDS  # Sooner than a timer would be heard.
        self._eligible = not (special or expires_soon or options.in_queue)

    def repeat(self, lane: Channel) -> None:
        executor, scheduler, cost = self._executor, self._executor.scheduler, self.prepared.plan.cost
        began = clock()
        brief = cost.seconds < SHORT or (
            cost.seconds < _UNCONTENDED_SECONDS
            and scheduler.slots_are_cores
            and scheduler.is_uncontended(self._flow, began)
        )
        if not (brief and self._eligible) or self._model.unverified or not executor.is_idle():
            self._submit(lane)
            return
        self._lane, self._began, self._slots = lane, began, scheduler.bypass(self._flow, began)
        self._engine = self._own_engine or self._model.engines[()]
        self._contended = scheduler.slots_are_cores and self._slots == 1
        undisturbed = executor.loop.run_inline(self._run, self._register, began)
        now = clock()
        if undisturbed and self._answer:
            lane.send(*self._answer)
            cost.learn(took := now - began)
            count(self._counters, took * self._slots / scheduler.slots, took)
            return
        if undisturbed:
            self._register()
        dispatch, self._dispatch = self._dispatch, None
        assert dispatch
        task = dispatch.works[0]
        assert isinstance(task, RunTask)
        task.result, task.error = self._answer or task.result, task.error or self._error
        executor.complete(dispatch, now)

    @unlocked
    def _run(self) -> None:
        prepared, contended = self.prepared, self._contended
        try:
            self._answer, self._error = prepared.outputs.deliver(prepared.call(self._engine).run(contended), 0), None
        except Exception as error:
            self._answer, self._error = None, client_error_or_exit(error)

    def _register(self) -> Task:
        """Makes a running task of the run that has begun."""
        task = self._submit(self._lane)
        task.state, task.arrived = RUNNING, self._began
        self._dispatch = self._executor.scheduler.adopt(task, self._slots, self._began)
        return task


class TimedRun(RepeatedRun):
    """A repeated run that is recorded, or whose reply has its timing. An ordinary one pays for neither."""

    _timeline: Timeline | None = None
    _registered = False

    def __init__(self, client: int, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._client = client

    def repeat(self, lane: Channel) -> None:
        self._timeline, self._registered = None, False
        if not ((recorder := self._executor.recorder) and recorder.records(self._client)):
            super().repeat(lane)
            return
        timeline = self._timeline = recorder.open(self._client, "run", self._model.id, Phase.COPYING, clock())
        try:
            super().repeat(lane)
        finally:
            if not self._registered:
                (recorder.close if timeline.inline else recorder.discard)(timeline)

    @unlocked
    def _run(self) -> None:
        prepared, contended = self.prepared, self._contended
        if timeline := self._timeline:
            timeline.inline = True
        try:
            call = prepared.call(self._engine)
            results = run_recorded(call, contended, [timeline]) if timeline else call.run(contended)
            message, fd = prepared.outputs.deliver(results, 0)
            if self._timed:
                message += Reply(timings=(0.0, clock() - self._began)).SerializeToString()
            self._answer, self._error = (message, fd), None
        except Exception as error:
            self._answer, self._error = None, client_error_or_exit(error)

    def _register(self) -> Task:
        task = super()._register()
        task.timed = False  # `_run` sees to that.
        if (recorder := self._executor.recorder) and task.timeline and self._timeline:
            recorder.discard(task.timeline)
            task.timeline, self._registered = self._timeline, True
        return task
