"""Writes the nodes that join several requests' rows into one matrix, and split it again, in any opset from 7."""

from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property
from typing import Any

from onnx import GraphProto, TensorProto, helper


class Writer:
    """Adds nodes of its own to a graph. `numbers` is shared with the graphs around it, so that names are unique."""

    def __init__(self, graph: GraphProto, opset: int, numbers: Iterator[int]) -> None:
        self.graph, self.opset, self.numbers = graph, opset, numbers
        self._constants: dict[Hashable, str] = {}
        #: Vectors of counts. If any is not zero, the run's results are wrong.
        self.faults: list[str] = []

    def name(self) -> str:
        return f"b{next(self.numbers)}"

    def node(self, operator: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        output = output or self.name()
        self.graph.node.append(helper.make_node(operator, inputs, [output], **attributes))
        return output

    def constant(self, element_type: int, shape: list[int], values: list[int]) -> str:
        key = element_type, tuple(shape), tuple(values)
        if key not in self._constants:
            self._constants[key] = name = self.name()
            self.graph.initializer.append(helper.make_tensor(name, element_type, shape, values))
        return self._constants[key]

    def integer(self, value: int) -> str:
        """A constant vector of one element."""
        return self.constant(TensorProto.INT64, [1], [value])

    def slice(self, value: str, start: str, end: str, output: str = "") -> str:
        """Along the first axis."""
        return self.node("Slice" if self.opset >= 10 else "DynamicSlice", value, start, end, output=output)

    def sizes(self, value: str, end: int) -> str:
        """The sizes of the axes before `end`."""
        if self.opset >= 15:
            return self.node("Shape", value, end=end)
        return self.slice(self.node("Shape", value), self.integer(0), self.integer(end))

    def matrix(self, value: str) -> str:
        if self.opset >= 11:
            return self.node("Flatten", value, axis=-1)
        width = self.node("Gather", self.node("Shape", value), self.integer(-1))
        return self.node("Reshape", value, self.node("Concat", self.integer(-1), width, axis=0))

    def fault_if(self, flags: str) -> None:
        """Counts a fault for each true element of a boolean vector."""
        self.faults.append(self.node("Cast", flags, to=TensorProto.INT64))

    def agreed(self, conditions: Sequence[str]) -> str:
        """The first of these conditions. It is a fault if another differs."""
        vectors = [self.node("Reshape", condition, self.integer(1)) for condition in conditions]
        self.fault_if(self.node("Xor", self.node("Concat", *vectors, axis=0), vectors[0]))
        return vectors[0]

    def output_faults(self, name: str) -> None:
        """Adds the output that counts the faults. No node could fail the run instead, since OpenVINO lets them pass."""
        self.node("ReduceSum", self.node("Concat", self.integer(0), *self.faults, axis=0), output=name)
        self.graph.output.append(helper.make_tensor_value_info(name, TensorProto.INT64, [1]))


class Rows:
    """The leading axes of one value of each request. It joins and splits any values that have those same axes."""

    def __init__(self, writer: Writer, values: Sequence[str], *, are_matrices: bool) -> None:
        self._writer, self._values, self._are_matrices = writer, values, are_matrices

    def join(self, values: Sequence[str]) -> str:
        matrices = self._matrices if values == self._values else self._as_matrices(values)
        return self._writer.node("Concat", *matrices, axis=0)

    def _as_matrices(self, values: Sequence[str]) -> Sequence[str]:
        return values if self._are_matrices else [self._writer.matrix(value) for value in values]

    @cached_property
    def _matrices(self) -> Sequence[str]:
        return self._as_matrices(self._values)

    def split(self, joined: str, outputs: Sequence[str]) -> None:
        """Gives each request its rows, with the leading axes that its value had."""
        writer = self._writer
        parts = outputs if self._are_matrices else [writer.name() for _ in outputs]
        if writer.opset >= 13:
            writer.graph.node.append(helper.make_node("Split", [joined, self._all_counts], parts, axis=0))
        else:
            for part, start, end in zip(parts, self._offsets, self._offsets[1:], strict=False):
                writer.slice(joined, start, end, part)
        if not self._are_matrices:
            for part, shape, output in zip(parts, self._shapes, outputs, strict=True):
                writer.node("Reshape", part, shape, output=output)

    @cached_property
    def counts(self) -> list[str]:
        return [self._writer.sizes(matrix, 1) for matrix in self._matrices]

    @cached_property
    def _all_counts(self) -> str:
        return self._writer.node("Concat", *self.counts, axis=0)

    @cached_property
    def _offsets(self) -> list[str]:
        offsets = [self._writer.integer(0), self.counts[0]]
        for count in self.counts[1:]:
            offsets.append(self._writer.node("Add", offsets[-1], count))
        return offsets

    @cached_property
    def _shapes(self) -> list[str]:
        """A request without rows is a fault, because Reshape would take its size of 0 to mean another."""
        writer = self._writer
        shapes = [writer.node("Concat", writer.sizes(value, -1), writer.integer(-1), axis=0) for value in self._values]
        sizes = writer.node("Concat", *shapes, axis=0)
        writer.fault_if(writer.node("Not", writer.node("Cast", sizes, to=TensorProto.BOOL)))
        return shapes
