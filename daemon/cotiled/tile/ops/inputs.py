"""Makes a run's inputs into what an engine may be given: dense, padded, and safe from the client."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from cotile_proto.errors import InvalidArgument
from cotile_proto.tensors.shapes import Shape
from cotiled.drivers.base import Value
from cotiled.drivers.memory import AnyTensor, Array, TensorRef, corner
from cotiled.tile.memory.view import View
from cotiled.tile.ops.deferred import Deferred, dismantle
from cotiled.tile.ops.scratch import RunBuffers, can_stay
from cotiled.tile.ops.shape_plan import ShapePlan
from cotiled.tile.scheduling.loop import unlocked


def may_be_index(dtype: np.dtype[Any]) -> bool:
    """Whether an engine could check such values and then index by them. The client must not change them between."""
    return dtype.kind in "iu" and dtype.itemsize >= 4


def filled(name: str, shape: Shape, dtype: np.dtype[Any], value: float) -> Array:
    if dtype.kind == "O":
        return np.full(shape, "", dtype)
    if dtype.kind in "iu" and not (value.is_integer() and np.iinfo(dtype).min <= value <= np.iinfo(dtype).max):
        raise InvalidArgument(f"pad_values: {value} is no {dtype}, as input {name!r} is")
    return np.full(shape, value, dtype)


class InputBinding:
    """The tensors that an engine gets for a run's inputs. They stay the same objects from run to run."""

    def __init__(
        self, inputs: Mapping[str, Any], plan: ShapePlan, pad_values: Mapping[str, float], buffers: RunBuffers
    ) -> None:
        self._inputs, self._plan, self._pad_values, self._buffers = inputs, plan, pad_values, buffers
        self._feeds: dict[str, Value] | None = None
        #: The feeds that are not the client's own memory, each with the tensor that it is filled from.
        self.copies: list[tuple[AnyTensor, AnyTensor]] = []

    def is_in_place(self) -> bool:
        """Whether every input is in device memory, where the engine can read it as it lies."""
        return all(isinstance(given, View) and self._binds(name, given) for name, given in self._inputs.items())

    @unlocked
    def refresh(self) -> dict[str, Value]:
        """Brings the copies up to date, and returns the feeds."""
        if self._feeds is None:
            self.copies.clear()  # An earlier attempt may have failed part way.
            self._feeds = {name: self._feed(name, given) for name, given in self._inputs.items()}
        for copy, source in self.copies:
            self._buffers.copy(copy, source)
        return self._feeds

    @unlocked
    def forget(self) -> None:
        feeds, self._feeds, self.copies = self._feeds or {}, None, []
        for name, feed in feeds.items():
            if isinstance(self._inputs[name], Deferred):
                dismantle(feed)

    def _binds(self, name: str, view: View) -> bool:
        whole = self._plan.padded[name] == view.shape and not self._plan.split
        return whole and can_stay(view.tensor()) and self._buffers.can_read(view)

    def _feed(self, name: str, given: Any) -> Value:
        value: Value = (
            given.tensor() if isinstance(given, View) else given.read() if isinstance(given, Deferred) else given
        )
        if isinstance(value, np.ndarray):
            as_wanted = self._plan.padded[name] == value.shape and value.flags.c_contiguous
            if as_wanted and not (may_be_index(value.dtype) and value.flags.writeable):
                return value
        elif not isinstance(value, TensorRef) or self._binds(name, given):
            return value
        feed = self._blank(name, value)
        self.copies.append((corner(feed, value.shape), value))
        return feed

    def _blank(self, name: str, value: AnyTensor) -> AnyTensor:
        """Room for a copy of an input, with its padding. A batch is split on the host."""
        shape, pad = self._plan.padded[name], self._pad_values.get(name, 0.0)
        if not can_stay(value) or self._plan.split:
            return np.empty(shape, value.dtype) if shape == value.shape else filled(name, shape, value.dtype, pad)
        _, blank = self._buffers.allocate(shape, value.dtype, zero=shape != value.shape)
        if pad and shape != value.shape:
            self._buffers.copy(blank, filled(name, shape, value.dtype, pad))
        return blank
