"""Gets a run's outputs to where they belong: the caller's buffers, new ones, its arena, or the reply."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from operator import is_
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from cotile_proto.errors import RunFailed
from cotile_proto.ipc import packets
from cotile_proto.tensors import checks, codec, dtypes
from cotile_proto.tensors.shapes import Shape
from cotile_proto.v1.service_pb2 import Reply
from cotile_proto.v1.values_pb2 import Region, Tensor
from cotiled.drivers.base import Array, Bytes, HostValue
from cotiled.tile.memory.allocator import Buffer, View
from cotiled.tile.ops.inputs import may_be_index
from cotiled.tile.ops.shape_plan import ShapePlan

if TYPE_CHECKING:
    from cotiled.tile.server.client import Client

#: A serialised reply, and its payload.
Answer = tuple[bytes, int | None]


class Destinations(NamedTuple):
    into: Mapping[str, View]
    keep: Collection[str]
    #: Room in an arena, and its bytes.
    region: Region
    room: Bytes
    #: The outputs whose targets overlap an input.
    overlapping: Collection[str]


class _Place(NamedTuple):
    array: Array
    tensor: Tensor
    #: Whether the engine may write straight to it.
    direct: bool


class OutputBinding:
    """Used without the tile's lock. A repeated run finds its places, and its reply, ready."""

    def __init__(self, client: Client, layout: ShapePlan, to: Destinations) -> None:
        self._client, self._layout, self._to = client, layout, to
        #: New buffers. Whoever ends the run hands those in `handed` to the client, and releases the rest.
        self.allocated: list[Buffer] = []
        self.handed: set[int] = set()
        self._used = 0
        self._places: dict[str, _Place] = {}
        self._offers: dict[str, Array | None] = {}
        self._copies: list[tuple[Array, Array]] = []
        self._ready = b""

    def offers(self) -> dict[str, Array | None]:
        """For each output, where the engine should write it."""
        if not self._offers:
            layout = self._layout
            for name in layout.outputs:
                self._offers[name] = self._offer(name) if name in layout.real else None
        return self._offers

    def _offer(self, name: str) -> Array:
        layout = self._layout
        place = self._place(name, layout.real[name], layout.dtypes[name])
        if place:
            self._places[name] = place
            if place.direct and name not in layout.cuts:
                return place.array
        scratch = np.empty(layout.made[name], layout.dtypes[name])
        if place:
            self._copies.append((place.array, self._cut(name, scratch)))
        return scratch

    def deliver(self, results: list[HostValue], request: int) -> Answer:
        if self._ready and all(map(is_, results, self._offers.values())):
            for target, source in self._copies:
                target[...] = source
            return self._ready, None
        reply, used = Reply(id=request), self._used
        reply.outputs.SetInParent()
        packer = codec.Packer(self._client.inline_bytes, self._client.tile.settings.max_request)
        settled = not request
        try:
            for name, result in zip(self._layout.outputs, results, strict=True):
                value = reply.outputs.values.add(name=name)
                settled = settled and result is self._offers.get(name) and name in self._places
                if isinstance(result, np.ndarray) and result.dtype != object:
                    result = self._cut(name, result)
                    place = self._places.get(name)
                    if place is None or place.array.shape != result.shape:
                        place = self._place(name, result.shape, result.dtype)
                    if place:
                        if place.array is not result:
                            place.array[...] = result
                        value.tensor.CopyFrom(place.tensor)
                        self.handed.add(place.tensor.buffer.handle)
                        continue
                packer.value(value, self._cut(name, result) if isinstance(result, np.ndarray) else result)
        finally:
            self._used = used
        message = reply.SerializeToString()
        if settled:
            self._ready = message
        return message, packer.memfd()

    def _cut(self, name: str, result: Array) -> Array:
        """Takes the padding off."""
        for axis, (real, padded) in self._layout.cuts.get(name, {}).items():
            if axis >= result.ndim or result.shape[axis] not in (real, padded):
                raise RunFailed(f"output {name!r} came in an unforeseen shape, so its padding cannot be undone")
            result = result[(slice(None),) * axis + (slice(real),)]
        return result

    def _place(self, name: str, shape: Shape, dtype: np.dtype[Any]) -> _Place | None:
        """None means that the output goes with the reply."""
        to, count = self._to, math.prod(shape)
        tensor = Tensor(dtype=dtypes.from_numpy(dtype).number, shape=shape)
        size = count * dtype.itemsize
        if view := to.into.get(name):
            checks.check_fit(name, shape, view, view.dense)
            tensor.buffer.handle = view.buffer.handle
            array = view.array().reshape(-1)[:count].reshape(shape) if view.dense else view.array()
            return _Place(array, tensor, view.dense and name not in to.overlapping and not may_be_index(array))
        if name in to.keep:
            buffer = self._client.tile.memory.allocate(self._client, size, zero=False)
            self.allocated.append(buffer)
            tensor.buffer.handle = buffer.handle
            assert buffer.memory.host is not None
            return _Place(buffer.memory.host[:size].view(dtype).reshape(shape), tensor, True)
        start = self._used
        if not to.region.arena or start + size > to.room.size:
            return None
        self._used = packets.aligned(start + size)
        tensor.region.arena, tensor.region.offset, tensor.region.size = (
            to.region.arena,
            to.region.offset + start,
            size,
        )
        array = to.room[start : start + size].view(dtype).reshape(shape)
        return _Place(array, tensor, not may_be_index(array))
