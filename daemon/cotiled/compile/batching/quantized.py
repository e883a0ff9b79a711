"""Joins the rows of dynamically quantized products, while each request keeps its own scale and zero point.

The fused operators take one scale and one zero point, and only they share the model's packed weights. So they are
given the requests' integers with a scale of 1 and a zero point of 0, and the rest is applied to each row afterwards:

    (q - zero) @ w * scale  =  (q @ w - zero * (ones @ w)) * scale

The sums are integers, which a float holds exactly up to 2^24.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from onnx import TensorProto

from cotiled.compile.batching.rows import Rows, Writer

_MICROSOFT = "com.microsoft"


class Quantized(NamedTuple):
    """What DynamicQuantizeLinear makes of one request's value."""

    integers: str
    scale: str
    zero_point: str


class Weights(NamedTuple):
    """A product's constants. The last two may be empty."""

    integers: str
    scale: str
    zero_point: str
    bias: str


class QuantizedRows:
    def __init__(self, writer: Writer, rows: Rows, requests: Sequence[Quantized]) -> None:
        self._writer, self.rows = writer, rows
        joined = rows.join([each.integers for each in requests])
        columns = [writer.node("Concat", count, writer.integer(1), axis=0) for count in rows.counts]

        def by_row(scalars: Sequence[str]) -> str:
            parts = (writer.node("Expand", scalar, column) for scalar, column in zip(scalars, columns, strict=True))
            return writer.node("Concat", *parts, axis=0)

        self._scales = by_row([each.scale for each in requests])
        self._zeros = writer.node("Cast", by_row([each.zero_point for each in requests]), to=TensorProto.FLOAT)
        # The row of ones sums each column. The row of 255 makes an operator that finds its own scale find 1.
        width = writer.node("Gather", writer.node("Shape", joined), writer.integer(1))
        extra = writer.constant(TensorProto.UINT8, [2, 1], [1, 255])
        extra = writer.node("Expand", extra, writer.node("Concat", writer.integer(2), width, axis=0))
        self._integers = writer.node("Concat", joined, extra, axis=0)

    @cached_property
    def _floats(self) -> str:
        return self._writer.node("Cast", self._integers, to=TensorProto.FLOAT)

    def multiply(self, operator: str, weights: Weights) -> str:
        """Returns the joined result of DynamicQuantizeMatMul or MatMulIntegerToFloat."""
        writer, node = self._writer, self._writer.node
        zero, one = (writer.constant(TensorProto.FLOAT, [], [value]) for value in (0, 1))
        ones = node("Add", node("Mul", weights.scale, zero), one)
        if operator == "DynamicQuantizeMatMul":
            inputs = [self._floats, weights.integers, ones, weights.zero_point]
        else:
            inputs = [self._integers, weights.integers, one, ones, "", weights.zero_point]
        sums = node(operator, *inputs, domain=_MICROSOFT)
        columns = writer.slice(sums, writer.integer(-2), writer.integer(-1))
        sums = node("Sub", writer.slice(sums, writer.integer(0), writer.integer(-2)), node("Mul", self._zeros, columns))
        scaled = node("Mul", sums, node("Mul", self._scales, weights.scale))
        return node("Add", scaled, weights.bias) if weights.bias else scaled
