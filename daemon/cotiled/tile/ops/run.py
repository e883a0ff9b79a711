"""A run of a model, alone or merged with others."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

from cotile_proto.errors import Cancelled, Error, RunFailed
from cotile_proto.ipc import packets
from cotile_proto.v1.service_pb2 import Reply
from cotiled.drivers.base import Engine, HostValue
from cotiled.logs import log
from cotiled.tile.ops import batching
from cotiled.tile.ops.outputs import Answer
from cotiled.tile.ops.prepared import PreparedRun
from cotiled.tile.scheduling.executor import client_error_or_exit
from cotiled.tile.scheduling.task import Task

if TYPE_CHECKING:
    from cotiled.tile.server.channel import Channel
    from cotiled.tile.server.client import Client


def _discard(task: Task) -> None:
    """Closes the payload of an answer that will not be sent."""
    packets.close(cast("RunTask", task)._answer[1])


class RunTask(Task):
    engine: Engine
    _answer: Answer = (b"", None)
    _started = _rebuilt = False

    def __init__(self, client: Client, channel: Channel, request: int, plan: PreparedRun) -> None:
        layout = plan.layout
        self.client, self.channel, self.request, self.cost = client, channel, request, layout.cost
        self.plan = plan
        self.model = model = plan.grant.model
        self.counters = model.counters
        if layout.group and not model.not_merged:
            self.group, self.share, self.batchable = layout.group, layout.share, True
        if not plan.repeatable:
            self.buffers = plan.buffers
            self.watchers = [RunTask._settle_buffers]  # type: ignore[list-item]

    def acquire(self) -> bool:
        model, layout = self.model, self.plan.layout
        if engine := model.engine(layout.variant):
            self.engine = engine
            return True
        if not model.wanted(layout.variant) and (warning := model.note_shape_churn(layout.sizes)):
            log.warning(warning, model=model.id, client=self.client.id)
            self.client.channel.reply(Reply(warning=warning))
        model.want(layout.variant, self._engine_came)
        return False

    def _engine_came(self, error: Error | None) -> None:
        if error:
            self._started = True  # A shape that does not compile is a run that fails, as on any other device.
            self.client.tile.cancel(self, error)
        else:
            self.client.tile.unblock(self)

    def execute(self, dispatch: Sequence[Task], wide: bool) -> None:
        if len(dispatch) == 1:
            self._deliver(self._run(wide))
            return
        tasks = cast("Sequence[RunTask]", dispatch)
        merged = batching.run_merged(self.model, [task.plan for task in tasks], wide)
        if merged:
            with self.client.tile.lock:
                for task in tasks:
                    self.client.tile.statistics.count_merged(task)
        for index, task in enumerate(tasks):
            try:  # If the merged run failed, each runs alone, so that only a bad request fails.
                task._started = True
                task._deliver(merged[index] if merged else task._run(wide))
            except Exception as error:
                task.error = client_error_or_exit(error)

    def _run(self, wide: bool) -> list[HostValue]:
        self._started = True
        call = self.plan.call(self.engine)
        if self.stopped:
            raise Cancelled("the run was stopped")  # Not `stopped` itself: a traceback on that would hold the plan.
        return call.run(wide)

    def _deliver(self, results: list[HostValue]) -> None:
        self._answer = self.plan.delivery.deliver(results, self.request)

    def ended_with(self, answer: Answer | None, error: Error | None) -> None:
        """For a run that began before it was a task."""
        self._answer, self.error = answer or self._answer, self.error or error

    def stop(self) -> bool:
        """It fails even if the engine gets to the end first, so what `cancel` answered is always true."""
        self.plan.stop()
        self.error = self.stopped
        self.watchers = [*(watcher for watcher in self.watchers if watcher is not _discard), _discard]
        return True

    def again(self) -> bool:
        """A cache entry can load and then throw. It is compiled afresh, once, and the run tried on that."""
        model, variant = self.model, self.plan.layout.variant
        if self._rebuilt or not isinstance(self.error, RunFailed):
            return False
        if model.engines.get(variant) is not self.engine:  # It was replaced while this waited or ran.
            self.client.tile.after_reading(lambda: self._engine_came(None))
        elif variant in model.unverified:
            model.want(variant, self._engine_came, rebuild=True)
        else:
            return False
        self._rebuilt = True
        return True

    def answer(self) -> None:
        if self.model.unverified:
            self.model.unverified.discard(self.plan.layout.variant)
        self.channel.send(*self._answer)

    def _settle_buffers(self) -> None:
        client, delivery = self.client, self.plan.delivery
        for buffer in delivery.allocated:
            if buffer.handle in delivery.handed and self.channel.open and not self.error:
                client.buffers[buffer.handle] = buffer
            else:
                client.tile.memory.release(buffer)
        if self._started:
            for view in self.plan.into.values():
                view.written(self.error)
