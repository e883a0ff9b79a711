"""Corrections to the inference library, where it guesses or gives up. Each is right or says unknown."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
import sympy
from onnx import NodeProto

from cotiled.compile.analysis import skeleton
from cotiled.compile.analysis.symbolic.sizes import Shape, Size, Sizes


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

_COMPARISONS = ("Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual")
#: Inputs that the library takes to be absent unless they are constants.
_PARAMETERS = {"Pad": (3,), "DFT": (1, 2), "STFT": (1, 3), "Split": (1,)}
_MATRIX_PRODUCTS = {"MatMul": 1, "MatMulInteger": 1, "QLinearMatMul": 3}
_QUANTIZED_PRODUCTS = ("DynamicQuantizeMatMul", "MatMulIntegerToFloat")
_ENDLESS = 2**31 - 1


def infer(sizes: Sizes, node: NodeProto, inputs: Inputs) -> list[Value] | None:
    """Returns the outputs of a node that the library is not asked about, since it is slow on those or lacks them."""
    op, given = node.op_type, [value for value in inputs if value]
    if node.domain:
        return _quantized_product(given) if node.domain == "com.microsoft" and op in _QUANTIZED_PRODUCTS else None
    if op in skeleton.BROADCASTING:
        shapes = [value.shape for value in given if value.shape is not None]
        shape = sizes.broadcast(shapes) if len(shapes) == len(given) else None
        kind = ir.TensorType(ir.DataType.BOOL) if op in _COMPARISONS else given[op == "Where"].type
        return [Value(kind, shape, _compute(sizes, op, given))]
    if op == "LayerNormalization" and len(node.output) == 1:  # onnxruntime writes it into graphs of any opset.
        return [Value(given[0].type, given[0].shape)]
    if op == "Concat":
        return [_concat(sizes, skeleton.attributes(node)["axis"], given)]
    return _slice(sizes, skeleton.attributes(node), inputs) if op == "Slice" else None


def correct(sizes: Sizes, node: NodeProto, inputs: Inputs, outputs: list[Value]) -> list[Value]:
    """Returns a node's outputs, corrected. `outputs` are the library's answer."""
    op, given = node.op_type, [value for value in inputs if value]
    if node.domain:
        return outputs
    if any((value := _at(inputs, index)) and value.constant is None for index in _PARAMETERS.get(op, ())):
        return _forget(sizes, outputs)
    first = outputs[0]
    if op in _MATRIX_PRODUCTS and first.shape is not None:
        left, right = given[0].shape, given[_MATRIX_PRODUCTS[op]].shape
        stacks = sizes.broadcast([(left or ())[:-2], (right or ())[:-2]])
        return [Value(first.type, stacks + first.shape[len(stacks) :])]
    if op in _RULES:
        return _RULES[op](sizes, skeleton.attributes(node), inputs, outputs)
    return outputs


def _quantized_product(given: Sequence[Value]) -> list[Value] | None:
    """The third input is a scale, of the result's type."""
    rows, matrix, scale = given[:3]
    if not (rows.shape and matrix.shape and len(matrix.shape) == 2):
        return None
    return [Value(scale.type, (*rows.shape[:-1], matrix.shape[1]))]


def _at(inputs: Inputs, index: int) -> Value | None:
    return inputs[index] if index < len(inputs) else None


def _forget(sizes: Sizes, values: Sequence[Value], keep: int = 0) -> list[Value]:
    """The same ranks, with only the first `keep` sizes known."""
    return [Value(v.type, v.shape and (*v.shape[:keep], *(sizes.unknown() for _ in v.shape[keep:]))) for v in values]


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


def _as_shape(sizes: Sizes, value: Value | None) -> Shape | None:
    """The shape that a vector's elements spell."""
    match value:
        case Value(elements=None, shape=(rank,)) if rank.is_Integer and rank <= skeleton.SMALL:
            return tuple(sizes.unknown() for _ in range(rank))
    return value.elements if value else None


