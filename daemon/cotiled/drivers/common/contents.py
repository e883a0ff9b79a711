"""The graphs, nodes and tensors of a model, at any depth and in its functions."""

from collections.abc import Iterable

import onnx
from onnx import AttributeProto, GraphProto, NodeProto, TensorProto


def subgraphs(node: NodeProto) -> list[GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


class Contents:
    """A model's parts, from one pass over it. Each list begins with the main graph's."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.graphs: list[GraphProto] = [model.graph]
        self.nodes: list[NodeProto] = []
        self.tensors: list[TensorProto] = list(model.graph.initializer)
        #: The initializers, and the values of Constant and ConstantOfShape nodes, by name.
        self.constants: list[tuple[str, TensorProto]] = []
        for function in model.functions:
            self._add_attributes(function.attribute_proto)
        for graph in self.graphs:  # The list grows as subgraphs are found.
            self.constants += ((tensor.name, tensor) for tensor in graph.initializer)
            if graph is not self.graphs[0]:
                self.tensors += graph.initializer
            self._add_sparse(graph.sparse_initializer)
            self._add_nodes(graph.node)
            for function in model.functions if graph is self.graphs[0] else ():
                self._add_nodes(function.node)

    def _add_nodes(self, nodes: Iterable[NodeProto]) -> None:
        for node in nodes:
            self.nodes.append(node)
            self._add_attributes(node.attribute)
            for attribute in node.attribute if node.op_type in ("Constant", "ConstantOfShape") and node.output else ():
                if attribute.HasField("t"):
                    self.constants.append((node.output[0], attribute.t))
                elif integers := [attribute.i] if attribute.HasField("i") else attribute.ints:
                    tensor = TensorProto(data_type=TensorProto.INT64, dims=[len(integers)], int64_data=integers)
                    self.constants.append((node.output[0], tensor))

    def _add_attributes(self, attributes: Iterable[AttributeProto]) -> None:
        for attribute in attributes:
            for field, value in attribute.ListFields():
                if field.message_type:
                    values = value if field.is_repeated else [value]
                    if field.name in ("g", "graphs"):
                        self.graphs += values
                    elif field.name in ("t", "tensors"):
                        self.tensors += values
                    elif field.name.startswith("sparse"):
                        self._add_sparse(values)

    def _add_sparse(self, tensors: Iterable[onnx.SparseTensorProto]) -> None:
        self.tensors += (part for tensor in tensors for part in (tensor.values, tensor.indices))
