"""Makes a graph of several copies of a model, in which each product with a constant matrix is done once for all.

Request 2's `x` is named `2:x`, a constant `c:NAME`, and a value of the rewrite's own `bNUMBER`, so no two collide.
"""

import itertools
import math
from collections.abc import Hashable, Mapping
from typing import NamedTuple

from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, ValueInfoProto

from cotile_proto.errors import Unsupported
from cotiled.compile.analysis.facts import Facts
from cotiled.compile.batching import operators
from cotiled.compile.batching.quantized import Quantized, QuantizedRows, Weights
from cotiled.compile.batching.rows import Rows, Writer
from cotiled.compile.batching.slimming import read_inside, shorten_names, with_sizes_shared
from cotiled.drivers.common.contents import subgraphs
from cotiled.drivers.common.variants import FAULTS, batched_name

_OLDEST_OPSET = 7
#: From this IR version, an initializer need not be an input too.
_OLDEST_IR = 4


def rewrite(model: ModelProto, size: int, facts: Facts) -> ModelProto:
    """The variant for `size` requests whose inputs are as declared. Raises Unsupported if there is none.

    The model has no random operators. The variant refers to external weights just as the model does.
    """
    opset = next((each.version for each in model.opset_import if each.domain in ("", "ai.onnx")), 0)
    if opset < _OLDEST_OPSET:
        raise Unsupported(f"its opset is older than {_OLDEST_OPSET}")
    variant = ModelProto(ir_version=max(model.ir_version, _OLDEST_IR), opset_import=model.opset_import)
    variant.functions.extend(model.functions)
    scope = _Scope(Writer(variant.graph, opset, itertools.count()), size, facts)
    scope.write(model.graph, FAULTS)
    if not scope.products:
        raise Unsupported("it has no product with a constant matrix that keeps requests apart")
    shorten_names(variant)
    return variant


class _Joined(NamedTuple):
    """A value of every request, as one matrix."""

    name: str
    rows: Rows


