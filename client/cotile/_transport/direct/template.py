"""Request templates: plain runs laid out in an arena.

    an arena    [ input | input | ...   | region for the outputs        ]      each part 64-byte aligned

With its tensors in the arena, a run of the same shapes makes the same request and gets the same reply. So
repeating it costs a copy in, a send, a comparison and a copy out.
"""

import math
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from cotile._transport.direct.mappings import mapping_of
from cotile._transport.encoding import encode_run
from cotile._transport.worker import RunSpec, WorkerConnection
from cotile_proto.ipc import packets
from cotile_proto.tensors import codec, dtypes
from cotile_proto.v1.service_pb2 import Reply
from cotile_proto.v1.values_pb2 import Region, Value

#: From this size, looking whether an input lies in shared memory already costs less than copying it.
_WORTH_LOOKING = 16 << 10


def _is_numeric(value: object) -> bool:
    return type(value) is np.ndarray and value.dtype.kind not in "OUST"


def template_key(spec: RunSpec, inputs: Mapping[str, Any]) -> Hashable:
    """Returns a key that is equal for runs that can share a template. Raises AttributeError for a non-array."""
    key: list[Any] = [spec]
    for name, array in inputs.items():
        key += (name, array.shape, array.dtype, type(array))
        if array.nbytes >= _WORTH_LOOKING and (shared := mapping_of(array)):
            key += (shared.number, id(shared.calls), array.ctypes.data)
    return tuple(key)


class ArenaLayout:
    """An encoded run whose arrays have offsets, in an arena that has yet to be chosen."""

    def __init__(self, worker: WorkerConnection, spec: RunSpec, inputs: Mapping[str, Any]) -> None:
        self._calls, self.spec = worker.calls, spec
        #: Takes the values that no arena can hold.
        self.packer = worker.packer()
        #: The inputs to be copied to the arena, and the bytes that they take.
        self.regions: dict[str, Region] = {}
        self.input_bytes = 0
        self.request, self.values, shapes = encode_run(worker, spec, inputs, self)
        self.repeatable = not spec.keep and all(map(_is_numeric, self.values.values()))
        codec.check_size("the inputs take", self.input_bytes, worker.max_request)
        contract, output_bytes = spec.model.contract, 0
        for name in spec.outputs or contract.outputs:
            kind = None if name in spec.keep else dtypes.of_tensor_type(contract.outputs[name].type)
            if kind and (shape := contract.exact(name, shapes)) is not None:
                output_bytes += packets.aligned(math.prod(shape) * kind.itemsize)
        codec.check_size("the outputs would take", output_bytes, worker.max_request)
        self.size = self.input_bytes + output_bytes

    def value(self, message: Value, value: Any) -> None:
        """Assigns an input its region of shared memory, or hands it to the packer. The encoder calls this."""
        if not _is_numeric(value):
            self.packer.value(message, value)
            return
        tensor, region = message.tensor, message.tensor.region
        tensor.dtype, region.size = dtypes.from_numpy(value.dtype).number, value.nbytes
        tensor.shape.extend(value.shape)
        shared = mapping_of(value) if value.nbytes >= _WORTH_LOOKING else None
        if shared and shared.calls is self._calls and value.flags.aligned:
            region.arena, region.offset = shared.number, value.ctypes.data - shared.address
        else:
            region.offset, self.regions[message.name] = self.input_bytes, region
            self.input_bytes = packets.aligned(self.input_bytes + value.nbytes)


class RequestTemplate:
    """A run's request in one arena, with the reply that it got last."""

    def __init__(self, layout: ArenaLayout, number: int, arena: codec.Array) -> None:
        self.spec, self._arena = layout.spec, arena
        #: For each input, in order: its array in the arena, or None if it is not to be copied there.
        self._targets: list[codec.Array | None] = []
        for name, value in layout.values.items():
            target = None
            if region := layout.regions.get(name):
                region.arena = number
                target = np.ndarray(value.shape, value.dtype, arena, region.offset)
            self._targets.append(target)
        outputs = layout.request.run.room
        outputs.arena, outputs.offset, outputs.size = number, layout.input_bytes, arena.size - layout.input_bytes
        self.message = layout.request.SerializeToString()
        self._inputs = [
            (name, target.shape, target.dtype, target, target.nbytes >= _WORTH_LOOKING)
            for name, target in zip(layout.values, self._targets, strict=True)
            if target is not None
        ]
        all_copied = layout.repeatable and len(self._inputs) == len(self._targets)
        self.refillable = all_copied and len(self.message) <= packets.LONGEST_PACKET
        #: The last reply, if all its outputs lay in the arena, with their names, views and offsets.
        self.reply = b""
        self.outputs: list[tuple[str, codec.Array, int]] = []
        self.output_bytes = 0
        #: How many answers in a row have come quickly.
        self.streak = 0

    def fill(self, inputs: Mapping[str, Any]) -> None:
        """Copies in the inputs of a run with this template's key."""
        for target, value in zip(self._targets, inputs.values(), strict=True):
            if target is not None:
                target[...] = value

    def refill(self, inputs: Mapping[str, Any]) -> bool:
        """Copies the inputs in, if they are like the last. This is quicker than making their key."""
        if type(inputs) is not dict or len(inputs) != len(self._inputs):
            return False
        for name, shape, dtype, target, large in self._inputs:
            value = inputs.get(name)
            if type(value) is not np.ndarray or value.dtype is not dtype or value.shape != shape:
                return False
            if large and mapping_of(value):
                return False
            target[...] = value
        return True

    def learn(self, message: bytes, reply: Reply) -> bool:
        """Remembers a reply if all its outputs lie in the arena, and says whether they do."""
        values = reply.outputs.values
        if not all(value.tensor.region.arena for value in values):
            return False
        self.reply = b""  # An interrupt must not leave the old reply with the new outputs.
        self.outputs = [
            (value.name, codec.read_tensor(value.tensor, lambda _: self._arena), value.tensor.region.offset)
            for value in values
        ]
        self.reply, self.output_bytes = message, sum(view.nbytes for _, view, _ in self.outputs)
        return True
