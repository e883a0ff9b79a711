"""Buckets: which size a dimension is padded to, and how the outputs are cut back. Pure logic."""

import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from cotile_proto.errors import InvalidArgument
from cotile_proto.tensors import dtypes
from cotile_proto.tensors.shapes import NAMELESS, Shape, declared
from cotile_proto.text import listed
from cotile_proto.v1.model_pb2 import Formula, Port, Range, Signature
from cotile_proto.v1.service_pb2 import Serving

_MOST_BUCKETS = 256


class Split(NamedTuple):
    """A batch that runs in pieces."""

    #: The rows of a piece, and of the whole padded batch.
    rows: int
    total: int
    #: The batch axis of each input and output that has one.
    inputs: Mapping[str, int]
    outputs: Mapping[str, int]

    def piece(self, shapes: Mapping[str, Shape]) -> dict[str, Shape]:
        return {
            name: tuple(self.rows if axis == self.inputs.get(name) else size for axis, size in enumerate(shape))
            for name, shape in shapes.items()
        }


class Padding:
    """A model's buckets. Raises InvalidArgument for those whose padding could not be undone."""

    def __init__(self, signature: Signature, serving: Serving, bounds: Mapping[str, Range]) -> None:
        self._declared = {port.name: declared(port) for port in signature.inputs}
        self.buckets = {dim: sorted(set(sizes.sizes)) for dim, sizes in serving.buckets.items()}
        self.values = dict(serving.pad_values)
        named = {dim for shape in self._declared.values() for dim in shape if isinstance(dim, str)} - NAMELESS
        for dim, sizes in self.buckets.items():
            if dim not in named:
                raise InvalidArgument(f"buckets: the model has no dimension {dim!r}; it has {listed(sorted(named))}")
            if not 0 < len(sizes) <= _MOST_BUCKETS or sizes[0] < 1:
                raise InvalidArgument(f"buckets: {dim!r} needs 1 to {_MOST_BUCKETS} positive sizes")
            if dim in bounds and sizes[-1] > bounds[dim].upper:
                raise InvalidArgument(f"buckets: {sizes[-1]} is above the upper bound of {dim!r}")
        if unknown := self.values.keys() - self._declared.keys():
            raise InvalidArgument(f"pad_values: the model has no input {listed(unknown)}")
        batches = [dim for dim in self.buckets if dim in signature.batch_dimensions]
        #: The bucketed dimension that is split past its largest bucket, if there is one.
        self._splittable = batches[0] if batches else None
        firsts = {shape[0] if shape else None for shape in self._declared.values()}
        #: That dimension, if it is the first of every input, so that requests can be stacked along it.
        self.batch = self._splittable if firsts == {self._splittable} else None
        #: For each output, its padded axes and their dimensions.
        self._cuts = {port.name: self._undo(port) for port in signature.outputs} if self.buckets else {}
        for dim in batches:
            if obstacle := signature.batch_dimensions[dim]:
                raise InvalidArgument(
                    f"buckets: padding or splitting {dim!r} could change the results, which may be computed over "
                    f"all of {dim!r}: {obstacle}; leave that dimension out of the buckets"
                )
        for port in signature.inputs:
            if self.buckets.keys() & self._declared[port.name] and not dtypes.of_tensor_type(port.type):
                raise InvalidArgument(f"buckets: input {port.name!r} is {port.type}, which cannot be padded")

    def _undo(self, port: Port) -> dict[int, str]:
        if not port.HasField("prediction"):
            raise _irreversible(port.name, "its shape cannot be predicted")
        cut = {}
        for axis, formula in enumerate(port.prediction.dims):
            term = formula.WhichOneof("term")
            if term is None:
                raise _irreversible(port.name, f"its axis {axis} depends on the data")
            if padded := set(self._padded_in(formula)):
                if term != "axis":
                    raise _irreversible(port.name, f"its axis {axis} is computed from {listed(sorted(padded))}")
                cut[axis] = padded.pop()
        return cut

    def _padded_in(self, formula: Formula) -> Iterator[str]:
        if formula.HasField("axis"):
            for dim in self._declared.get(formula.axis.input, [])[formula.axis.axis :][:1]:
                if isinstance(dim, str) and dim in self.buckets:
                    yield dim
        for operand in formula.operation.operands:
            yield from self._padded_in(operand)

    def size(self, dim: str, size: int) -> int:
        """The padded size. Past the largest bucket, a batch is padded to a multiple of it, and any other is left."""
        buckets = self.buckets[dim]
        beyond = -(-size // buckets[-1]) * buckets[-1] if dim == self._splittable else size
        return next((bucket for bucket in buckets if bucket >= size), beyond)

    def split(self, sizes: Mapping[str, int]) -> Split | None:
        dim = self._splittable
        if dim is None or sizes.get(dim, 0) <= self.buckets[dim][-1]:
            return None
        inputs = {name: shape.index(dim) for name, shape in self._declared.items() if dim in shape}
        outputs = {name: axis for name, cut in self._cuts.items() for axis in cut if cut[axis] == dim}
        return Split(self.buckets[dim][-1], self.size(dim, sizes[dim]), inputs, outputs)

    def padded(self, shapes: Mapping[str, Shape]) -> dict[str, Shape]:
        return {name: self._padded(shape, self._declared.get(name, [])) for name, shape in shapes.items()}

    def _padded(self, shape: Shape, dims: list[int | str | None]) -> Shape:
        return tuple(
            self.size(dim, size) if isinstance(dim, str) and dim in self.buckets else size
            for size, dim in itertools.zip_longest(shape, dims)
        )

    def cuts(self, output: str, sizes: Mapping[str, int]) -> dict[int, tuple[int, int]]:
        """For each padded axis of the output: its real size, and its padded one."""
        cut = self._cuts.get(output, {})
        real = {axis: (sizes[dim], self.size(dim, sizes[dim])) for axis, dim in cut.items() if dim in sizes}
        return {axis: pair for axis, pair in real.items() if pair[0] != pair[1]}

    def combinations(self) -> Iterator[dict[str, Shape]]:
        """The inputs' shapes for every choice of buckets; none unless the buckets fix them all."""
        if all(isinstance(dim, int) or dim in self.buckets for shape in self._declared.values() for dim in shape):
            for choice in itertools.product(*self.buckets.values()):
                sizes: dict[object, int] = dict(zip(self.buckets, choice, strict=True))
                yield {
                    name: tuple(dim if isinstance(dim, int) else sizes[dim] for dim in shape)
                    for name, shape in self._declared.items()
                }


def _irreversible(output: str, why: str) -> InvalidArgument:
    return InvalidArgument(f"buckets: the padding of output {output!r} could not be undone, because {why}")