class _Scope:
    """Rewrites one graph: the main one, or a branch of an If."""

    def __init__(self, writer: Writer, size: int, facts: Facts, outer: "_Scope | None" = None) -> None:
        self._writer, self._graph, self._size, self._facts = writer, writer.graph, size, facts
        self._constants: dict[str, int | None] = dict(outer._constants) if outer else {}
        self._joined: dict[str, _Joined] = {}
        #: By the sizes of the leading axes.
        self._rows: dict[Hashable, Rows] = {}
        #: The joined values of which the requests have no copies yet.
        self._unsplit: set[str] = set()
        #: The outputs of each DynamicQuantizeLinear, and the rows that have been joined for quantized products.
        self._quantizations: set[tuple[str, ...]] = set()
        self._quantized: dict[str, QuantizedRows] = {}
        self.products = 0

    def write(self, source: GraphProto, faults: str) -> None:
        """`faults` names the last output, which counts what has made the others wrong."""
        graph = self._graph
        graph.name = source.name or "batch"
        graph.initializer.extend(source.initializer)
        graph.sparse_initializer.extend(source.sparse_initializer)
        for tensor in graph.initializer:
            self._constants[tensor.name], tensor.name = len(tensor.dims), _constant(tensor.name)
        for sparse in graph.sparse_initializer:
            self._constants[sparse.values.name], sparse.values.name = None, _constant(sparse.values.name)
        for node in with_sizes_shared(source, self._facts):
            self._write_node(node)
        for request in range(self._size):
            for port in source.input:
                if port.name not in self._constants:
                    graph.input.append(_port(port, request))
            for port in source.output:
                graph.output.append(output := _port(port, request))
                self._split(port.name)
                if port.name in self._constants:
                    output.name = self._constant_output(port.name, request)
        self._writer.output_faults(faults)

    def _constant_output(self, name: str, request: int) -> str:
        output = batched_name(name, request)
        if not any(port.name == output for port in self._graph.output[:-1]):  # An output may be listed twice.
            self._writer.node("Identity", _constant(name), output=output)
        return output

    def _write_node(self, node: NodeProto) -> None:
        constants = self._constants
        operands = [name for name in node.input if name and name not in constants]
        if subgraphs(node):
            for name in (*operands, *read_inside(node)):
                self._split(name)
            if not (operators.kind(node) == ("", "If") and self._write_branches(node)):
                self._write_copies(node)
        elif not operands:
            rank = operators.constant_rank(node, constants)
            constants.update((name, rank) for name in node.output if name)
            self._add(node, list(map(_constant, node.input)), list(map(_constant, node.output)))
        elif operators.is_product(node, constants):
            self.products += 1
            self._write_joined(node, self._rows_of(node.input[0], is_matrix=operators.takes_matrices(node)))
        elif (weights := operators.quantized_weights(node, constants)) and (quantized := self._quantized_rows(node)):
            self.products += 1
            product = quantized.multiply(node.op_type, Weights(*map(_constant, weights)))
            self._joined[node.output[0]] = _Joined(product, quantized.rows)
            self._unsplit.add(node.output[0])
        elif (common := self._common_rows(operands)) and operators.keeps_rows(node, constants):
            self._write_joined(node, common)
        elif regrouped := self._regrouped(node):
            self._joined[node.output[0]] = regrouped
            self._unsplit.add(node.output[0])
        else:
            for name in operands:
                self._split(name)
            self._write_copies(node)
            if operators.kind(node) == ("", "DynamicQuantizeLinear"):
                self._quantizations.add(tuple(node.output))

    def _quantized_rows(self, node: NodeProto) -> QuantizedRows | None:
        """Joins a quantized product's operand. None if its scale and zero point are not of DynamicQuantizeLinear."""
        name, fused, requests = node.input[0], node.op_type == "DynamicQuantizeMatMul", []
        if not fused and tuple(node.input[0:5:2]) not in self._quantizations:
            return None
        if name not in self._quantized:
            self._split(name)
            for request in range(self._size):
                if fused:
                    outputs = [self._writer.name() for _ in Quantized._fields]
                    self._graph.node.add(
                        op_type="DynamicQuantizeLinear", input=[self._name(name, request)], output=outputs
                    )
                else:
                    outputs = [self._name(each, request) for each in node.input[0:5:2]]
                requests.append(Quantized(*outputs))
            self._quantized[name] = QuantizedRows(self._writer, self._rows_of(name), requests)
        return self._quantized[name]

    def _known_rows(self, name: str) -> Rows | None:
        if name in self._joined:
            return self._joined[name].rows
        return self._rows.get(shape[:-1]) if (shape := self._facts.shapes.get(name)) else None

    def _rows_of(self, name: str, *, is_matrix: bool = False) -> Rows:
        if rows := self._known_rows(name):
            return rows
        shape = self._facts.shapes.get(name, ())
        rows = Rows(self._writer, self._copies(name), are_matrices=is_matrix or len(shape) == 2)
        if shape:
            self._rows[shape[:-1]] = rows
        return rows

    def _common_rows(self, operands: list[str]) -> Rows | None:
        """The rows that all these have, if some are joined already. Other values may differ in shape, and broadcast."""
        found = set(map(self._known_rows, operands))
        return found.pop() if len(found) == 1 and not self._joined.keys().isdisjoint(operands) else None

    def _regrouped(self, node: NodeProto) -> _Joined | None:
        """The result of a Reshape that changes only the leading axes. Joined, that is its operand.

        The Reshape is then not run, so it must be one that cannot fail: a bad request would shift the others' rows.
        """
        if operators.kind(node) != ("", "Reshape") or node.input[0] in self._constants:
            return None
        before, after = (self._facts.shapes.get(name) for name in (node.input[0], node.output[0]))
        if not (before and after and before[-1] == after[-1] and math.prod(before) == math.prod(after)):
            return None
        self._rows_of(node.input[0])  # They may be what a later Reshape goes back to.
        rows = self._known_rows(node.output[0])
        return _Joined(joined.name, rows) if rows and (joined := self._joined.get(node.input[0])) else None

    def _write_joined(self, node: NodeProto, rows: Rows) -> None:
        inputs = [
            self._join(name, rows) if name and name not in self._constants else _constant(name) for name in node.input
        ]
        outputs = [name and self._writer.name() for name in node.output]
        for name, joined in zip(node.output, outputs, strict=True):
            if name:
                self._joined[name] = _Joined(joined, rows)
                self._unsplit.add(name)
        self._add(node, inputs, outputs)

    def _join(self, name: str, rows: Rows) -> str:
        if name not in self._joined:
            self._joined[name] = _Joined(rows.join(self._copies(name)), rows)
        return self._joined[name].name

    def _split(self, name: str) -> None:
        if name in self._unsplit:
            self._unsplit.remove(name)
            self._joined[name].rows.split(self._joined[name].name, self._copies(name))

    def _copies(self, name: str) -> list[str]:
        return [batched_name(name, request) for request in range(self._size)]

    def _write_branches(self, node: NodeProto) -> bool:
        """Writes one If for all requests, which must then agree on its condition, if a branch has products."""
        writer, written, products = self._writer, NodeProto(op_type="If"), 0
        for attribute in node.attribute:
            branch = written.attribute.add(name=attribute.name, type=AttributeProto.GRAPH).g
            facts = self._facts.branches.get((node.output[0], attribute.name), Facts())
            scope = _Scope(Writer(branch, writer.opset, writer.numbers), self._size, facts, self)
            scope.write(attribute.g, writer.name())
            products += scope.products
        if products:
            self.products += products
            requests = range(self._size)
            written.input.append(writer.agreed([self._name(node.input[0], request) for request in requests]))
            written.output.extend(self._name(name, request) for request in requests for name in node.output)
            written.output.append(faults := writer.name())
            writer.faults.append(faults)
            self._graph.node.append(written)
        return bool(products)

    def _write_copies(self, node: NodeProto) -> None:
        hoisted = [self._hoist(graph) for graph in subgraphs(node)]
        for request in range(self._size):
            inputs = [self._name(name, request) for name in node.input]
            copy = self._add(node, inputs, [self._name(name, request) for name in node.output])
            for graph, names in zip(subgraphs(copy), hoisted, strict=True) if hoisted else ():
                self._rename(graph, request, names)

    def _hoist(self, graph: GraphProto) -> dict[str, str]:
        """Moves a subgraph's initializers out, for its copies to share. Returns their new names."""
        names, outputs = {}, {port.name for port in (*graph.input, *graph.output)}
        for tensor in graph.initializer:
            if tensor.name not in outputs:
                self._graph.initializer.append(tensor)
                names[tensor.name] = self._graph.initializer[-1].name = self._writer.name()
        return names

    def _rename(self, graph: GraphProto, request: int, hoisted: Mapping[str, str]) -> None:
        """Makes a copy of a subgraph into one request's own."""

        def renamed(name: str) -> str:
            return hoisted.get(name) or self._name(name, request)

        del graph.value_info[:]
        for index in reversed(range(len(graph.initializer))):
            if graph.initializer[index].name in hoisted:
                del graph.initializer[index]
        for tensor in (*graph.initializer, *(sparse.values for sparse in graph.sparse_initializer)):
            tensor.name = renamed(tensor.name)
        for port in (*graph.input, *graph.output):
            name = renamed(port.name)
            port.CopyFrom(_port(port, request))
            port.name = name
        for node in graph.node:
            node.input[:], node.output[:] = list(map(renamed, node.input)), list(map(renamed, node.output))
            for inner in subgraphs(node):
                self._rename(inner, request, hoisted)

    def _name(self, name: str, request: int) -> str:
        return _constant(name) if not name or name in self._constants else batched_name(name, request)

    def _add(self, node: NodeProto, inputs: list[str], outputs: list[str]) -> NodeProto:
        return self._graph.node.add(
            op_type=node.op_type,
            domain=node.domain,
            overload=node.overload or None,
            attribute=node.attribute,
            input=inputs,
            output=outputs,
        )


def _constant(name: str) -> str:
    return name and f"c:{name}"


def _port(port: ValueInfoProto, request: int) -> ValueInfoProto:
    """A request's own port. Its dimensions get names of their own, or a runtime would take them to be equal."""
    copy = ValueInfoProto(name=batched_name(port.name, request))
    if port.HasField("type"):
        copy.type.CopyFrom(port.type)
        for dim in copy.type.tensor_type.shape.dim:
            if dim.dim_param:
                dim.dim_param = batched_name(dim.dim_param, request)
    return copy
