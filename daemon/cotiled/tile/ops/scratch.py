"""The buffers that a run allocates for itself: those that it keeps for the client, and its scratch memory."""

import math
from typing import Any

import numpy as np

from cotile_proto.tensors import dtypes
from cotile_proto.tensors.shapes import Shape
from cotiled.drivers.memory import AnyTensor, TensorRef
from cotiled.tile.memory.buffer import Buffer
from cotiled.tile.memory.handles import BufferTable
from cotiled.tile.memory.view import View
from cotiled.tile.scheduling.loop import unlocked


def can_stay(tensor: AnyTensor) -> bool:
    """Whether it is on the device, and an engine can take such a tensor there."""
    return isinstance(tensor, TensorRef) and tensor.size > 0 and dtypes.from_numpy(tensor.dtype).bits >= 8


class RunBuffers:
    def __init__(self, table: BufferTable) -> None:
        self._table, self._driver, self.copy, self.fetch = table, table.driver, table.copy, table.fetch
        self.on_device = table.driver.has_memory
        self._allocated: list[list[Buffer]] = []
        #: The handles that the reply names.
        self.named: set[int] = set()

    @unlocked
    def allocate(self, shape: Shape, dtype: np.dtype[Any], *, zero: bool = False) -> tuple[int, AnyTensor]:
        """A new buffer's handle, and its elements."""
        [handle], [elements] = self.allocate_alike(shape, dtype, 1, zero=zero)
        return handle, elements

    @unlocked
    def allocate_alike(
        self, shape: Shape, dtype: np.dtype[Any], count: int, *, zero: bool = False
    ) -> tuple[list[int], list[AnyTensor]]:
        """The handles of so many new buffers, and their elements. A reply names all of them or none."""
        self._allocated.append(buffers := self._table.allocate(math.prod(shape) * dtype.itemsize, count, zero=zero))
        return [buffer.handle for buffer in buffers], [
            TensorRef(buffer.memory, 0, dtype, shape)
            if (host := buffer.memory.host) is None
            else np.ndarray(shape, dtype, host)
            for buffer in buffers
        ]

    def can_read(self, view: View) -> bool:
        """Whether an engine can be bound to a view in device memory, where it lies."""
        alignment = self._driver.alignment
        return view.dense and not (view.start % alignment if alignment else view.start)

    def can_write(self, view: View, size: int) -> bool:
        """Whether it can also write so many bytes there, and leave the rest of the buffer as it is."""
        return self.can_read(view) and (not size % self._driver.write_unit or view.start + size == view.buffer.size)

    def settle(self, *, delivered: bool) -> None:
        """Gives the client the new buffers that a delivered reply names, and releases the rest."""
        for buffers in self._allocated:
            self._table.settle(buffers, delivered=delivered and buffers[0].handle in self.named)
