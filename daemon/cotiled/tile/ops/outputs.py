"""Gets a run's outputs to where they belong: the caller's buffers, new ones, its arena, or the reply."""

import math
from collections.abc import Collection, Mapping
from operator import is_
from typing import Any, NamedTuple

import numpy as np

from cotile_proto.errors import RunFailed
from cotile_proto.ipc import packets
from cotile_proto.tensors import checks, codec, dtypes
from cotile_proto.tensors.shapes import Shape
from cotile_proto.v1.service_pb2 import Reply
from cotile_proto.v1.values_pb2 import Region, Tensor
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
    keep: Collection[str]
    #: The part of an arena for the other outputs, and its bytes.
    region: Region
    region_bytes: Bytes
    #: The outputs whose buffers overlap an input.
    overlapping: Collection[str]
    #: Whether the reply may name the outputs in the arena as series.
    takes_series: bool


class _Destination(NamedTuple):
    elements: AnyTensor
    #: Whether the engine may write straight to it.
    direct: bool
    #: Its buffer; or 0, and its offset in the arena.
    handle: int
    offset: int


class OutputBinding:
    """Binds a run's outputs to their destinations. A repeated run reuses those, and the reply."""

    def __init__(self, plan: ShapePlan, to: Destinations, buffers: RunBuffers, limit: int) -> None:
        self._plan, self._to, self._buffers, self._limit = plan, to, buffers, limit
        self._arena, self._region_start, self._region_used = to.region.arena, to.region.offset, 0
        #: The most of the arena that a run has taken for outputs whose shapes were not known ahead.
        self.unforeseen = 0
        self._destinations: dict[str, _Destination] = {}
        self._targets: dict[str, Target] = {}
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
        for name in self._plan.outputs[len(self._targets) :]:  # An earlier attempt may have failed part way.
            self._targets[name] = self._target(name)
        return self._targets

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
            len(self._destinations) == len(results) and all(map(is_, results, self._targets.values()))
        )
        if as_bound and self._reply:
            for target, source in self._copies:
                self._buffers.copy(target, source)
            return self._reply, None
        reply, used = Reply(id=request), self._region_used
        reply.outputs.SetInParent()
        packer, add = codec.Packer(INLINE_BYTES, self._limit), reply.outputs.values.add
        alike: dict[tuple[Shape, np.dtype[Any]], dict[str, int]] = {}
        try:
            for name, result in zip(self._plan.outputs, results, strict=True):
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
            codec.write_series(reply.outputs.series.add(), shape, dtype, self._arena, offsets)
        message = reply.SerializeToString()
        if as_bound and not request:
            self._reply, self._bound_results = message, results
        return message, packer.memfd()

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
        return _Destination(array, not may_be_index(array), 0, self._region_start + start)

    def _into(self, name: str, shape: Shape) -> _Destination:
        view = self._to.into[name]
        checks.check_fit(name, shape, view, view.dense)
        elements = view.tensor(shape)
        if isinstance(elements, np.ndarray):
            direct = view.dense and not may_be_index(elements)
        else:
            direct = can_stay(elements) and self._buffers.can_write(view, elements.nbytes)
        return _Destination(elements, direct and name not in self._to.overlapping, view.buffer.handle, 0)


def _is_same(one: AnyTensor, other: AnyTensor) -> bool:
    return one is other or (isinstance(one, TensorRef) and isinstance(other, TensorRef) and one == other)
