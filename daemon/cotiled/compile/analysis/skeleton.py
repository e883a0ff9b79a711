"""A model cut down to what decides its shapes, and the inference that needs no algebra."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import onnx
import onnx.inliner
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from cotile_proto.tensors.shapes import NAMELESS
from cotile_proto.v1.model_pb2 import Formula, Port, Signature
from cotiled.drivers.common.contents import subgraphs
from cotiled.drivers.common.outline import outline

#: A tensor with more elements than this holds weights, not sizes.
SMALL = 256
_DATA = ("raw_data", "float_data", "int32_data", "int64_data", "double_data", "uint64_data", "string_data")
BROADCASTING = {
    *("Add", "Sub", "Mul", "Div", "Mod", "Pow", "Max", "Min", "Mean", "Sum", "Where", "StringConcat"),
    *("Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual", "And", "Or", "Xor"),
    *("BitShift", "BitwiseAnd", "BitwiseOr", "BitwiseXor"),
}


class Inference(NamedTuple):
    #: Of the values whose rank is known.
    shapes: dict[str, list[Formula]]
    #: Of the short integer tensors that follow from the inputs' shapes.
    elements: dict[str, list[Formula]]


def load(path: Path, signature: Signature) -> ModelProto:
    """The model without weights, functions, Constant nodes or the shapes that it claims for its results.

    Its inputs have the signature's shapes, in the names of `symbols`. An overridable initializer is an input.
    """
    model = onnx.load_model_from_string(outline(path))
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    for opset in model.opset_import:
        if opset.domain == "ai.onnx":
            opset.domain = ""
    graph = model.graph
    _strip(graph, path.parent.resolve())
    ports = {port.name: port for port in (*signature.inputs, *signature.initializers)}
    _keep(graph.initializer, lambda tensor: tensor.name not in ports)
    _keep(graph.input, lambda value: value.name in ports)
    names = _symbol_names(signature)
    for value in graph.input:
        if value.type.HasField("tensor_type"):
            port = ports[value.name]
            shape = [
                dim.size if dim.HasField("size") else names.get((port.name, axis))
                for axis, dim in enumerate(port.shape)
            ]
            element = value.type.tensor_type.elem_type
            value.type.CopyFrom(helper.make_tensor_type_proto(element, shape if port.ranked else None))
    return model


def symbols(signature: Signature) -> dict[str, Formula]:
    """The input axis that each symbol stands for: the first, where several must agree."""
    return {
        symbol: Formula(axis=Formula.Axis(input=name, axis=axis))
        for (name, axis), symbol in reversed(_symbol_names(signature).items())
    }


def name_of(dim: Port.Dimension) -> str:
    """The name that a dimension shares with others of its size, if it has one."""
    return "" if dim.name in NAMELESS else dim.name


def opsets(model: ModelProto) -> dict[str, int]:
    return {opset.domain: opset.version for opset in model.opset_import}


def attributes(node: NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def integers(tensor: TensorProto) -> list[int] | None:
    """The elements of a short vector or a scalar, of a type that sizes and flags come in."""
    kinds = (TensorProto.INT64, TensorProto.INT32, TensorProto.BOOL)
    if tensor.data_location == TensorProto.EXTERNAL or tensor.data_type not in kinds or len(tensor.dims) > 1:
        return None
    return [int(element) for element in numpy_helper.to_array(tensor).flat]


def infer_plainly(model: ModelProto, signature: Signature, *, throughout: bool) -> Inference | None:
    """By onnx's own inference, if that settles the outputs, or with `throughout` every value."""
    graph = model.graph
    if any(_misleads(node) or (throughout and node.op_type in ("Shape", "Size")) for node in graph.node):
        return None
    try:
        inferred = onnx.shape_inference.infer_shapes(model).graph
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        return None
    axes = symbols(signature)
    shapes = {tensor.name: [Formula(constant=size) for size in tensor.dims] for tensor in graph.initializer}
    for value in (*inferred.input, *inferred.value_info, *inferred.output):
        dims = value.type.tensor_type.shape.dim
        # Some of onnx's rules give 0 for a size that they do not know.
        if value.type.tensor_type.HasField("shape") and all(dim.dim_value > 0 or dim.dim_param in axes for dim in dims):
            shapes[value.name] = [axes.get(dim.dim_param) or Formula(constant=dim.dim_value) for dim in dims]
    needed = [port.name for port in signature.outputs if port.type.startswith("tensor(")]
    if throughout:
        needed += [name for node in graph.node for name in node.output if name]
    if not all(name in shapes for name in needed):
        return None
    constants = ((tensor.name, integers(tensor)) for tensor in graph.initializer)
    elements = {name: [Formula(constant=n) for n in found] for name, found in constants if found is not None}
    return Inference(shapes, elements)