def _concat(sizes: Sizes, axis: int, parts: Sequence[Value]) -> Value:
    shapes = [part.shape for part in parts if part.shape is not None]
    if not shapes:
        return Value(parts[0].type)
    columns = list(zip(*shapes, strict=True))
    shape = [max(column, key=lambda size: (size.is_Integer, sizes.is_known(size))) for column in columns]
    shape[axis] = sympy.Add(*columns[axis]) if len(shapes) == len(parts) else sizes.unknown()
    elements = tuple(element for part in parts for element in part.elements or ())
    whole = shape == [len(elements)] and len(elements) <= skeleton.SMALL
    return Value(parts[0].type, tuple(shape), elements if whole else None)


def _expand(sizes: Sizes, _: dict[str, Any], inputs: Inputs, __: list[Value]) -> list[Value]:
    data, wanted = inputs[0] or Value(), _as_shape(sizes, inputs[1])
    if data.shape is None or wanted is None:
        return [Value(data.type)]
    return [Value(data.type, sizes.broadcast([data.shape, wanted]))]


def _fill(sizes: Sizes, attributes: dict[str, Any], inputs: Inputs, outputs: list[Value]) -> list[Value]:
    shape = _as_shape(sizes, inputs[0])
    element = skeleton.integers(attributes["value"]) if "value" in attributes else None
    match shape:
        case (count,) if element and count.is_Integer and count <= skeleton.SMALL:
            return [Value(outputs[0].type, shape, (sympy.Integer(element[0]),) * int(count))]
    return [Value(outputs[0].type, shape)]


def _squeeze(_: Sizes, attributes: dict[str, Any], inputs: Inputs, outputs: list[Value]) -> list[Value]:
    """Corrects Squeeze. With no axes named, the rank depends on which sizes are 1."""
    data, axes = inputs[0] or Value(), _at(inputs, 1)
    if attributes.get("axes") or (axes and axes.elements):
        return outputs
    fixed = data.shape is not None and all(size.is_Integer for size in data.shape)
    return outputs if fixed and not axes else [Value(data.type)]


def _slice(sizes: Sizes, attributes: dict[str, Any], inputs: Inputs) -> list[Value]:
    data = inputs[0] or Value()
    if data.shape is None:
        return [Value(data.type)]

    def parameter(index: int, name: str, default: Sequence[int] = ()) -> Shape | None:
        value = _at(inputs, index)
        return value.elements if value else tuple(map(sympy.Integer, attributes.get(name, default)))

    starts, ends = parameter(1, "starts"), parameter(2, "ends")
    axes = parameter(3, "axes", range(len(starts or ends or data.shape)))
    if axes is None or not all(axis.is_Integer for axis in axes):
        return _forget(sizes, [data])
    steps = parameter(4, "steps", [1] * len(axes))
    shape, elements = list(data.shape), None
    for index, axis in enumerate(axes):
        extent, shape[axis] = shape[axis], sizes.unknown()
        if not (starts and ends and steps and (step := steps[index]).is_Integer):
            continue
        start, end = starts[index], ends[index]
        if not all(map(sizes.is_known, (start, end, extent))):
            continue
        if step < 0 and end.is_Integer and end >= _ENDLESS:
            continue  # onnxruntime departs from the standard here.
        last = extent if step > 0 else extent - 1
        start = sizes.shorten(_position(sizes, start, extent, 0, last))
        end = sizes.shorten(_position(sizes, end, extent, 0 if step > 0 else -1, last))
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


