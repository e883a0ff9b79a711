"""Symbolic shape inference, with the operator rules of onnx-shape-inference.

The library is asked one node at a time, so that a node that defeats it costs only what follows from that
node, and so that `rules` can correct an answer before it spreads.
"""

from collections import ChainMap
from collections.abc import Hashable, Sequence
from contextlib import suppress

import onnx_ir as ir
from onnx import GraphProto, ModelProto, NodeProto, TensorProto
from onnx_shape_inference import ShapeInferenceContext, registry  # type: ignore[import-untyped]

from cotile_proto.v1.model_pb2 import Signature
from cotiled.compile.analysis import skeleton
from cotiled.compile.analysis.facts import Facts, Integers
from cotiled.compile.analysis.symbolic import rules
from cotiled.compile.analysis.symbolic.rules import Inputs, Value
from cotiled.compile.analysis.symbolic.sizes import Shape, Sizes
from cotiled.drivers.common.contents import subgraphs

_Scope = ChainMap[str, Value]
_INTEGERS = (ir.DataType.INT64, ir.DataType.INT32)


def infer(model: ModelProto, signature: Signature) -> skeleton.Inference:
    """Infers the shapes of a skeleton model's values symbolically."""
    walker = _Walker(model, signature)
    sizes, values = walker.sizes, walker.walk(model.graph, walker.inputs, ChainMap())
    shapes = {name: value.shape for name, value in values.items() if value.shape is not None}
    elements = {name: value.elements for name, value in values.items() if value.elements is not None}
    return skeleton.Inference(
        {name: [*map(sizes.formula, shape)] for name, shape in shapes.items()},
        {name: [*map(sizes.formula, found)] for name, found in elements.items()},
    )


def facts(model: ModelProto, signature: Signature) -> Facts:
    """Finds which of a skeleton model's shapes and integers are equal."""
    walker = _Walker(model, signature)

    def known(sizes: Shape | None) -> tuple[Hashable, ...] | None:
        if sizes is None or not all(map(walker.sizes.is_known, sizes)):
            return None
        return tuple(int(size) if size.is_Integer else size for size in sizes)

    def of_graph(graph: GraphProto, inputs: Sequence[Value], outer: _Scope) -> Facts:
        found, scope = Facts(), walker.walk(graph, inputs, outer)
        for name, value in scope.items():
            if (shape := known(value.shape)) is not None:
                found.shapes[name] = shape
                if (dtype := value.type and value.type.dtype) and (elements := known(value.elements)) is not None:
                    found.integers[name] = Integers(int(dtype), not shape, elements)
        for node in graph.node:
            for branch in node.attribute if node.op_type == "If" else ():
                found.branches[node.output[0], branch.name] = of_graph(branch.g, [], scope)
        return found

    return of_graph(model.graph, walker.inputs, ChainMap())


