"""Gets a run's outputs to where they belong: the caller's buffers, new ones, its arena, or the reply."""

import math
from collections.abc import Collection, Mapping, Sequence
from operator import is_
from typing import Any, NamedTuple

import numpy as np

from cotile_proto.errors import RunFailed
from cotile_proto.ipc import packets
from cotile_proto.tensors import checks, codec, dtypes
from cotile_proto.tensors.shapes import Shape
from cotile_proto.v1.service_pb2 import Reply
from cotile_proto.v1.values_pb2 import Region, Tensor, TensorSeries
from cotiled.drivers.base import Place, Target, Value
from cotiled.drivers.memory import AnyTensor, Bytes, TensorRef, corner
from cotiled.tile.memory.view import View
from cotiled.tile.ops.deferred import dismantle
from cotiled.tile.ops.inputs import may_be_index
from cotiled.tile.ops.scratch import RunBuffers, can_stay
from cotiled.tile.ops.shape_plan import ShapePlan
from cotiled.tile.scheduling.loop import unlocked

#: A serialised reply, and its payload.
Answer = tuple[bytes, int | None]

#: Results up to this size travel in the reply itself.
INLINE_BYTES = 48 << 10


class Destinations(NamedTuple):
    into: Mapping[str, View]
    keep: set[str]
    #: The part of an arena for the other outputs, and its bytes.
    region: Region
    region_bytes: Bytes
    #: The outputs whose buffers overlap an input.
    overlapping: Collection[str]
    #: Whether the reply may name outputs as series.
    takes_series: bool


class _Destination(NamedTuple):
    elements: AnyTensor
    #: Whether the engine may write straight to it.
    direct: bool
    #: Its buffer; or 0, and its offset in the arena.
    handle: int
    offset: int


class _Series(NamedTuple):
    """Outputs of one shape and type, which are bound and described together. The engine writes straight to them."""

    names: Sequence[str]
    elements: Sequence[AnyTensor]
    #: Their offsets in this arena; or with None, their new buffers.
    arena: int | None
    places: Sequence[int]


