"""A plain run laid out in an arena. Repeating its shapes costs a copy in, a send, a compare and a copy out."""

import math
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from cotile._api import tensors
from cotile._transport.direct.arenas import SharedMapping, mapping_of
from cotile._transport.link import RunSpec, WorkerConnection
from cotile_proto.ipc import packets
from cotile_proto.tensors import codec, dtypes
from cotile_proto.v1.service_pb2 import Reply

#: From this size, looking whether an input lies in shared memory already costs less than copying it.
_WORTH_LOOKING = 16 << 10
_ROUTES_KEPT = 64


def is_plain(value: object) -> bool:
    return type(value) is np.ndarray and value.dtype.kind not in "OUST"


def signature(terms: RunSpec, inputs: Mapping[str, Any]) -> Hashable:
    """Equal for two runs that can take the same route. Raises AttributeError for what is no array."""
    key: list[Any] = [terms]
    for name, array in inputs.items():
        key += (name, array.shape, array.dtype, type(array))
        if array.nbytes >= _WORTH_LOOKING and (shared := mapping_of(array)):
            key += (shared.number, id(shared.calls), array.ctypes.data)
    return tuple(key)


class Arena:
    def __init__(self, mapping: SharedMapping) -> None:
        self.mapping, self.bytes = mapping, mapping.array()
        self.routes: dict[Hashable, RequestTemplate] = {}
        #: The last run's, if `refill` can repeat it.
        self.latest: RequestTemplate | None = None

    def remember(self, key: Hashable, route: "RequestTemplate") -> None:
        if len(self.routes) >= _ROUTES_KEPT:
            del self.routes[next(iter(self.routes))]
        self.routes[key] = route


class Sketch:
    """A checked run whose tensors have places, counted from the start of an arena yet to be chosen."""

    def __init__(self, tile: WorkerConnection, terms: RunSpec, inputs: Mapping[str, Any]) -> None:
        self.terms, contract = terms, terms.form.contract
        self.values, shapes = tensors.plain_inputs(terms, inputs, tile)
        self.request, self.packer = tensors.plain_request(terms), tile.packer()
        self.repeatable = not terms.keep and all(map(is_plain, self.values.values()))
        #: The inputs to be copied to the arena, and where.
        self.offsets: dict[str, int] = {}
        self.used = 0
        for name, value in self.values.items():
            message = self.request.run.inputs.add(name=name)
            if not is_plain(value):
                tensors.write(message, value, self.packer)
                continue
            tensor = message.tensor
            tensor.dtype, tensor.region.size = dtypes.from_numpy(value.dtype).number, value.nbytes
            tensor.shape.extend(value.shape)
            shared = mapping_of(value) if value.nbytes >= _WORTH_LOOKING else None
            if shared and shared.calls is tile.calls and value.flags.aligned:
                tensor.region.arena, tensor.region.offset = shared.number, value.ctypes.data - shared.address
            else:
                tensor.region.offset = self.offsets[name] = self.used
                self.used = packets.aligned(self.used + value.nbytes)
        codec.check_size("the inputs take", self.used, tile.max_request)
        room = 0
        for name in terms.outputs or contract.outputs:
            kind = None if name in terms.keep else dtypes.of_tensor_type(contract.outputs[name].type)
            if kind and (shape := contract.exact(name, shapes)) is not None:
                room += packets.aligned(math.prod(shape) * kind.itemsize)
        codec.check_size("the outputs would take", room, tile.max_request)
        self.size = self.used + room


class RequestTemplate:
    def __init__(self, sketch: Sketch, arena: Arena) -> None:
        run, number = sketch.request.run, arena.mapping.number
        #: For each input, in order: its place in the arena, or None if it is not to be copied there.
        self.places: list[codec.Array | None] = []
        for message, (name, value) in zip(run.inputs, sketch.values.items(), strict=True):
            place = None
            if (start := sketch.offsets.get(name)) is not None:
                message.tensor.region.arena = number
                place = arena.bytes[start : start + value.nbytes].view(value.dtype).reshape(value.shape)
            self.places.append(place)
        run.room.arena, run.room.offset, run.room.size = number, sketch.used, arena.bytes.size - sketch.used
        self.message = sketch.request.SerializeToString()
        self.terms = sketch.terms
        self._slots = [
            (name, place.shape, place.dtype, place, place.nbytes >= _WORTH_LOOKING)
            for name, place in zip(sketch.values, self.places, strict=True)
            if place is not None
        ]
        all_copied = sketch.repeatable and len(self._slots) == len(self.places)
        self.refillable = all_copied and len(self.message) <= packets.LONGEST_PACKET
        #: The last reply, if all its outputs lay in the arena, with their names, views and offsets.
        self.reply = b""
        self.outputs: list[tuple[str, codec.Array, int]] = []
        self.output_bytes = 0
        #: How many answers in a row have come quickly.
        self.streak = 0

    def refill(self, inputs: Mapping[str, Any]) -> bool:
        """Copies the inputs in, if they are like the last. This is quicker than a signature."""
        if type(inputs) is not dict or len(inputs) != len(self._slots):
            return False
        for name, shape, dtype, place, large in self._slots:
            value = inputs.get(name)
            if type(value) is not np.ndarray or value.dtype is not dtype or value.shape != shape:
                return False
            if large and mapping_of(value):
                return False
            place[...] = value
        return True

    def learn(self, message: bytes, reply: Reply, arena: Arena) -> bool:
        """Remembers a reply whose outputs all lie in the arena."""
        values = reply.outputs.values
        if not all(value.tensor.region.arena for value in values):
            return False
        self.reply = b""  # An interrupt must not leave the old reply with the new outputs.
        self.outputs = [
            (value.name, codec.read_tensor(value.tensor, lambda _: arena.bytes), value.tensor.region.offset)
            for value in values
        ]
        self.reply, self.output_bytes = message, sum(view.nbytes for _, view, _ in self.outputs)
        return True
