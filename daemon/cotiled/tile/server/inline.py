"""Plain runs on a lane.

A short one that repeats is run the moment it is read, if the tile has nothing else to do. There is then
nothing to schedule, order or fence, and making a task of it would cost more than the run. If it fails, or
lasts until another thread comes to the tile, it is made a task after all.
"""

from cotiled.tile.ops.prepared import PreparedRun
from cotiled.tile.ops.run import RunTask
from cotiled.tile.scheduling.executor import client_error_or_exit
from cotiled.tile.scheduling.loop import SHORT, clock
from cotiled.tile.scheduling.scheduler import Dispatch
from cotiled.tile.scheduling.task import RUNNING, Task
from cotiled.tile.server import submissions
from cotiled.tile.server.channel import Channel
from cotiled.tile.server.client import Client

#: A lone client's run takes every core, so others would wait for it even if they were read meanwhile.
_LONE = 0.008


class LaneRun:
    _dispatch: Dispatch[Task]

    def __init__(self, client: Client, plan: PreparedRun, terms: submissions.SubmissionOptions) -> None:
        self._client, self._plan, self._terms = client, plan, terms
        self._tile, self._model, self._cost = client.tile, plan.grant.model, plan.layout.cost
        # The scheduler must see what it may merge or rank, and the front must hear of a retry.
        special = plan.layout.group or plan.layout.variant or terms.retries or terms.after
        special = special or 0 < terms.timeout < 2 * _LONE  # It could expire before a timer would be heard.
        self._ordinary = not special and terms.queue is client.loose and terms.flow.weight == 1

    def submit(self, lane: Channel, weight: int = 0) -> RunTask:
        client, plan = self._client, self._plan
        task = client.lanes[lane] = RunTask(client, lane, 0, plan)
        task.watch(self._ended)
        plan.busy = True
        submissions.submit(client, task, self._terms, plan.grant, weight)
        return task

    def _ended(self, task: Task) -> None:
        """A call that was told to stop is spent, so its plan stays busy and is replaced."""
        self._plan.busy = task.stopped is not None
        if task.channel.open:
            self._client.lanes[task.channel] = None

    def again(self, lane: Channel) -> None:
        tile, plan, model = self._tile, self._plan, self._model
        began, seconds, flow = clock(), self._cost.seconds, self._terms.flow
        brief = seconds < SHORT or (seconds < _LONE and tile.driver.widens and tile.scheduler.is_lone(flow, began))
        if not (brief and self._ordinary) or model.unverified or tile.is_occupied():
            self.submit(lane)
            return
        engine, answer, error = model.engines[()], None, None
        width = tile.scheduler.width_if_idle(flow, began)
        self._out = lane, began, width
        tile.loop.step_out(began, self._declare)
        try:
            answer = plan.delivery.deliver(plan.call(engine).run(tile.is_wide(width)), 0)
        except Exception as failure:
            error = client_error_or_exit(failure)
        undeclared = tile.loop.step_in()
        now = clock()
        if undeclared and answer:
            lane.send(*answer)
            took = now - began
            self._cost.learn(took)
            tile.statistics.count(
                self._client.counters, model.counters, took * width / tile.scheduler.lanes, took, False
            )
            return
        if undeclared:
            self._declare()
        dispatch, task = self._dispatch, self._dispatch.works[0]
        del self._dispatch
        assert isinstance(task, RunTask)
        task.ended_with(answer, error)
        tile.complete(dispatch, now)

    def _declare(self) -> None:
        lane, began, width = self._out
        task = self.submit(lane)
        task.state, task.arrived = RUNNING, began
        self._dispatch = self._tile.scheduler.seize(task, width, began)
