"""A run of a model, by itself or in a batch."""

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property, partial
from typing import Any, Self

from cotile_proto.errors import Cancelled, Error, RunFailed
from cotile_proto.ipc import packets
from cotile_proto.v1.trace_pb2 import Phase
from cotiled.drivers.base import Engine, Operation, Stream, Value
from cotiled.logs import log
from cotiled.tile.ops.batcher import Choice, Traits
from cotiled.tile.ops.batching import Batch, traits_of
from cotiled.tile.ops.outputs import Answer
from cotiled.tile.ops.prepared import PreparedRun
from cotiled.tile.scheduling.chains import stream_share
from cotiled.tile.scheduling.loop import clock, unlocked
from cotiled.tile.scheduling.task import Replies, Resume, Task, client_error_or_exit
from cotiled.tile.scheduling.timeline import Kind, run_recorded

#: What a run fills of a batch if its inputs have no first axis in common.
_LEAST_SHARE = 1 / 64


class RunTask(Task):
    kind = "run"
    _engine: Engine
    #: The reply, once the run has succeeded.
    result: Answer = (b"", None)
    _started = _rebuilt = _delivering = False
    #: While the batch that it is part of runs: that batch, and the tasks that must all be stopped before it is.
    _batch: "tuple[Batch, Sequence[RunTask]] | None" = None
    _choice: Choice

    def __init__(self, replies: Replies, request: int, prepared: PreparedRun, warn: Callable[[str], object]) -> None:
        """`warn` sends the client a warning."""
        plan = prepared.plan
        self.replies, self.request, self.cost = replies, request, plan.cost
        self.prepared, self._warn = prepared, warn
        self._model = model = prepared.handle.model
        # A batch is made on the host, so a run that reads or writes device memory is in none.
        asked = prepared.handle.batching and (prepared.repeatable or not prepared.new_buffers.on_device)
        if asked and plan.share >= 1:
            model.batcher.note_too_large()
        elif asked and not prepared.has_deferred and model.batcher.may_batch(stackable=bool(plan.group)):
            self.group, self.share, self.batchable = model.batcher, plan.share or _LEAST_SHARE, True
        if not prepared.repeatable:
            self.resources = prepared.buffers
            self.watchers = [_settle_buffers]
        if prepared.has_deferred or len(plan.dtypes) < len(plan.outputs):  # It has strings, sequences or maps.
            self.is_serial = True

    @cached_property
    def traits(self) -> Traits:
        return traits_of(self.prepared, self._engine)

    @property
    def model(self) -> int:
        return self._model.id

    def first_phase(self) -> Kind:
        return Phase.RUNNING if self.stream else Phase.COPYING

    def _enter(self, phase: Kind) -> None:
        if timeline := self.timeline:
            timeline.enter(phase, clock())

    def lead(self, choice: Choice) -> None:
        self._choice = choice

    def use_stream(self, stream: Stream, queue: Hashable) -> None:
        """Lets it share a dispatch with the work that it follows."""
        self.stream, self.group, self.share, self.batchable = stream, queue, stream_share(self.cost), False

    def is_ready(self) -> bool:
        if engine := self.prepared.handle.own_engine or self._model.engine(self.prepared.plan.variant):
            self._engine = engine
        return bool(engine)

    def wait(self, resume: Resume) -> None:
        model, plan = self._model, self.prepared.plan
        if not model.is_wanted(plan.variant) and (warning := model.note_shape_churn(plan.sizes)):
            log.warning(warning, model=model.id)
            self._warn(warning)
        self._enter(Phase.WAITING_FOR_A_COMPILE)
        model.want(plan.variant, came := partial(self._engine_came, resume), self.client)
        self.watch(lambda _: model.withdraw(plan.variant, came))

    def _engine_came(self, resume: Resume, error: Error | None) -> None:
        if error:
            self._started = True  # A shape that does not compile is a run that fails, as on any other device.
        for warning in self._model.warnings.get(self.prepared.plan.variant, ()):
            self._warn(warning)
        resume(error)

    @unlocked
    def execute(self, tasks: Sequence[Self], contended: bool) -> None:
        if len(tasks) == 1:
            try:
                self._deliver(self._run(contended))
            finally:
                if self.prepared.has_deferred:
                    self.prepared.forget_inputs()
            return
        batch = Batch(self._model, self._choice, [timeline for task in tasks if (timeline := task.timeline)])
        # In a selective batch one request's loop may never end, so the others run again without it.
        selective = bool(self._choice.variant)
        del self._choice  # It holds an engine, which may be dropped.
        for task in tasks:
            task._batch = batch, () if selective else tasks
        try:
            wanted = not (any if selective else all)(task.stopped for task in tasks)
            shares = batch.run([task.prepared for task in tasks], contended) if wanted else None
        finally:
            for task in tasks:
                task._batch, task._started = None, True
        if not shares:
            for task in tasks:
                task._enter(Phase.WAITING_FOR_THE_TILE)
        for index, task in enumerate(tasks):
            try:  # If the batch failed, each runs by itself, so that only a bad request fails.
                if not task.stopped:
                    task.batched = bool(shares)
                    task._deliver(shares[index] if shares else task._run(contended))
            except Exception as error:
                task.error = client_error_or_exit(error)
            if not shares:
                task._enter(Phase.WAITING_FOR_THE_TILE)
        if not shares and not any(task.error or task.stopped for task in tasks):
            batch.note_futile()

    @unlocked
    def operation(self) -> Operation:
        self._started = True
        return self.prepared.call(self._engine).unwrapped()

    @unlocked
    def conclude(self) -> None:
        self._deliver(list(self.prepared.outputs.targets().values()))

    @unlocked
    def _run(self, contended: bool) -> list[Value]:
        self._started = True
        call = self.prepared.call(self._engine)
        if self.stopped:
            raise Cancelled("the run was stopped")  # Not `stopped` itself: a traceback on that would hold the arrays.
        if timeline := self.timeline:
            return run_recorded(call, contended, [timeline])
        return call.run(contended)

    @unlocked
    def _deliver(self, results: list[Any]) -> None:
        self._delivering = True
        self.result = self.prepared.outputs.deliver(results, self.request)

    def stop(self) -> bool:
        """Stops the engine. The run fails even if that gets to the end first, so what `cancel` answered is true."""
        if self.stream:
            return False
        self.prepared.stop()
        if (running := self._batch) and all(task.stopped for task in running[1]):
            running[0].stop()
        self.error = self.stopped
        self.watchers = [*(watcher for watcher in self.watchers if watcher is not _discard_result), _discard_result]
        return True

    def can_repeat(self) -> bool:
        """Whether a second try would not show, as it would in random draws or in a buffer that is read and written."""
        in_place = self._delivering and self.prepared.into
        return not (in_place or (self._started and self._model.record.HasField("random")))

    def retry(self, resume: Resume) -> bool:
        """Tries again without the stream, which needs every shape foreseen; or on an entry that is compiled afresh."""
        model, variant = self._model, self.prepared.plan.variant
        if self.stream:
            self.stream, self.group = None, None
            model.resume_soon(resume)
            return True
        if self._rebuilt or model.record.HasField("random") or not isinstance(self.error, RunFailed):
            return False
        if model.engines.get(variant) is not self._engine:  # It was replaced while this waited or ran.
            model.resume_soon(resume)
        elif variant in model.unverified:
            model.want(variant, resume, rebuild=True)
        else:
            return False
        self._rebuilt = True
        return True

    def answer(self) -> None:
        if self._model.unverified:
            self._model.unverified.discard(self.prepared.plan.variant)
        if (handle := self.prepared.handle).expects_batching and (why := self._batching_obstacle()):
            handle.expects_batching = False
            self._warn(f"the model {handle.label} gets no batching: {why}")
        self.answer_with(*self.result)

    def _batching_obstacle(self) -> str:
        if self.exclusive and not (self.announce or self.given_room):
            return "under sync-each, every run has the tile to itself"
        return self.prepared.handle.batching_obstacle or self._model.batcher.obstacle()


def _settle_buffers(task: Task) -> None:
    assert isinstance(task, RunTask)
    task.prepared.new_buffers.settle(delivered=task.replies.open and not task.error)
    if task._started:
        for view in task.prepared.into.values():
            view.note_write(task.error)


def _discard_result(task: Task) -> None:
    """Closes the payload of a reply that will not be sent."""
    assert isinstance(task, RunTask)
    packets.close(task.result[1])