class OutputBinding:
    """Binds a run's outputs to their destinations. A repeated run reuses those, and the reply."""

    def __init__(self, plan: ShapePlan, to: Destinations, buffers: RunBuffers, limit: int) -> None:
        self._plan, self._to, self._buffers, self._limit = plan, to, buffers, limit
        self._arena, self._region_start, self._region_used = to.region.arena, to.region.offset, 0
        #: The most of the arena that a run has taken for outputs whose shapes were not known ahead.
        self.unforeseen = 0
        self._destinations: dict[str, _Destination] = {}
        self._series: list[_Series] = []
        self._targets: dict[str, Target] = dict.fromkeys(plan.outputs)
        #: The outputs that have no target yet. An attempt to give them one may fail part way.
        self._unbound = set(plan.outputs)
        self._copies: list[tuple[AnyTensor, AnyTensor]] = []
        #: The reply to a run whose results are all as they were bound, and the list that they last came in.
        self._reply, self._bound_results = b"", list[Value]()

    def is_in_place(self) -> bool:
        """Whether every output has a buffer of the client's in device memory, which the engine can write to."""
        plan = self._plan
        if plan.cuts or not all(name in self._to.into and name in plan.real for name in plan.outputs):
            return False
        found = (self._into(name, plan.real[name]) for name in plan.outputs)
        return all(each.direct and isinstance(each.elements, TensorRef) for each in found)

    @unlocked
    def targets(self) -> dict[str, Target]:
        """For each output, where the engine should write it."""
        plan, unbound = self._plan, self._unbound
        if unbound and self._to.takes_series and not plan.cuts:
            for (shape, dtype), names in plan.alike.items():
                if len(names) > 1 and unbound.issuperset(names) and (series := self._bind_series(names, shape, dtype)):
                    self._series.append(series)
                    self._targets.update(zip(names, series.elements, strict=True))
                    unbound.difference_update(names)
        for name in filter(unbound.__contains__, plan.outputs) if unbound else ():
            self._targets[name] = self._target(name)
            unbound.remove(name)
        return self._targets

    def _bind_series(self, names: Sequence[str], shape: Shape, dtype: np.dtype[Any]) -> _Series | None:
        """Makes room for outputs that are alike, if they are all kept or all fit the arena."""
        to, size = self._to, math.prod(shape) * dtype.itemsize
        if not size or dtypes.from_numpy(dtype).bits < 8 or not to.into.keys().isdisjoint(names):
            return None
        if to.keep.issuperset(names):
            handles, elements = self._buffers.allocate_alike(shape, dtype, len(names))
            return _Series(names, elements, None, handles)
        start, step = self._region_used, packets.aligned(size)
        if (
            (end := start + step * len(names)) > to.region_bytes.size
            or may_be_index(dtype)
            or not to.keep.isdisjoint(names)
        ):
            return None
        self._region_used = end
        elements = [np.ndarray(shape, dtype, to.region_bytes, offset) for offset in range(start, end, step)]
        return _Series(names, elements, self._arena, range(self._region_start + start, self._region_start + end, step))

    def _target(self, name: str) -> Target:
        plan, to = self._plan, self._to
        if name not in plan.real:
            stays = self._buffers.on_device and (name in to.into or name in to.keep)
            return Place.DEVICE if stays and dtypes.from_numpy(plan.dtypes[name]).bits >= 8 else None
        if destination := self._destination(name, plan.real[name], plan.dtypes[name]):
            self._destinations[name] = destination
            if destination.direct and name not in plan.cuts:
                return destination.elements
            if can_stay(destination.elements):
                return self._buffers.allocate(plan.made[name], plan.dtypes[name])[1]
        scratch = np.empty(plan.made[name], plan.dtypes[name])
        if destination:
            self._copies.append((destination.elements, self._unpadded(name, scratch)))
        return scratch

    @unlocked
    def deliver(self, results: list[Value], request: int) -> Answer:
        """Copies the results that are not in place yet, and makes the reply."""
        as_bound = results is self._bound_results or (
            len(self._destinations) + sum(len(series.names) for series in self._series) == len(results)
            and all(map(is_, results, self._targets.values()))
        )
        if as_bound and self._reply:
            for target, source in self._copies:
                self._buffers.copy(target, source)
            return self._reply, None
        reply, used = Reply(id=request), self._region_used
        reply.outputs.SetInParent()
        packer, add = codec.Packer(INLINE_BYTES, self._limit), reply.outputs.values.add
        alike: dict[tuple[Shape, np.dtype[Any]], dict[str, int]] = {}
        left = dict(zip(self._plan.outputs, results, strict=True))
        for series in self._series:
            if as_bound or self._fill_series(series, left):
                self._describe_series(reply.outputs.series.add(), series)
                for name in series.names:
                    del left[name]
        try:
            for name, result in left.items():
                destination = self._destinations.get(name)
                if not (destination and destination.elements is result):
                    destination = None
                    if isinstance(result, np.ndarray | TensorRef):
                        result = self._unpadded(name, result)
                        destination = None if result.dtype == object else self._fill(name, result)
                if not destination:
                    packer.value(add(name=name), result)
                    dismantle(result)
                elif destination.handle or not self._to.takes_series:
                    self._describe(add(name=name).tensor, destination)
                else:
                    elements = destination.elements
                    alike.setdefault((elements.shape, elements.dtype), {})[name] = destination.offset
        finally:
            self.unforeseen, self._region_used = max(self.unforeseen, self._region_used - used), used
        for (shape, dtype), offsets in alike.items():
            codec.write_series(reply.outputs.series.add(), shape, dtype, offsets, offsets.values(), self._arena)
        message = reply.SerializeToString()
        if as_bound and not request:
            self._reply, self._bound_results = message, results
        return message, packer.memfd()

    def _fill_series(self, series: _Series, results: Mapping[str, Value]) -> bool:
        """Copies the results that are elsewhere. Returns False if one has another shape than was foreseen."""
        for name, elements in zip(series.names, series.elements, strict=True):
            if not isinstance(result := results[name], np.ndarray | TensorRef) or result.shape != elements.shape:
                return False
            if not _is_same(elements, result):
                self._buffers.copy(elements, result)
        return True

    def _describe_series(self, message: TensorSeries, series: _Series) -> None:
        first = series.elements[0]
        codec.write_series(message, first.shape, first.dtype, series.names, series.places, series.arena)
        if series.arena is None:
            self._buffers.named.update(series.places)

    def _describe(self, tensor: Tensor, destination: _Destination) -> None:
        elements, _, handle, offset = destination
        tensor.dtype = dtypes.from_numpy(elements.dtype).number
        tensor.shape.extend(elements.shape)
        if handle:
            tensor.buffer.handle = handle
            self._buffers.named.add(handle)
        else:
            region = tensor.region
            region.arena, region.offset, region.size = self._arena, offset, elements.nbytes

    def _fill(self, name: str, result: AnyTensor) -> _Destination | None:
        destination = self._destinations.get(name)
        if destination is None or destination.elements.shape != result.shape:
            destination = self._destination(name, result.shape, result.dtype)
        if destination and not _is_same(destination.elements, result):
            self._buffers.copy(destination.elements, result)
        return destination

    def _unpadded(self, name: str, result: AnyTensor) -> AnyTensor:
        if not (cuts := self._plan.cuts.get(name)):
            return result
        shape = list(result.shape)
        for axis, (real, padded) in cuts.items():
            if axis >= len(shape) or shape[axis] not in (real, padded):
                raise RunFailed(f"output {name!r} came in an unforeseen shape, so its padding cannot be undone")
            shape[axis] = real
        return corner(result, tuple(shape))

    def _destination(self, name: str, shape: Shape, dtype: np.dtype[Any]) -> _Destination | None:
        """Finds or allocates memory for an output. None means that it goes with the reply."""
        to = self._to
        if name in to.into:
            return self._into(name, shape)
        if name in to.keep:
            handle, elements = self._buffers.allocate(shape, dtype)
            return _Destination(elements, isinstance(elements, np.ndarray) or can_stay(elements), handle, 0)
        start = self._region_used
        if not self._arena or (end := start + math.prod(shape) * dtype.itemsize) > to.region_bytes.size:
            return None
        self._region_used = packets.aligned(end)
        array = np.ndarray(shape, dtype, to.region_bytes, start)
        return _Destination(array, not may_be_index(dtype), 0, self._region_start + start)

    def _into(self, name: str, shape: Shape) -> _Destination:
        view = self._to.into[name]
        checks.check_fit(name, shape, view, view.dense)
        elements = view.tensor(shape)
        if isinstance(elements, np.ndarray):
            direct = view.dense and not may_be_index(elements.dtype)
        else:
            direct = can_stay(elements) and self._buffers.can_write(view, elements.nbytes)
        return _Destination(elements, direct and name not in self._to.overlapping, view.buffer.handle, 0)


def _is_same(one: AnyTensor, other: AnyTensor) -> bool:
    return one is other or (isinstance(one, TensorRef) and isinstance(other, TensorRef) and one == other)
