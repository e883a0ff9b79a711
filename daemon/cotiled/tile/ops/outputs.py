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
from cotiled.drivers.base import Array, Bytes, HostValue
from cotiled.tile.memory.buffer import Buffer
from cotiled.tile.memory.handles import BufferTable
from cotiled.tile.memory.view import View
from cotiled.tile.ops.inputs import may_be_index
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


class _Destination(NamedTuple):
    array: Array
    #: How the reply names it.
    tensor: Tensor
    #: Whether the engine may write straight to it.
    direct: bool


class OutputBinding:
    """Binds a run's outputs to their destinations. A repeated run reuses those, and the reply."""

    def __init__(self, plan: ShapePlan, to: Destinations, buffers: BufferTable, limit: int) -> None:
        self._plan, self._to, self._buffers, self._limit = plan, to, buffers, limit
        #: New buffers, and the handles that the reply names.
        self._allocated: list[Buffer] = []
        self._named: set[int] = set()
        self._region_used = 0
        self._destinations: dict[str, _Destination] = {}
        self._targets: dict[str, Array | None] = {}
        self._copies: list[tuple[Array, Array]] = []
        self._reply = b""

    @unlocked
    def targets(self) -> dict[str, Array | None]:
        """For each output, where the engine should write it."""
        if not self._targets:
            plan = self._plan
            for name in plan.outputs:
                self._targets[name] = self._target(name) if name in plan.real else None
        return self._targets

    def _target(self, name: str) -> Array:
        plan = self._plan
        destination = self._destination(name, plan.real[name], plan.dtypes[name])
        if destination:
            self._destinations[name] = destination
            if destination.direct and name not in plan.cuts:
                return destination.array
        scratch = np.empty(plan.made[name], plan.dtypes[name])
        if destination:
            self._copies.append((destination.array, self._unpadded(name, scratch)))
        return scratch

    @unlocked
    def deliver(self, results: list[HostValue], request: int) -> Answer:
        """Copies the results that are not in place yet, and makes the reply."""
        if self._reply and all(map(is_, results, self._targets.values())):
            for target, source in self._copies:
                target[...] = source
            return self._reply, None
        reply, used = Reply(id=request), self._region_used
        reply.outputs.SetInParent()
        packer = codec.Packer(INLINE_BYTES, self._limit)
        repeatable = not request
        try:
            for name, result in zip(self._plan.outputs, results, strict=True):
                value = reply.outputs.values.add(name=name)
                repeatable = repeatable and result is self._targets.get(name) and name in self._destinations
                if isinstance(result, np.ndarray):
                    result = self._unpadded(name, result)
                    if result.dtype != object and (destination := self._fill(name, result)):
                        value.tensor.CopyFrom(destination.tensor)
                        self._named.add(destination.tensor.buffer.handle)
                        continue
                packer.value(value, result)
        finally:
            self._region_used = used
        message = reply.SerializeToString()
        if repeatable:
            self._reply = message
        return message, packer.memfd()

    def settle(self, *, delivered: bool) -> None:
        """Gives the client the new buffers that a delivered reply names, and releases the rest."""
        for buffer in self._allocated:
            self._buffers.settle(buffer, delivered=delivered and buffer.handle in self._named)

    def _fill(self, name: str, result: Array) -> _Destination | None:
        destination = self._destinations.get(name)
        if destination is None or destination.array.shape != result.shape:
            destination = self._destination(name, result.shape, result.dtype)
        if destination and destination.array is not result:
            destination.array[...] = result
        return destination

    def _unpadded(self, name: str, result: Array) -> Array:
        for axis, (real, padded) in self._plan.cuts.get(name, {}).items():
            if axis >= result.ndim or result.shape[axis] not in (real, padded):
                raise RunFailed(f"output {name!r} came in an unforeseen shape, so its padding cannot be undone")
            result = result[(slice(None),) * axis + (slice(real),)]
        return result

    def _destination(self, name: str, shape: Shape, dtype: np.dtype[Any]) -> _Destination | None:
        """Finds or allocates memory for an output. None means that it goes with the reply."""
        to, count = self._to, math.prod(shape)
        tensor = Tensor(dtype=dtypes.from_numpy(dtype).number, shape=shape)
        size = count * dtype.itemsize
        if view := to.into.get(name):
            checks.check_fit(name, shape, view, view.dense)
            tensor.buffer.handle = view.buffer.handle
            array = view.array().reshape(-1)[:count].reshape(shape) if view.dense else view.array()
            return _Destination(array, tensor, view.dense and name not in to.overlapping and not may_be_index(array))
        if name in to.keep:
            self._allocated.append(buffer := self._buffers.allocate(size, zero=False))
            tensor.buffer.handle = buffer.handle
            assert buffer.memory.host is not None
            return _Destination(buffer.memory.host[:size].view(dtype).reshape(shape), tensor, True)
        start = self._region_used
        if not to.region.arena or start + size > to.region_bytes.size:
            return None
        self._region_used = packets.aligned(start + size)
        region = tensor.region
        region.arena, region.offset, region.size = to.region.arena, to.region.offset + start, size
        array = to.region_bytes[start : start + size].view(dtype).reshape(shape)
        return _Destination(array, tensor, not may_be_index(array))
