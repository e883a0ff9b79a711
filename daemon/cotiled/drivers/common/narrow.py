"""Elements narrower than a byte. NumPy gives each a whole byte, and the engines pack them, low bits first."""

import math
from collections.abc import Sequence

import numpy as np

from cotile_proto.tensors import dtypes
from cotiled.drivers.memory import Array


def packed(array: Array) -> Array:
    """An array's bytes as an engine takes them. They are its own, unless it is narrow or strided."""
    data, width = array.reshape(-1).view(np.uint8), dtypes.from_numpy(array.dtype).bits
    if width >= 8:
        return data
    bits = np.unpackbits(data[:, None], axis=1, count=width, bitorder="little")
    return np.packbits(bits.reshape(-1), bitorder="little")


def unpacked(data: Array, kind: dtypes.ElementType, shape: Sequence[int]) -> Array:
    """The array that an engine's bytes hold."""
    if kind.bits < 8:
        bits = np.unpackbits(data, count=math.prod(shape) * kind.bits, bitorder="little")
        data = np.packbits(bits.reshape(-1, kind.bits), axis=1, bitorder="little")
    return data.view(dtypes.to_numpy(kind.number)).reshape(shape)
