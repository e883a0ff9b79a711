"""Request templates: plain runs laid out in an arena.

    an arena    [ input | input | ...   | region for the outputs        ]      each part 64-byte aligned

With its tensors in the arena, a run of the same shapes makes the same request and gets the same reply. So
repeating it costs a copy in, a send, a comparison and a copy out. An input that lies in shared memory already, as
a decoder's caches do, is named where it is.
"""

import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from cotile._transport.encoding import encode_run, in_order
from cotile._transport.worker import RunSpec, WorkerConnection
from cotile_proto.ipc import packets
from cotile_proto.tensors import codec, dtypes
from cotile_proto.tensors.shapes import Shape
from cotile_proto.v1.service_pb2 import Reply
from cotile_proto.v1.values_pb2 import Region

#: An arena's number, and an offset in it.
Place = tuple[int, int]

#: From this size, looking whether a repeated run's input lies in shared memory costs less than copying it.
_WORTH_LOOKING = 16 << 10
#: Results from this size in all are handed over where they lie.
_LEND_FROM = 128 << 10
#: Lesser results beside those are copied, up to this size in all or an eighth of the whole.
_WORTH_COPYING = 1 << 20


def may_lend(output_bytes: int, arena_size: int) -> bool:
    return output_bytes >= _LEND_FROM and 8 * output_bytes >= arena_size


def template_key(spec: RunSpec, values: Mapping[str, Any], places: Mapping[str, Place]) -> Hashable:
    """A key that is equal for runs that can share a template, or None for a run that can share none."""
    if spec.keep:
        return None
    key: list[Any] = [spec, *places.items()]
    for name, value in values.items():
        if type(value) is not np.ndarray or (dtype := value.dtype).kind in "OUST":
            return None
        key += (name, value.shape, dtype)
    return tuple(key)


