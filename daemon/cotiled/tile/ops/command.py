"""Commands: work that is prepared once, and may be done many times, by itself or in a command list."""

from collections.abc import Callable, Hashable, Sequence
from typing import Self

from cotile_proto.v1.trace_pb2 import Phase
from cotiled.drivers.base import Operation, Series, Stream
from cotiled.tile.memory.buffer import Buffer
from cotiled.tile.memory.handles import BufferTable
from cotiled.tile.memory.view import View
from cotiled.tile.ops.scratch import RunBuffers
from cotiled.tile.scheduling.chains import stream_share
from cotiled.tile.scheduling.cost import Cost
from cotiled.tile.scheduling.loop import unlocked
from cotiled.tile.scheduling.task import Replies, Task
from cotiled.tile.scheduling.timeline import Kind


class PreparedCommand:
    """A command that is checked, and bound to its buffers."""

    #: What a trace calls it.
    kind: str
    cost: Cost
    buffers: Sequence[Buffer] = ()
    #: What it fills whole.
    filled: Sequence[View] = ()
    kernels: Sequence[str] = ()
    prints = False
    #: Whether a stream takes its `operation`. If not, `execute` does it.
    streams = True

    @unlocked
    def operation(self, stream: Stream) -> Operation:
        raise NotImplementedError

    @unlocked
    def execute(self, scratch: RunBuffers) -> None:
        raise NotImplementedError


class PreparedSeries(PreparedCommand):
    """Commands for a stream, in order and `times` over. They take the same buffers as the list that they are of."""

    kind = "command list"

    def __init__(self, steps: Sequence[PreparedCommand], times: int, buffers: Sequence[Buffer]) -> None:
        self._steps, self._times, self.buffers = steps, times, buffers
        self._foreseen = times * sum(step.cost.seconds for step in steps)
        self.cost = Cost(self._foreseen)
        self.filled = [view for step in steps for view in step.filled]
        self.kernels = [name for step in steps for name in step.kernels]
        self.prints = any(step.prints for step in steps)

    @unlocked
    def operation(self, stream: Stream) -> Operation:
        return Series([step.operation(stream) for step in self._steps], self._times)

    def learn(self) -> None:
        """Passes what the whole has taken on to the steps' costs, in proportion."""
        for cost in {step.cost for step in self._steps} if self.cost.known and self._foreseen else ():
            cost.learn(cost.seconds * self.cost.seconds / self._foreseen)


class StreamTask(Task):
    """A command that goes to a stream."""

    stream: Stream

    def __init__(
        self,
        replies: Replies,
        request: int,
        prepared: PreparedCommand,
        stream: Stream,
        group: Hashable,
        on_print: Callable[[str], object],
    ) -> None:
        self.replies, self.request, self.cost = replies, request, prepared.cost
        self._prepared, self.stream, self.resources, self.group = prepared, stream, prepared.buffers, group
        self.share, self.kernels = stream_share(prepared.cost), prepared.kernels
        if prepared.prints:
            self.on_print = on_print
        if prepared.filled and any(buffer.is_poisoned() for buffer in prepared.buffers):
            self.share = 1.0  # What follows must find the poison gone, and so cannot be in the same chain.

    @property
    def kind(self) -> str:
        return self._prepared.kind

    def first_phase(self) -> Kind:
        return Phase.RUNNING if self.kernels else Phase.COPYING

    @unlocked
    def operation(self) -> Operation:
        return self._prepared.operation(self.stream)

    def answer(self) -> None:
        for view in self._prepared.filled:
            view.note_write(None)
        self.replies.acknowledge(self.request, self.timing)


class BlockingTask(Task):
    """A copy or a fill that no stream takes."""

    is_transfer = True

    def __init__(self, replies: Replies, request: int, prepared: PreparedCommand, buffers: BufferTable) -> None:
        super().__init__(replies, request, prepared.cost)
        self._prepared, self.resources = prepared, prepared.buffers
        self._scratch = scratch = RunBuffers(buffers)
        self.watch(lambda _: scratch.settle(delivered=False))

    @property
    def kind(self) -> str:
        return self._prepared.kind

    @unlocked
    def execute(self, tasks: Sequence[Self], contended: bool) -> None:
        self._prepared.execute(self._scratch)

    def answer(self) -> None:
        for view in self._prepared.filled:
            view.note_write(None)
        super().answer()
