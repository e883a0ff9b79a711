"""A Run message, checked and bound to memory. A repeated message reuses it, and is not even parsed."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from cotile_proto.errors import InvalidArgument
from cotile_proto.ipc import packets
from cotile_proto.tensors import checks, codec, dtypes
from cotile_proto.v1.tile_pb2 import Run
from cotile_proto.v1.values_pb2 import Value
from cotiled.config.settings import Settings
from cotiled.drivers.base import Call, Engine
from cotiled.drivers.memory import Array
from cotiled.tile.memory.handles import BufferTable
from cotiled.tile.memory.view import View
from cotiled.tile.ops.deferred import Deferred, read_or_defer
from cotiled.tile.ops.inputs import InputBinding
from cotiled.tile.ops.outputs import Destinations, OutputBinding
from cotiled.tile.ops.padding import Split
from cotiled.tile.ops.scratch import RunBuffers
from cotiled.tile.ops.shape_plan import ModelHandle
from cotiled.tile.scheduling.loop import unlocked

_NO_REGION = np.empty(0, np.uint8)


class PreparedRun:
    """A run that is ready to execute. Making one reads no large tensor's contents; `feed` and `call` do."""

    def __init__(
        self, run: Run, handle: ModelHandle, buffers: BufferTable, arenas: codec.Arenas, settings: Settings
    ) -> None:
        self.handle = handle
        if handle.model.program:
            raise InvalidArgument("this handle is a program's; launch its kernels")
        self.inputs = inputs = {value.name: _read(value, handle, buffers, arenas) for value in run.inputs}
        if len(inputs) != len(run.inputs):
            raise InvalidArgument("an input is given twice")
        for series in run.series:
            _add_series(inputs, buffers.views(series) if series.buffers else codec.read_series(series, arenas))
        self.plan = plan = handle.plan(inputs, run.outputs[:], settings)
        for name in [name for name, value in inputs.items() if value is None and name in handle.contract.dispensable]:
            del inputs[name]
        self.reads = [view for view in inputs.values() if isinstance(view, View)]
        self.into = {value.name: buffers.view(value.tensor) for value in run.into}
        keep = run.keep[:]
        if self.into or keep:
            checks.check_stays(handle.contract, plan.outputs, list(self.into), keep)
        overlapping = self._check_targets() if self.into else ()
        region = codec.region_of(run.room, arenas) if run.room.arena else _NO_REGION
        if run.room.offset % packets.ALIGNMENT or _overlaps(region, inputs.values()):
            raise InvalidArgument("the room for the outputs must be aligned to 64 bytes, and overlap no input")
        destinations = Destinations(self.into, set(keep), run.room, region, overlapping, run.takes_series)
        self.new_buffers = RunBuffers(buffers)
        self.outputs = OutputBinding(plan, destinations, self.new_buffers, settings.max_request)
        self.buffers = [view.buffer for view in (*self.reads, *self.into.values())]
        #: Strings were copied when they were read, and would be stale. So would a variant
        #: that an input's values have selected.
        self.repeatable = not (self.buffers or keep or handle.model.value_inputs) and all(
            type(value) is np.ndarray and not value.dtype.hasobject for value in inputs.values()
        )
        self.has_deferred = not self.repeatable and any(isinstance(each, Deferred) for each in inputs.values())
        #: While it is in use, the same message is prepared afresh.
        self.busy = False
        self._input_binding = InputBinding(inputs, plan, handle.padding.values, self.new_buffers)
        self._bound: tuple[Engine, Call] | None = None

    def _check_targets(self) -> set[str]:
        """Checks `into`, and returns the outputs that overlap an input. They are written to scratch memory first."""
        for name, view in self.into.items():
            checks.check_type(f"the buffer for output {name!r}", self.handle.contract.outputs[name].type, view)
            view.check_writable()
            if name in self.plan.real:
                checks.check_fit(name, self.plan.real[name], view, view.dense)
        for (name, view), (other, second) in itertools.combinations(self.into.items(), 2):
            if view.overlaps(second):
                raise InvalidArgument(f"the buffers for outputs {name!r} and {other!r} overlap")
        return {name for name, view in self.into.items() if any(map(view.may_meet, self.reads))}

    def can_chain(self) -> bool:
        """Whether a stream can do all of it, in device memory, and a second try would not show."""
        model = self.handle.model
        engine = model.engines.get(self.plan.variant)
        able = engine and engine.submits_calls and not model.record.HasField("random")
        return bool(able and self._input_binding.is_in_place() and self.outputs.is_in_place())

    @unlocked
    def feed(self) -> dict[str, Any]:
        """The inputs as an engine may be given them."""
        for view in self.reads:
            view.check_unpoisoned()
        return self._input_binding.refresh()

    @unlocked
    def call(self, engine: Engine) -> Call:
        """Feeds the inputs, and returns the call that is bound to them."""
        if self._bound and self._bound[0] is engine and not (self.reads or self._input_binding.copies):
            return self._bound[1]
        feeds = self.feed()
        if self._bound is None or self._bound[0] is not engine:
            targets, split = self.outputs.targets(), self.plan.split
            call = _InPieces(engine, feeds, list(targets), split) if split else engine.prepare(feeds, targets)
            self._bound = engine, call
        return self._bound[1]

    @unlocked
    def forget_inputs(self) -> None:
        """Frees the inputs that were decoded for the run, which would otherwise be done under the lock."""
        self._bound = None
        self._input_binding.forget()

    def stop(self) -> None:
        if bound := self._bound:
            bound[1].stop()


class _InPieces(Call):
    """A batch beyond the largest bucket, as several runs of that bucket's size."""

    def __init__(self, engine: Engine, feeds: Mapping[str, Any], outputs: list[str], split: Split) -> None:
        self._engine, self._feeds, self._outputs, self._split = engine, feeds, outputs, split
        self._call: Call | None = None
        self._stopped = False

    def run(self, contended: bool) -> list[Any]:
        split, pieces = self._split, list[Any]()
        for start in range(0, split.total, split.rows):
            rows = range(start, start + split.rows)
            piece = {
                name: self._feeds[name].take(rows, axis) for name, axis in split.inputs.items() if name in self._feeds
            }
            self._call = self._engine.prepare({**self._feeds, **piece}, dict.fromkeys(self._outputs))
            if self._stopped:
                self._call.stop()
            pieces.append(self._call.run(contended))
        return [
            np.concatenate(parts, split.outputs[name]) if name in split.outputs else parts[0]
            for name, parts in zip(self._outputs, zip(*pieces, strict=True), strict=True)
        ]

    def stop(self) -> None:
        self._stopped = True
        if self._call:
            self._call.stop()


def _add_series(inputs: dict[str, Any], series: Mapping[str, Any]) -> None:
    if not inputs.keys().isdisjoint(series):
        raise InvalidArgument("an input is given twice")
    inputs |= series


def _read(value: Value, handle: ModelHandle, buffers: BufferTable, arenas: codec.Arenas) -> Any:
    if (tensor := value.tensor).HasField("buffer"):
        return buffers.view(tensor)
    if tensor.dtype != dtypes.STRING and value.HasField("tensor"):
        return codec.read_tensor(tensor, arenas)
    return read_or_defer(value, handle.contract.input(value.name).type, arenas)


def _overlaps(region: Array, values: Iterable[object]) -> bool:
    """Whether a region of an arena overlaps any of the values. Only views of that arena can."""
    arena = region.base
    return arena is not None and any(
        np.may_share_memory(region, value) for value in values if type(value) is np.ndarray and value.base is arena
    )
