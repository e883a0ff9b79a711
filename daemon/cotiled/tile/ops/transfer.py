"""Allocating, reading and writing buffers."""

from collections.abc import Sequence
from typing import Self

from cotile_proto.tensors import checks, codec
from cotile_proto.v1.service_pb2 import Reply
from cotile_proto.v1.tile_pb2 import Handle
from cotiled.drivers.memory import Array
from cotiled.tile.memory.buffer import Buffer
from cotiled.tile.memory.handles import BufferTable
from cotiled.tile.memory.view import View
from cotiled.tile.ops.outputs import INLINE_BYTES, Answer
from cotiled.tile.scheduling.cost import Cost
from cotiled.tile.scheduling.loop import unlocked
from cotiled.tile.scheduling.task import Replies, Task

_BYTES_A_SECOND, _LEAST_SECONDS = 2e9, 2e-5


def transfer_cost(size: int) -> Cost:
    return Cost(_LEAST_SECONDS + size / _BYTES_A_SECOND)


class Transfer(Task):
    is_transfer = True

    def __init__(self, replies: Replies, request: int, size: int) -> None:
        super().__init__(replies, request, transfer_cost(size))


class AllocateTask(Transfer):
    kind = "allocate"
    _buffer: Buffer

    def __init__(self, replies: Replies, request: int, size: int, buffers: BufferTable) -> None:
        super().__init__(replies, request, size)
        self._size, self._buffers = size, buffers

    @unlocked
    def execute(self, tasks: Sequence[Self], contended: bool) -> None:
        [self._buffer] = self._buffers.allocate(self._size, zero=True)

    def answer(self) -> None:
        self._buffers.settle([self._buffer], delivered=self.replies.open and not self.stopped)
        self.replies.send(Reply(id=self.request, handle=Handle(handle=self._buffer.handle)).SerializeToString())


class _ViewTransfer(Transfer):
    def __init__(self, replies: Replies, request: int, view: View, buffers: BufferTable) -> None:
        super().__init__(replies, request, view.nbytes)
        self._view, self._buffers, self.resources = view, buffers, [view.buffer]


class ReadTask(_ViewTransfer):
    kind = "read"
    _result: Answer

    @unlocked
    def execute(self, tasks: Sequence[Self], contended: bool) -> None:
        self._view.check_unpoisoned()
        reply, packer = Reply(id=self.request), codec.Packer(INLINE_BYTES, self._view.nbytes)
        packer.tensor(reply.outputs.values.add().tensor, self._buffers.fetch(self._view.tensor()))
        self._result = reply.SerializeToString(), packer.memfd()

    def answer(self) -> None:
        self.answer_with(*self._result)


class WriteTask(_ViewTransfer):
    kind = "write"

    def __init__(self, replies: Replies, request: int, view: View, data: Array, buffers: BufferTable) -> None:
        super().__init__(replies, request, view, buffers)
        view.check_writable()
        checks.check_alike("the data", data, view)
        self._data = data

    @unlocked
    def execute(self, tasks: Sequence[Self], contended: bool) -> None:
        self._buffers.copy(self._view.tensor(), self._data)

    def answer(self) -> None:
        self._view.note_write(None)
        super().answer()
