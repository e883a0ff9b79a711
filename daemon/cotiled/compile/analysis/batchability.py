"""Whether a model keeps the rows of a batch apart, so that requests can be stacked, padded or split along it.

The proof goes node by node. A value is one of three kinds:

    carried   it has one axis in proportion to the batch, and along that axis it is the concatenation
              of what each request would give alone
    a size    it holds the batch size, and may only become the shape of a carried value
    free      it is the same whatever the batch

Shapes expose most mixing, because the batch axis vanishes, doubles or changes its length. `batch_rules` lists
the operators that are understood, with what their shapes would not show. Any other is an obstacle.
"""

import math
from collections.abc import Set

from onnx import ModelProto, NodeProto

from cotile_proto.tensors.shapes import evaluate
from cotile_proto.v1.model_pb2 import Formula, Signature
from cotiled.compile.analysis import skeleton
from cotiled.compile.analysis.batch_rules import RULES, Use
from cotiled.drivers.common.contents import subgraphs
from cotiled.drivers.common.randomness import DRAWING

#: A size is judged by its values at these batch sizes, with every other free axis at `_EXTENT`.
_BATCHES = (1, 2, 3, 7, 64, 1_000_003)
_EXTENT = 192
_Samples = tuple[int, ...]

_MIXES = "mixes the rows of a batch"
_SHAPE_INPUTS = {("Reshape", 1), ("Expand", 1), ("ConstantOfShape", 0), ("Tile", 1), ("Resize", 3)}
_RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")


def obstacle_in_ports(signature: Signature) -> str:
    for kind, ports in (("input", signature.inputs), ("output", signature.outputs)):
        for port in ports:
            if not port.type.startswith("tensor("):
                return f"{kind} {port.name!r} is not a tensor"
    for port in signature.inputs:
        if not port.shape:
            return f"input {port.name!r} declares no first axis"
        if port.shape[0].HasField("size"):
            return f"input {port.name!r} has a fixed first dimension"
    return "" if signature.inputs else "it has no inputs"


def batch_dimensions(signature: Signature) -> list[str]:
    """The named dimensions that count rows: of each input, one that is called a batch, or else the first."""
    shapes = [[*map(skeleton.name_of, port.shape)] for port in signature.inputs if port.shape]
    found = (next((name for name in names if "batch" in name.lower()), names[0]) for names in shapes)
    return list(filter(None, dict.fromkeys(found)))


def obstacle_to_stacking(model: ModelProto, signature: Signature, inference: skeleton.Inference) -> str:
    """Says what in the graph prevents batching, if anything. `model` is a skeleton, with no obstacle in its ports."""
    proof = _Proof(model, inference, {(port.name, 0) for port in signature.inputs})
    if obstacle := proof.obstacle():
        return obstacle
    for port in signature.outputs:
        if proof.carried.get(port.name) != 0 or proof.length(port.name) != _BATCHES:
            return f"output {port.name!r} does not have the batch as its first axis"
    return ""


def obstacle_along(dimension: str, model: ModelProto, signature: Signature, inference: skeleton.Inference) -> str:
    """Says what prevents padding or splitting a named dimension, if anything. An input or output may lack it."""
    axes = {(port.name, i) for port in signature.inputs for i, dim in enumerate(port.shape) if dim.name == dimension}
    proof = _Proof(model, inference, axes)
    if obstacle := proof.obstacle():
        return obstacle
    return next(
        (f"output {port.name!r} holds the batch size" for port in signature.outputs if port.name in proof.sizes), ""
    )