def _misleads(node: NodeProto) -> bool:
    """Whether onnx's answer for this node can differ from what a run gives."""
    return any(
        attribute.HasField("g")
        or (attribute.name == "ceil_mode" and attribute.i)
        or attribute.s.startswith((b"SAME", b"not_larger", b"not_smaller", b"tf_crop"))
        for attribute in node.attribute
    )


def _symbol_names(signature: Signature) -> dict[tuple[str, int], str]:
    """A plain identifier for each free input axis, whatever the model calls it."""
    found: dict[object, str] = {}
    return {
        (port.name, axis): found.setdefault(name_of(dim) or (port.name, axis), f"s{len(found)}")
        for port in signature.inputs
        for axis, dim in enumerate(port.shape)
        if not dim.HasField("size")
    }


def _keep(items: Any, wanted: Callable[[Any], bool]) -> None:
    for index in reversed(range(len(items))):
        if not wanted(items[index]):
            del items[index]


def _strip(graph: GraphProto, folder: Path) -> None:
    del graph.value_info[:]
    for value in graph.output:
        value.ClearField("type")
    for tensor in _tensors(graph):
        _settle(tensor, folder)
    for node in graph.node:
        if node.domain == "ai.onnx":
            node.domain = ""
        for inner in subgraphs(node):
            _strip(inner, folder)
        if node.op_type == "Constant" and not node.domain and (constant := _constant(node)):
            graph.initializer.append(constant)
            graph.initializer[-1].name = node.output[0]
    constants = {tensor.name for tensor in graph.initializer}
    _keep(graph.node, lambda node: node.op_type != "Constant" or node.output[0] not in constants)


def _tensors(graph: GraphProto) -> Iterator[TensorProto]:
    yield from graph.initializer
    for node in graph.node:
        yield from (attribute.t for attribute in node.attribute if attribute.HasField("t"))


def _constant(node: NodeProto) -> TensorProto | None:
    [(name, value)] = attributes(node).items()
    kind = {"value_int": TensorProto.INT64, "value_float": TensorProto.FLOAT}.get(name.removesuffix("s"))
    if kind and name.endswith("s"):
        return helper.make_tensor("", kind, [len(value)], value)
    if kind:
        return helper.make_tensor("", kind, [], [value])
    return value if isinstance(value, TensorProto) else None


def _settle(tensor: TensorProto, folder: Path) -> None:
    """Brings a small tensor's data in. Any other ends up external with no location, so nothing reads it."""
    place = {entry.key: entry.value for entry in tensor.external_data}
    del tensor.external_data[:]
    count = math.prod(tensor.dims)
    if not 0 <= count <= SMALL:
        for field in _DATA:
            tensor.ClearField(field)
        tensor.data_location = TensorProto.EXTERNAL
    elif tensor.data_location == TensorProto.EXTERNAL:
        with suppress(OSError, KeyError, ValueError):
            file = (folder / place["location"]).resolve()
            size = count * helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
            if file.is_relative_to(folder) and file.is_file():
                with file.open("rb") as stream:
                    stream.seek(int(place.get("offset", 0)))
                    if len(data := stream.read(size)) == size:
                        tensor.raw_data, tensor.data_location = data, TensorProto.DEFAULT
