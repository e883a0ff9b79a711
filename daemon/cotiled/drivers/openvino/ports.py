"""A compiled model's ports, and arrays as the tensors that they take."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from cotile_proto.tensors import dtypes
from cotile_proto.v1 import model_pb2
from cotiled.drivers.common import narrow
from cotiled.drivers.memory import Array
from cotiled.drivers.openvino import library


class Port(NamedTuple):
    position: int
    kind: dtypes.ElementType
    #: A name that is its alone, by which a tensor on the device is bound; empty if it is one tensor with another port.
    name: str
    #: Each dimension's least and greatest size; the greatest is -1 where there is none.
    extents: list[tuple[int, int]]

    @property
    def blank(self) -> list[int]:
        """For a tensor that nobody has given: its shape, or an empty one if that is not fixed."""
        return [least for least, _ in self.extents]

    def roomy(self, size: int) -> list[int]:
        """A shape that it may have, with at least so many bytes, or else with as many as it can ever need."""
        shape = [most if most >= 0 else max(least, 1) for least, most in self.extents]
        for axis in [axis for axis, (_, most) in enumerate(self.extents) if most < 0][:1]:
            shape[axis] *= -(-size // max(math.prod(shape) * self.kind.itemsize, 1))
        return shape

    @property
    def element_type(self) -> Any:
        return library.element_type(self.kind.number)


def by_name(ports: list[Any], declared: Sequence[model_pb2.Port], names: Counter[str]) -> dict[str, Port]:
    """Indexes ports by the model's own names. OpenVINO keeps their order, and may change what they are called."""
    kinds = {library.element_type(number): dtypes.TYPES[number] for number in library.TYPE_NAMES}
    found = {}
    for position, (port, ours) in enumerate(zip(ports, declared, strict=True)):
        name = port.any_name if port.names and all(names[name] == 1 for name in port.names) else ""
        shape = port.partial_shape
        extents = [(dim.min_length, dim.max_length) for dim in shape] if shape.rank.is_static else [(0, -1)]
        found[ours.name] = Port(position, kinds[port.element_type], name, extents)
    return found


def tensor_of(array: Any) -> Any:
    """The array's own memory; or a packed copy of elements narrower than a byte."""
    ov, kind, data = library.module(), dtypes.from_numpy(array.dtype), narrow.packed(array)
    shape, element_type = ov.Shape(list(array.shape)), library.element_type(kind.number)
    if kind.bits >= 8:
        return ov.Tensor(data, shape, element_type)
    tensor = ov.Tensor(element_type, shape)
    tensor.data.reshape(-1).view(np.uint8)[:] = data
    return tensor


def array_of(tensor: Any, kind: dtypes.ElementType) -> Array:
    """Copies a tensor to an array, because the request writes to its own tensors again."""
    return narrow.unpacked(tensor.data.flatten().view(np.uint8), kind, tuple(tensor.shape))