class _Walker:
    def __init__(self, model: ModelProto, signature: Signature) -> None:
        registry.collect()
        self.sizes = Sizes(skeleton.symbols(signature))
        self._context = ShapeInferenceContext(skeleton.opsets(model))
        self.inputs = [self.read(ir.serde.deserialize_value_info_proto(info, None)) for info in model.graph.input]

    def walk(self, graph: GraphProto, inputs: Sequence[Value], outer: _Scope) -> _Scope:
        scope = outer.new_child({tensor.name: self._initializer(tensor) for tensor in graph.initializer})
        scope.update(zip((value.name for value in graph.input), inputs, strict=False))
        for node in graph.node:
            given = [scope.get(name, Value()) if name else None for name in node.input]
            outputs = [Value()] * len(node.output)
            with suppress(Exception):
                outputs = [*map(self._shortened, self._node(node, given, scope))]
            scope.update(zip(node.output, outputs, strict=False))
        return scope

    def _shortened(self, value: Value) -> Value:
        sizes = self.sizes
        sizes.extents.update(value.shape or ())
        shape, elements = (part and tuple(map(sizes.shorten, part)) for part in (value.shape, value.elements))
        sizes.extents.update(shape or ())
        return Value(value.type, shape, elements, value.constant)

    def read(self, value: ir.Value) -> Value:
        """Leaves out what the library gets wrong: shapes inside sequences, and elements after casts."""
        if value.shape is None or not isinstance(value.type, ir.TensorType | None):
            return Value(value.type)
        shape = tuple(map(self.sizes.read, value.shape))
        elements = self._context.get_symbolic_value(value) if value.dtype in _INTEGERS else None
        if elements is None or (shape or (1,)) != (len(elements),):
            return Value(value.type, shape)
        return Value(value.type, shape, tuple(map(self.sizes.read, elements)))

    def _initializer(self, tensor: TensorProto) -> Value:
        elements = skeleton.integers(tensor)
        return Value(
            ir.TensorType(ir.DataType(tensor.data_type)),
            tuple(map(self.sizes.read, tensor.dims)),
            None if elements is None else tuple(map(self.sizes.read, elements)),
            None if tensor.data_location == TensorProto.EXTERNAL else ir.serde.deserialize_tensor(tensor),
        )

    def _write(self, value: Value) -> ir.Value:
        shape = None if value.shape is None else ir.Shape(map(self.sizes.write, value.shape))
        written = ir.Value(name="input", type=value.type, shape=shape, const_value=value.constant)
        if value.elements is not None and value.constant is None:
            self._context.set_symbolic_value(written, [*map(self.sizes.write, value.elements)])
        return written

    def _node(self, node: NodeProto, inputs: Inputs, scope: _Scope) -> list[Value]:
        if bodies := subgraphs(node):
            return self._control_flow(node, bodies, [value or Value() for value in inputs], scope)
        if own := rules.infer(self.sizes, node, inputs):
            return own
        outputs = [Value()] * len(node.output)
        version = self._context.get_opset_version(node.domain)
        if rule := registry.get(node.domain, node.op_type, version=version):
            written = [self._write(value) if value else None for value in inputs]
            attributes = map(ir.serde.deserialize_attribute, node.attribute)
            asked = ir.Node(node.domain, node.op_type, written, attributes, num_outputs=len(outputs))
            for output, name in zip(asked.outputs, node.output, strict=True):
                output.name = name
            with suppress(Exception):
                rule(self._context, asked)
                outputs = [*map(self.read, asked.outputs)]
        return rules.correct(self.sizes, node, inputs, outputs)

    def _results(self, body: GraphProto, inputs: Sequence[Value], scope: _Scope) -> list[Value]:
        inner = self.walk(body, inputs, scope)
        return [inner.get(value.name, Value()) for value in body.output]

    def _either(self, one: Value, other: Value) -> Value:
        shape: Shape | None = None
        if one.shape is not None and other.shape is not None and len(one.shape) == len(other.shape):
            pairs = zip(one.shape, other.shape, strict=True)
            shape = tuple(size if size == second else self.sizes.unknown() for size, second in pairs)
        return Value(one.type or other.type, shape)

    def _control_flow(
        self, node: NodeProto, bodies: list[GraphProto], inputs: list[Value], scope: _Scope
    ) -> list[Value]:
        if node.op_type == "If":
            return [*map(self._either, *(self._results(body, [], scope) for body in bodies))]
        if node.op_type != "Loop":
            return [Value()] * len(node.output)
        # A carried size that the body changes becomes unknown, until all that are left stay as they are.
        counters = [Value(ir.TensorType(ir.DataType.INT64), ()), Value(ir.TensorType(ir.DataType.BOOL))]
        carried = [Value(value.type, value.shape) for value in inputs[2:]]
        while True:
            results = self._results(bodies[0], counters + carried, scope)[1:]
            before, carried = carried, [*map(self._either, carried, results)]
            if [*map(self._known, before)] == [*map(self._known, carried)]:
                break
        trips = self.sizes.unknown()
        scanned = results[len(carried) :]
        return carried + [Value(v.type, None if v.shape is None else (trips, *v.shape)) for v in scanned]

    def _known(self, value: Value) -> object:
        return None if value.shape is None else [*map(self.sizes.formula, value.shape)]
