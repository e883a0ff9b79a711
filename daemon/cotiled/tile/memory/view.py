"""A tensor that lies in a device buffer."""

import math
from types import SimpleNamespace
from typing import Any, NamedTuple, Self

import numpy as np

from cotile_proto.errors import Error, InvalidArgument
from cotile_proto.tensors import checks, codec, dtypes
from cotile_proto.tensors.shapes import Shape
from cotile_proto.v1.values_pb2 import Tensor
from cotiled.drivers.memory import AnyTensor, Array, TensorRef
from cotiled.tile.memory.buffer import Buffer


class Layout(NamedTuple):
    """Where a tensor's elements lie in a buffer, in bytes."""

    dtype: np.dtype[Any]
    shape: Shape
    nbytes: int
    #: The first byte that it reaches, and how far it goes from there.
    start: int
    span: int
    #: Of its first element.
    offset: int
    #: Empty if it is dense.
    strides: Shape

    @classmethod
    def checked(cls, tensor: Tensor, buffer_size: int, limit: int) -> Self:
        if tensor.dtype == dtypes.STRING:
            raise InvalidArgument("a device buffer holds numbers, not strings")
        itemsize = (dtype := dtypes.to_numpy(tensor.dtype)).itemsize
        shape = codec.checked_shape(tensor.shape[:], itemsize)
        codec.check_size("the view takes", nbytes := math.prod(shape) * itemsize, limit)
        strides, offset = tuple((place := tensor.buffer).strides[:]), place.offset
        first, end = checks.view_span(shape, strides, offset, buffer_size // itemsize)
        steps: Shape = ()
        if strides and not checks.is_dense(shape, strides):
            steps = tuple(step * itemsize * (size > 1) for step, size in zip(strides, shape, strict=True))
        return cls(dtype, shape, nbytes, first * itemsize, (end - first) * itemsize, offset * itemsize, steps)


class View:
    """Elements of a buffer, in a layout that fits it. It never changes, so it needs no lock."""

    __slots__ = ("_offset", "_strides", "buffer", "dense", "dtype", "nbytes", "shape", "span", "start")

    def __init__(self, buffer: Buffer, layout: Layout) -> None:
        self.dtype, self.shape, self.nbytes, self.start, self.span, self._offset, self._strides = layout
        self.buffer, self.dense = buffer, not self._strides

    @property
    def ref(self) -> TensorRef:
        return TensorRef(self.buffer.memory, self._offset, self.dtype, self.shape, self._strides)

    def tensor(self, shape: Shape | None = None) -> AnyTensor:
        """Its elements: an array, if the host can address them. With `shape`, the start of a dense view."""
        shape, memory = self.shape if shape is None or not self.dense else shape, self.buffer.memory
        if memory.host is None:
            return TensorRef(memory, self._offset, self.dtype, shape, self._strides)
        return np.ndarray(shape, self.dtype, memory.host, self.nbytes and self._offset, self._strides or None)

    def may_meet(self, other: "View") -> bool:
        """Whether the ranges of bytes that the two reach have any in common."""
        last_start, first_end = max(self.start, other.start), min(self.start + self.span, other.start + other.span)
        return self.buffer is other.buffer and last_start < first_end

    def overlaps(self, other: "View") -> bool:
        """Whether the two share an element, or it would take long to tell."""
        try:
            return self.may_meet(other) and np.shares_memory(self._outline(), other._outline(), max_work=10_000)  # type: ignore[arg-type]
        except np.exceptions.TooHardError:
            return True

    def _outline(self) -> Array:
        """An array with its layout, at an address that is never read."""
        layout = {"shape": self.shape, "strides": self._strides or None, "typestr": f"|V{self.dtype.itemsize}"}
        return np.asarray(SimpleNamespace(__array_interface__={"data": (4096 + self._offset, True), **layout}))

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
