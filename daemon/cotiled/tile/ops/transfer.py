"""Allocating, reading and writing buffers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from cotile_proto.errors import InvalidArgument
from cotile_proto.tensors import codec
from cotile_proto.v1.service_pb2 import Reply
from cotile_proto.v1.tile_pb2 import Handle
from cotiled.drivers.base import Array, Bytes
from cotiled.tile.memory.allocator import Buffer, View
from cotiled.tile.ops.outputs import Answer
from cotiled.tile.scheduling.task import Cost, Task

if TYPE_CHECKING:
    from cotiled.tile.server.client import Client

_BYTES_A_SECOND = 2e9


class Transfer(Task):
    transfer = True

    def __init__(self, client: Client, request: int, size: int) -> None:
        super().__init__(client, client.channel, request, Cost())
        self.cost.seconds = size / _BYTES_A_SECOND


class AllocateTask(Transfer):
    _buffer: Buffer

    def __init__(self, client: Client, request: int, size: int) -> None:
        super().__init__(client, request, size)
        self._size = size

    def execute(self, dispatch: Sequence[Task], wide: bool) -> None:
        self._buffer = self.client.tile.memory.allocate(self.client, self._size, zero=True)

    def answer(self) -> None:
        if self.channel.open and not self.stopped:
            self.client.buffers[self._buffer.handle] = self._buffer
        else:
            self.client.tile.memory.release(self._buffer)
        self.channel.reply(Reply(id=self.request, handle=Handle(handle=self._buffer.handle)))


class _Transfer(Transfer):
    """Comes after the unfinished work that names its buffer, whether that succeeds or not."""

    def __init__(self, client: Client, request: int, view: View) -> None:
        super().__init__(client, request, view.span)
        self._view, self.buffers = view, [view.buffer]

    def _span(self) -> Bytes:
        view = self._view
        if (host := view.buffer.memory.host) is not None:
            return host[view.start : view.start + view.span]
        span = np.empty(view.span, np.uint8)
        if view.span:
            view.buffer.memory.read(view.start, span)
        return span


class ReadTask(_Transfer):
    _answer: Answer

    def execute(self, dispatch: Sequence[Task], wide: bool) -> None:
        self._view.check_unpoisoned()
        reply = Reply(id=self.request)
        packer = codec.Packer(self.client.inline_bytes, self.client.tile.settings.max_request)
        packer.tensor(reply.outputs.values.add().tensor, self._view.over(self._span()))
        self._answer = reply.SerializeToString(), packer.memfd()

    def answer(self) -> None:
        self.channel.send(*self._answer)


class WriteTask(_Transfer):
    def __init__(self, client: Client, request: int, view: View, data: Array) -> None:
        super().__init__(client, request, view)
        view.check_writable()
        if (data.dtype, data.shape) != (view.dtype, view.shape):
            raise InvalidArgument(
                f"the data is {data.dtype} of shape {list(data.shape)}, "
                f"expected {view.dtype} of shape {list(view.shape)}"
            )
        self._data = data

    def execute(self, dispatch: Sequence[Task], wide: bool) -> None:
        view = self._view
        if view.dense:
            span = codec.bytes_of(self._data)
        else:
            span = self._span()
            view.over(span)[...] = self._data
        if view.span and (view.dense or view.buffer.memory.host is None):
            view.buffer.memory.write(view.start, span)

    def answer(self) -> None:
        self._view.written(None)
        super().answer()
