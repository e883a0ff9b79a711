"""Makes a run's inputs into what an engine may be given: dense, padded, and safe from the client."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from cotile_proto.errors import InvalidArgument
from cotile_proto.tensors.shapes import Shape
from cotiled.drivers.base import Array, HostValue
from cotiled.tile.memory.view import View


def may_be_index(array: Array) -> bool:
    """An engine checks an index and then uses it. In between, the client must not be able to change it."""
    return array.dtype.kind in "iu" and array.itemsize >= 4


def filled(name: str, shape: Shape, dtype: np.dtype[Any], value: float) -> Array:
    if dtype.kind == "O":
        return np.full(shape, "", dtype)
    if dtype.kind in "iu" and not (value.is_integer() and np.iinfo(dtype).min <= value <= np.iinfo(dtype).max):
        raise InvalidArgument(f"pad_values: {value} is no {dtype}, as input {name!r} is")
    return np.full(shape, value, dtype)


class InputBinding:
    """The feeds stay the same arrays from run to run; `refresh` brings the copies among them up to date."""

    def __init__(self, inputs: Mapping[str, Any], padded: Mapping[str, Shape], pad_values: Mapping[str, float]) -> None:
        self.feeds: dict[str, HostValue] = {}
        self._copies: list[tuple[Array, Array]] = []
        for name, given in inputs.items():
            value = feed = given.array() if isinstance(given, View) else given
            if isinstance(value, np.ndarray):
                if padded[name] != value.shape:
                    feed = filled(name, padded[name], value.dtype, pad_values.get(name, 0.0))
                    self._copies.append((feed[tuple(map(slice, value.shape))], value))
                elif not value.flags.c_contiguous or (may_be_index(value) and value.flags.writeable):
                    feed = np.empty(value.shape, value.dtype)
                    self._copies.append((feed, value))
            self.feeds[name] = feed

    def refresh(self) -> None:
        for copy, source in self._copies:
            copy[...] = source