class ArenaLayout:
    """An encoded run whose arrays have offsets, in an arena that has yet to be chosen."""

    def __init__(
        self,
        worker: WorkerConnection,
        spec: RunSpec,
        values: Mapping[str, Any],
        places: Mapping[str, Place],
        unforeseen: int,
    ) -> None:
        """`places` has the inputs that lie in shared memory. `unforeseen` is a guess at outputs of unknown shape."""
        self.spec, self.values, self.places = spec, values, places
        #: Takes the values that no arena can hold.
        self.packer = worker.packer()
        #: The offsets of the inputs that are to be copied to the arena, and the bytes that they take.
        self.offsets: dict[str, int] = {}
        self.input_bytes = 0
        #: The regions in the request that name that arena.
        self.regions: list[Region] = []
        arrays = {
            name: value
            for name, value in values.items()
            if type(value) is np.ndarray and value.dtype.kind not in "OUST"
        }
        self.request, shapes = encode_run(worker, spec, values, self.packer, skip=arrays)
        self._add(arrays, as_series=worker.protocol >= 2 and len(arrays) >= codec.MANY)
        codec.check_size("the inputs take", self.input_bytes, worker.max_request)
        contract, kept = spec.model.contract, set(spec.keep)
        names = [name for name in spec.outputs or contract.outputs if name in contract.numeric and name not in kept]
        self.request.run.takes_series |= len(names) >= codec.MANY
        known = contract.exact_shapes(names, shapes)
        #: The bytes of the outputs whose shapes are known ahead, and whether there are others.
        self.foreseen = sum(
            [packets.aligned(math.prod(shape) * contract.numeric[name].itemsize) for name, shape in known.items()]
        )
        self.uncertain = len(known) < len(set(names))
        codec.check_size("the outputs would take", self.foreseen, worker.max_request)
        self.least_size = self.input_bytes + self.foreseen
        self.size = self.least_size + (unforeseen * 9 // 8 if self.uncertain else 0)

    def may_lend(self, arena_size: int) -> bool:
        return may_lend(self.size - self.input_bytes, arena_size)

    def _add(self, arrays: Mapping[str, codec.Array], *, as_series: bool) -> None:
        """Names the arrays in the request, each where it lies or where it is to be copied."""
        alike: dict[tuple[Shape, np.dtype[Any], int], dict[str, int]] = {}
        for name, array in arrays.items():
            number, offset = self.places.get(name) or (0, self.input_bytes)
            if not number:
                self.offsets[name], self.input_bytes = offset, packets.aligned(offset + array.nbytes)
            alike.setdefault((array.shape, array.dtype, number), {})[name] = offset
        run = self.request.run
        for (shape, dtype, number), offsets in alike.items():
            if as_series and len(offsets) > 1:
                codec.write_series(series := run.series.add(), shape, dtype, offsets, offsets.values(), number)
                self.regions += [] if number else [series.region]
                continue
            for name, offset in offsets.items():
                region = (tensor := run.inputs.add(name=name).tensor).region
                tensor.dtype = dtypes.from_numpy(dtype).number
                tensor.shape.extend(shape)
                region.arena, region.offset, region.size = number, offset, arrays[name].nbytes
                self.regions += [] if number else [region]


class RequestTemplate:
    """A run's request in one arena, with the reply that it got last."""

    def __init__(self, layout: ArenaLayout, number: int, arena: codec.Array) -> None:
        self.spec, self._arena = layout.spec, arena
        self.foreseen = layout.foreseen if layout.uncertain else None
        #: For each input that is copied: its name, shape and type, its array in the arena, and whether it is large.
        self._inputs: list[tuple[str, Shape, np.dtype[Any], codec.Array, bool]] = []
        for region in layout.regions:
            region.arena = number
        for name, offset in layout.offsets.items():
            target = np.ndarray(layout.values[name].shape, layout.values[name].dtype, arena, offset)
            self._inputs.append((name, target.shape, target.dtype, target, target.nbytes >= _WORTH_LOOKING))
        outputs = layout.request.run.room
        outputs.arena, outputs.offset, outputs.size = number, layout.input_bytes, arena.size - layout.input_bytes
        self.message = layout.request.SerializeToString()
        all_copied = not layout.spec.keep and len(self._inputs) == len(layout.values)
        self.refillable = all_copied and len(self.message) <= packets.LONGEST_PACKET
        #: The last reply, if all its outputs lay in the arena.
        self.reply = b""
        #: The outputs in the arena: their names, shapes, types, offsets and sizes, and their bytes in all.
        self._outputs: list[tuple[str, Shape, np.dtype[Any], int, int]] = []
        self.output_bytes = 0
        #: Their names and arrays, if they are to be copied; otherwise the sizes of those that are to be lent.
        self.views: list[tuple[str, codec.Array]] | None = None
        self._lent_sizes: set[int] = set()
        #: How many answers in a row have come quickly.
        self.streak = 0

    def fill(self, values: Mapping[str, Any]) -> None:
        """Copies in the inputs of a run with this template's key."""
        for name, _, _, target, _ in self._inputs:
            target[...] = values[name]

    def refill(self, inputs: Mapping[str, Any], locate: Callable[[Any], Place | None]) -> bool:
        """Copies the inputs in, if they are like the last. This is quicker than making their key."""
        if type(inputs) is not dict or len(inputs) != len(self._inputs):
            return False
        for name, shape, dtype, target, large in self._inputs:
            value = inputs.get(name)
            if type(value) is not np.ndarray or value.dtype is not dtype or value.shape != shape:
                return False
            if large and value.base is not None and locate(value):
                return False
            target[...] = value
        return True

    def learn(self, message: bytes, reply: Reply) -> bool:
        """Notes the outputs that lie in the arena. If all do, it remembers the reply, and returns True."""
        self.reply = b""  # An interrupt must not leave the old reply with the new outputs.
        found, by_size, outputs = {}, dict[int, int](), reply.outputs
        for value in outputs.values:
            if (region := (tensor := value.tensor).region).arena:
                name, size = value.name, region.size
                found[name] = name, tuple(tensor.shape[:]), dtypes.to_numpy(tensor.dtype), region.offset, size
                by_size[size] = by_size.get(size, 0) + size
        in_arena = [series for series in outputs.series if series.region.arena]
        whole = len(found) + len(in_arena) == len(outputs.values) + len(outputs.series)
        for series in in_arena:
            shape, dtype, size = tuple(series.shape[:]), dtypes.to_numpy(series.dtype), series.region.size
            for name, offset in zip(series.names[:], series.offsets[:], strict=True):
                found[name] = name, shape, dtype, offset, size
            by_size[size] = by_size.get(size, 0) + size * len(series.names)
        self._outputs = list(in_order(self.spec, found).values())
        self.output_bytes = sum(by_size.values())
        if may_lend(self.output_bytes, self._arena.size):
            self.views, self._lent_sizes = None, _worth_lending(by_size)
        else:
            self.views = [
                (name, np.ndarray(shape, dtype, self._arena, start)) for name, shape, dtype, start, _ in self._outputs
            ]
        if whole:
            self.reply = message
        return whole

    def results(self, loan: codec.Array | None) -> dict[str, Any]:
        """The outputs in the arena, as views of `loan` or as copies."""
        lent = () if loan is None else self._lent_sizes
        return {
            name: np.ndarray(shape, dtype, loan, start)
            if size in lent
            else np.ndarray(shape, dtype, self._arena, start).copy()
            for name, shape, dtype, start, size in self._outputs
        }


def _worth_lending(by_size: Mapping[int, int]) -> set[int]:
    """Chooses among the sizes of outputs, given the bytes that those of each size take together.

    The lesser ones are copied, so that a caller who collects a decoder's logits does not hold its caches too.
    """
    sizes, allowance = sorted(by_size, key=by_size.__getitem__), max(_WORTH_COPYING, sum(by_size.values()) // 8)
    while len(sizes) > 1 and by_size[sizes[0]] <= allowance:
        allowance -= by_size[sizes.pop(0)]
    return set(sizes)