class _Proof:
    def __init__(self, model: ModelProto, inference: skeleton.Inference, axes: Set[tuple[str, int]]) -> None:
        """`axes` are the batch's, by input."""
        self._graph, self._inference, self._inputs = model.graph, inference, sorted(name for name, _ in axes)
        self._opset = skeleton.opsets(model).get("", 1)
        self._defined = {"", *(value.name for value in model.graph.input)}
        self._defined.update(tensor.name for tensor in model.graph.initializer)
        self.sizes: set[str] = set()
        self.carried: dict[str, int] = {}
        declared = {value.name: value.type.tensor_type.shape.dim for value in model.graph.input}
        batches = {declared[name][axis].dim_param for name, axis in axes}
        self._probes = [
            {
                name: tuple(batch if dim.dim_param in batches else _EXTENT for dim in dims)
                for name, dims in declared.items()
            }
            for batch in _BATCHES
        ]
        self._sampled: dict[bytes, _Samples | None] = {}

    def obstacle(self) -> str:
        for name in self._inputs:
            if not self._carry(name):
                return f"input {name!r} has the batch on more than its first axis"
        for node in self._graph.node:
            if fault := self._follow(node):
                return f"{node.op_type} {(node.name or node.output[0])[-100:]!r} {fault}"
        return ""

    def _sample(self, formulas: list[Formula] | None) -> list[_Samples] | None:
        """Evaluates the formulas at each probe. Returns None unless all are known."""
        found = []
        for formula in formulas or ():
            if (key := formula.SerializeToString()) not in self._sampled:
                values = [evaluate(formula, probe) for probe in self._probes]
                self._sampled[key] = None if None in values else tuple(value or 0 for value in values)
            if (samples := self._sampled[key]) is None:
                return None
            found.append(samples)
        return None if formulas is None else found

    def _shape(self, name: str) -> list[_Samples]:
        return self._sample(self._inference.shapes.get(name)) or []

    def _constant(self, name: str) -> list[int] | None:
        elements = self._inference.elements.get(name)
        if elements is None or not all(element.HasField("constant") for element in elements):
            return None
        return [element.constant for element in elements]

    def length(self, name: str) -> _Samples:
        return self._shape(name)[self.carried[name]]

    def _outer(self, name: str) -> int:
        return math.prod(samples[0] for samples in self._shape(name)[: self.carried[name]])

    def _carry(self, name: str) -> bool:
        """Notes the value's batch axis, if it has just one and that is in proportion."""
        match [(axis, samples) for axis, samples in enumerate(self._shape(name)) if len(set(samples)) > 1]:
            case [(axis, samples)] if samples == tuple(batch * samples[0] for batch in _BATCHES):
                self.carried[name] = axis
        return name in self.carried

    def _follow(self, node: NodeProto) -> str:
        """Classifies the node's outputs, or says what is wrong with it."""
        op, outputs = node.op_type, [name for name in node.output if name]
        if not self._defined.issuperset(node.input):
            return "comes before the node that makes its input"
        self._defined.update(outputs)
        if op in DRAWING or (op == "Dropout" and self._trains(node)):
            return "is random"
        if subgraphs(node):
            return "runs a subgraph, which may mix the rows of a batch"
        carried = [name for name in node.input if name in self.carried]
        sizes = [index for index, name in enumerate(node.input) if name in self.sizes]
        if not carried and not sizes:
            return ""
        if not carried or op in ("Shape", "Size"):
            elements = [self._sample(self._inference.elements.get(name)) for name in outputs]
            if None not in elements:
                varies = (any(len(set(samples)) > 1 for samples in found or ()) for found in elements)
                self.sizes.update(name for name, flag in zip(outputs, varies, strict=True) if flag)
                return ""
        if any((op, index) not in _SHAPE_INPUTS for index in sizes):
            return "uses the batch size as a value"
        if op.startswith("DynamicQuantize"):
            return _MIXES
        if not (rule := RULES.get(f"{node.domain}.{op}".lstrip("."))):
            return "is not known to keep the rows of a batch apart"
        if any(self._sample(self._inference.shapes.get(name)) is None for name in outputs):
            return "gives a shape that does not follow from the inputs' shapes"
        measure = self._outer if op in _RESHAPES else self.length
        if not all(map(self._carry, outputs)) or len({*map(measure, carried + outputs)}) > 1:
            return _MIXES
        use = Use(
            {index: self.carried[name] for index, name in enumerate(node.input) if name in self.carried},
            {index: len(self._shape(name)) for index, name in enumerate(node.input) if name in self.carried},
            skeleton.attributes(node),
            {index: self._constant(name) for index, name in enumerate(node.input) if name},
            len(outputs),
            self._opset,
        )
        return "" if rule(use) else _MIXES

    def _trains(self, node: NodeProto) -> bool:
        return any(name and self._constant(name) != [0] for name in node.input[2:])