def _windows(sizes: Sizes, attributes: dict[str, Any], inputs: Inputs, outputs: list[Value]) -> list[Value]:
    """Pooling, as onnxruntime counts it: a first window may overhang, and none starts in the padding."""
    shape, kernel = (inputs[0] or Value()).shape, attributes["kernel_shape"]
    if shape is None:
        return outputs
    ones, padding = [1] * len(kernel), attributes.get("auto_pad", b"")
    pads = attributes.get("pads", [0, 0] * len(kernel))
    result = list(shape[:2])
    for axis, extent in enumerate(shape[2:]):
        stride, dilation = attributes.get("strides", ones)[axis], attributes.get("dilations", ones)[axis]
        slack = pads[axis] + pads[axis + len(kernel)] - dilation * (kernel[axis] - 1) - 1
        if padding.startswith(b"SAME"):
            result.append((extent + stride - 1) // stride if dilation == 1 else sizes.unknown())
        elif attributes.get("ceil_mode"):
            result.append((extent + min(slack + stride, pads[axis]) - 1) // stride + 1)
        elif stride == 1 or slack >= -1:
            result.append((extent + slack) // stride + 1)
        else:
            # Naming the extent twice at every layer would double the formula each time, so only the first
            # layer tells when not even one window fits.
            first = 1 if extent.has(sympy.Max) else sympy.Min(1, sympy.Max(0, extent + slack + stride))
            # Simplifying a Max takes time exponential in the number of those inside it.
            result.append(sympy.Max(0, extent + slack, evaluate=extent.is_Integer) // stride + first)
    return [Value(output.type, tuple(result)) for output in outputs]


def _convolve(_: Sizes, attributes: dict[str, Any], inputs: Inputs, outputs: list[Value]) -> list[Value]:
    shape, [output] = (inputs[0] or Value()).shape, outputs
    if not (shape and output.shape and attributes.get("auto_pad", b"").startswith(b"SAME")):
        return outputs
    strides = attributes.get("strides", [1] * len(shape))
    extents = ((extent + stride - 1) // stride for extent, stride in zip(shape[2:], strides, strict=False))
    return [Value(output.type, (*output.shape[:2], *extents))]


def _deconvolve(sizes: Sizes, attributes: dict[str, Any], _: Inputs, outputs: list[Value]) -> list[Value]:
    same = attributes.get("auto_pad", b"").startswith(b"SAME")
    return _forget(sizes, outputs, keep=2) if same else outputs


def _resize(sizes: Sizes, attributes: dict[str, Any], inputs: Inputs, outputs: list[Value]) -> list[Value]:
    """Corrects Resize. A scale is applied in float32, which is exact only for a short binary fraction."""
    scales = _at(inputs, 2) or _at(inputs, 1)
    factors = scales.constant.numpy().flat if scales and scales.constant else attributes.get("scales", ())
    exact = all((float(factor) * 64).is_integer() for factor in factors)
    plain = attributes.get("keep_aspect_ratio_policy", b"stretch") == b"stretch"
    crops = attributes.get("coordinate_transformation_mode") == b"tf_crop_and_resize"
    if exact and plain and not crops:
        return outputs
    shape, [output] = (inputs[0] or Value()).shape, outputs
    if not (plain and shape and output.shape):
        return _forget(sizes, outputs)
    pairs = zip(shape, output.shape, strict=True)
    return [Value(output.type, tuple(old if old == new else sizes.unknown() for old, new in pairs))]


def _select(sizes: Sizes, attributes: dict[str, Any], inputs: Inputs, outputs: list[Value]) -> list[Value]:
    """Unique and Compress: the data decide how much is left of one axis, or of the flattened tensor."""
    data = inputs[0] or Value()
    shape = data.shape if "axis" in attributes else (sizes.unknown(),)
    if shape and "axis" in attributes:
        axis = attributes["axis"] % len(shape)
        shape = (*shape[:axis], sizes.unknown(), *shape[axis + 1 :])
    return [Value(data.type, shape), *_forget(sizes, outputs[1:])]


_RULES: dict[str, Callable[[Sizes, dict[str, Any], Inputs, list[Value]], list[Value]]] = {
    **dict.fromkeys(("AveragePool", "LpPool", "MaxPool"), _windows),
    **dict.fromkeys(("Conv", "ConvInteger", "QLinearConv"), _convolve),
    **dict.fromkeys(("Resize", "Upsample"), _resize),
    **dict.fromkeys(("Compress", "Unique"), _select),
    "ConstantOfShape": _fill,
    "ConvTranspose": _deconvolve,
    "Expand": _expand,
    "Squeeze": _squeeze,
}
