"""Makes a run's inputs into what an engine may be given: dense, padded, and safe from the client."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from cotile_proto.errors import InvalidArgument
from cotile_proto.tensors.shapes import Shape
from cotiled.drivers.base import Array, HostValue
from cotiled.tile.memory.view import View
from cotiled.tile.scheduling.loop import unlocked


def may_be_index(array: Array) -> bool:
    """Whether an engine could check these values and then index by them. The client must not change them between."""
    return array.dtype.kind in "iu" and array.itemsize >= 4


def filled(name: str, shape: Shape, dtype: np.dtype[Any], value: float) -> Array:
    if dtype.kind == "O":
        return np.full(shape, "", dtype)
    if dtype.kind in "iu" and not (value.is_integer() and np.iinfo(dtype).min <= value <= np.iinfo(dtype).max):
        raise InvalidArgument(f"pad_values: {value} is no {dtype}, as input {name!r} is")
    return np.full(shape, value, dtype)


class InputBinding:
    """The arrays that an engine gets for a run's inputs. They stay the same objects from run to run."""

    def __init__(self, inputs: Mapping[str, Any], padded: Mapping[str, Shape], pad_values: Mapping[str, float]) -> None:
        self._inputs, self._padded, self._pad_values = inputs, padded, pad_values
        self._feeds: dict[str, HostValue] | None = None
        #: The feeds that are not the client's own memory, each with the array that it is filled from.
        self.copies: list[tuple[Array, Array]] = []

    @unlocked
    def refresh(self) -> dict[str, HostValue]:
        """Brings the copies up to date, and returns the feeds."""
        if self._feeds is None:
            self.copies.clear()  # An earlier attempt may have failed part way.
            self._feeds = {name: self._feed(name, given) for name, given in self._inputs.items()}
        for copy, source in self.copies:
            copy[...] = source
        return self._feeds

    def _feed(self, name: str, given: Any) -> HostValue:
        value = feed = given.array() if isinstance(given, View) else given
        if isinstance(value, np.ndarray):
            if self._padded[name] != value.shape:
                feed = filled(name, self._padded[name], value.dtype, self._pad_values.get(name, 0.0))
                self.copies.append((feed[tuple(map(slice, value.shape))], value))
            elif not value.flags.c_contiguous or (may_be_index(value) and value.flags.writeable):
                feed = np.empty(value.shape, value.dtype)
                self.copies.append((feed, value))
        return feed
