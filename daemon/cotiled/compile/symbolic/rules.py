"""Corrections to the inference library, where it guesses or gives up. Each is right or says unknown."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
import sympy
from onnx import NodeProto

from cotiled.compile import skeleton
from cotiled.compile.symbolic.sizes import Shape, Size, Sizes


@dataclasses.dataclass(frozen=True)
class Value:
    """What is known of a value. Only a tensor has a shape."""

    type: ir.TypeProtocol | None = None
    shape: Shape | None = None
    #: Of a short integer or boolean vector or scalar.
    elements: Shape | None = None
    constant: ir.TensorProtocol | None = None


#: An optional input that is left out is None.
Inputs = Sequence[Value | None]

BROADCASTING = {
    *("Add", "Sub", "Mul", "Div", "Mod", "Pow", "Max", "Min", "Mean", "Sum", "Where", "StringConcat"),
    *("Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual", "And", "Or", "Xor"),
    *("BitShift", "BitwiseAnd", "BitwiseOr", "BitwiseXor"),
}
#: Inputs that the library takes to be absent unless they are constants.
_PARAMETERS = {"Pad": (3,), "DFT": (1, 2), "STFT": (1, 3), "Split": (1,)}
_MATRIX_PRODUCTS = {"MatMul": 1, "MatMulInteger": 1, "QLinearMatMul": 3}
_ENDLESS = 2**31 - 1


def correct(sizes: Sizes, node: NodeProto, inputs: Inputs, outputs: list[Value]) -> list[Value]:
    """`outputs` are the library's answer."""
    op, given = node.op_type, [value for value in inputs if value]
    if node.domain:
        return outputs
    if any((value := _at(inputs, index)) and value.constant is None for index in _PARAMETERS.get(op, ())):
        return [Value(value.type, _unknown_like(sizes, value.shape)) for value in outputs]
    first = outputs[0]
    if op in BROADCASTING:
        shapes = [value.shape for value in given if value.shape is not None]
        shape = sizes.broadcast(shapes) if len(shapes) == len(given) else None
        return [Value(first.type, shape, _compute(sizes, op, given))]
    if op in _MATRIX_PRODUCTS and first.shape is not None:
        left, right = given[0].shape, given[_MATRIX_PRODUCTS[op]].shape
        stacks = sizes.broadcast([(left or ())[:-2], (right or ())[:-2]])
        return [Value(first.type, stacks + first.shape[len(stacks) :])]
    if op in _RULES:
        return _RULES[op](sizes, skeleton.attributes(node), inputs, outputs)
    return outputs


def _at(inputs: Inputs, index: int) -> Value | None:
    return inputs[index] if index < len(inputs) else None


def _unknown_like(sizes: Sizes, shape: Shape | None) -> Shape | None:
    return None if shape is None else tuple(sizes.unknown() for _ in shape)


def _compute(sizes: Sizes, op: str, inputs: Sequence[Value]) -> Shape | None:
    """The arithmetic that exporters do on shapes."""

    def equal(left: Size, right: Size) -> Size:
        if right.is_negative and sizes.natural(left):
            return sympy.Integer(0)
        return None if (same := (left - right).is_zero) is None else sympy.Integer(int(same))

    def natural(*operands: Size) -> bool:
        return all(map(sizes.natural, operands)) and operands[-1] != 0

    operations: dict[str, Callable[..., Size]] = {
        "Add": sympy.Add,
        "Mul": sympy.Mul,
        "Min": sympy.Min,
        "Max": sympy.Max,
        "Sub": lambda left, right: left - right,
        "Div": lambda left, right: left // right if natural(left, right) else None,
        "Mod": lambda left, right: left % right if natural(left, right) else None,
        "Equal": equal,
        "Where": lambda flag, yes, no: (yes if flag else no) if flag.is_Integer else None,
    }
    columns = [value.elements for value in inputs if value.elements]
    if op not in operations or len(columns) < len(inputs):
        return None
    count = max(map(len, columns))
    results = tuple(operations[op](*(column[i % len(column)] for column in columns)) for i in range(count))
    return None if None in results else results


