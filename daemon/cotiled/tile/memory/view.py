"""A tensor that lies in a device buffer."""

import math

import numpy as np

from cotile_proto.errors import Error, InvalidArgument
from cotile_proto.tensors import checks, codec, dtypes
from cotile_proto.v1.values_pb2 import Tensor
from cotiled.drivers.base import Array, Bytes
from cotiled.tile.memory.buffer import Buffer


class View:
    """Elements of a buffer, checked to lie inside it. It never changes, so it needs no lock."""

    def __init__(self, buffer: Buffer, tensor: Tensor, limit: int) -> None:
        if tensor.dtype == dtypes.STRING:
            raise InvalidArgument("a device buffer holds numbers, not strings")
        self.buffer, self.dtype = buffer, dtypes.to_numpy(tensor.dtype)
        itemsize = self.dtype.itemsize
        self.shape = codec.checked_shape(tensor.shape, itemsize)
        self.nbytes = math.prod(self.shape) * itemsize
        codec.check_size("the view takes", self.nbytes, limit)
        strides, offset = tuple(tensor.buffer.strides), tensor.buffer.offset
        first, end = checks.view_span(self.shape, strides, offset, buffer.size // itemsize)
        self.dense = checks.is_dense(self.shape, strides)
        #: The bytes of the buffer that it reaches.
        self.start, self.span = first * itemsize, (end - first) * itemsize
        self._origin = (offset - first) * itemsize
        self._strides = [stride * itemsize if self.shape[axis] > 1 else 0 for axis, stride in enumerate(strides)]

    def over(self, span: Bytes) -> Array:
        """The view, laid over the bytes that it reaches or over a copy of them."""
        if self.dense:
            return span.view(self.dtype).reshape(self.shape)
        return np.ndarray(self.shape, self.dtype, span, self._origin, self._strides)

    def array(self) -> Array:
        memory = self.buffer.memory.host
        assert memory is not None
        return self.over(memory[self.start : self.start + self.span])

    def check_unpoisoned(self) -> None:
        self.buffer.check_unpoisoned(self.start, self.start + self.span)

    def note_write(self, error: Error | None) -> None:
        self.buffer.note_write(self.start, self.start + self.span, error)

    def check_writable(self) -> None:
        """Refuses a view that has one element in two places."""
        reach = 0
        for stride, size in sorted(zip(map(abs, self._strides), self.shape, strict=False)):
            if size > 1 and stride <= reach and not self.dense:
                raise InvalidArgument("a view whose elements may overlap cannot be written to")
            reach += stride * (size - 1)
