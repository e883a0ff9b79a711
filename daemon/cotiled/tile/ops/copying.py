"""Copies and fills, which stay on the device."""

import numpy as np

from cotile_proto.errors import InvalidArgument
from cotile_proto.tensors import checks
from cotile_proto.v1.tile_pb2 import Copy, Fill
from cotile_proto.v1.values_pb2 import Tensor
from cotiled.drivers.base import Operation, Stream
from cotiled.drivers.memory import TensorRef
from cotiled.drivers.spec import KERNELS
from cotiled.tile.memory.handles import BufferTable
from cotiled.tile.ops.command import PreparedCommand
from cotiled.tile.ops.scratch import RunBuffers
from cotiled.tile.ops.transfer import transfer_cost
from cotiled.tile.scheduling.loop import unlocked

#: Where no stream can fill device memory, so many elements come from the host. The rest are copies of those.
_FIRST_ELEMENTS = 16384


class _Writing(PreparedCommand):
    _operation: Operation | None = None

    def __init__(self, target: Tensor, buffers: BufferTable) -> None:
        self._target = view = buffers.view(target, stays=True)
        view.check_writable()
        self.cost, self.buffers, self.filled = transfer_cost(view.nbytes), [view.buffer], [view]
        self.streams = KERNELS in buffers.driver.device.capabilities


class PreparedCopy(_Writing):
    kind = "copy"

    def __init__(self, message: Copy, buffers: BufferTable) -> None:
        super().__init__(message.target, buffers)
        self._source = source = buffers.view(message.source, stays=True)
        checks.check_alike("the source", source, self._target)
        self.buffers = [*self.buffers, source.buffer]
        self._overlap = source.overlaps(self._target)
        self.streams = self.streams and not self._overlap

    @unlocked
    def operation(self, stream: Stream) -> Operation:
        self._source.check_unpoisoned()
        self._operation = self._operation or stream.copy(self._target.ref, self._source.ref)
        return self._operation

    @unlocked
    def execute(self, scratch: RunBuffers) -> None:
        self._source.check_unpoisoned()
        source = self._source.tensor()
        if self._overlap:
            _, between = scratch.allocate(source.shape, source.dtype)
            scratch.copy(between, source)
            source = between
        scratch.copy(self._target.tensor(), source)


class PreparedFill(_Writing):
    kind = "fill"

    def __init__(self, message: Fill, buffers: BufferTable) -> None:
        super().__init__(message.target, buffers)
        self._element, dtype = message.element.value, self._target.dtype
        if len(self._element) != dtype.itemsize:
            raise InvalidArgument(f"an element of {dtype} has {dtype.itemsize} bytes, not {len(self._element)}")

    @unlocked
    def operation(self, stream: Stream) -> Operation:
        self._operation = self._operation or stream.fill(self._target.ref, self._element)
        return self._operation

    @unlocked
    def execute(self, scratch: RunBuffers) -> None:
        target = self._target.tensor()
        if isinstance(target, np.ndarray):
            target[...] = np.frombuffer(self._element, target.dtype)[0]
        elif target.strides:
            _, dense = scratch.allocate(target.shape, target.dtype)
            assert isinstance(dense, TensorRef)
            self._fill_dense(dense, scratch)
            scratch.copy(target, dense)
        else:
            self._fill_dense(target, scratch)

    def _fill_dense(self, target: TensorRef, scratch: RunBuffers) -> None:
        def part(start: int, count: int) -> TensorRef:
            return target._replace(offset=target.offset + start * target.dtype.itemsize, shape=(count,))

        done = min(target.size, _FIRST_ELEMENTS)
        scratch.copy(part(0, done), np.frombuffer(self._element * done, target.dtype))
        while count := min(done, target.size - done):
            scratch.copy(part(done, count), part(0, count))
            done += count