def _expand(sizes: Sizes, _: dict[str, Any], inputs: Inputs, outputs: list[Value]) -> list[Value]:
    data, target = (value or Value() for value in inputs)
    wanted = target.elements
    if wanted is None and target.shape and target.shape[0].is_Integer and target.shape[0] <= skeleton.SMALL:
        wanted = tuple(sizes.unknown() for _ in range(target.shape[0]))
    if data.shape is None or wanted is None:
        return [Value(data.type)]
    return [Value(data.type, sizes.broadcast([data.shape, wanted]))]


def _fill(_: Sizes, attributes: dict[str, Any], __: Inputs, outputs: list[Value]) -> list[Value]:
    [output] = outputs
    element = skeleton.integers(attributes["value"]) if "value" in attributes else None
    match output.shape:
        case (count,) if element and count.is_Integer and count <= skeleton.SMALL:
            return [Value(output.type, output.shape, (sympy.Integer(element[0]),) * int(count))]
    return outputs


def _squeeze(_: Sizes, attributes: dict[str, Any], inputs: Inputs, outputs: list[Value]) -> list[Value]:
    """With no axes named, the rank depends on which sizes are 1."""
    data, axes = inputs[0] or Value(), _at(inputs, 1)
    if attributes.get("axes") or (axes and axes.elements):
        return outputs
    fixed = data.shape is not None and all(size.is_Integer for size in data.shape)
    return outputs if fixed and not axes else [Value(data.type)]


def _slice(sizes: Sizes, attributes: dict[str, Any], inputs: Inputs, _: list[Value]) -> list[Value]:
    data = inputs[0] or Value()
    if data.shape is None:
        return [Value(data.type)]

    def parameter(index: int, name: str, default: Sequence[int] = ()) -> Shape | None:
        value = _at(inputs, index)
        return value.elements if value else tuple(map(sympy.Integer, attributes.get(name, default)))

    starts, ends = parameter(1, "starts"), parameter(2, "ends")
    axes = parameter(3, "axes", range(len(starts or ends or data.shape)))
    if axes is None or not all(axis.is_Integer for axis in axes):
        return [Value(data.type, _unknown_like(sizes, data.shape))]
    steps = parameter(4, "steps", [1] * len(axes))
    shape, elements = list(data.shape), None
    for index, axis in enumerate(axes):
        extent, shape[axis] = shape[axis], sizes.unknown()
        if not (starts and ends and steps and (step := steps[index]).is_Integer):
            continue
        start, end = starts[index], ends[index]
        if step < 0 and end.is_Integer and end >= _ENDLESS:
            continue  # onnxruntime departs from the standard here.
        last = extent if step > 0 else extent - 1
        start = _position(sizes, start, extent, 0, last)
        end = _position(sizes, end, extent, 0 if step > 0 else -1, last)
        length = ((end - start) * sympy.sign(step) + abs(step) - 1) // abs(step)
        shape[axis] = length if sizes.natural(length) else sympy.Max(0, length)
        if data.elements and start.is_Integer and end.is_Integer:
            elements = tuple(data.elements[i] for i in range(start, end, step))
    return [Value(data.type, tuple(shape), elements)]


def _position(sizes: Sizes, index: Size, extent: Size, lowest: int, highest: Size) -> Size:
    if index == lowest == 0 and highest == extent:
        return index
    if index.is_Integer and index >= _ENDLESS:
        return highest
    if sizes.natural(index):
        return sympy.Min(index, highest)
    if index.is_Integer and index <= -_ENDLESS:
        return sympy.Min(lowest, highest)
    from_end = sympy.Min(1, sympy.Max(0, -index))
    return sympy.Min(sympy.Max(index + extent * from_end, lowest), highest)


_RULES: dict[str, Callable[[Sizes, dict[str, Any], Inputs, list[Value]], list[Value]]] = {
    "ConstantOfShape": _fill,
    "Expand": _expand,
    "Slice": _slice,
    "Squeeze": _squeeze,
}
