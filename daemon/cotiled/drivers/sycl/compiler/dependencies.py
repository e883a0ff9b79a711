"""Which inputs each of a graph's values depends on, and so which inputs' values the lowering will have to know."""

from collections.abc import Mapping

import onnx

from cotile_proto.errors import Unsupported
from cotile_proto.tensors.shapes import MOST_SELECTING
from cotile_proto.text import listed
from cotiled.drivers.common.contents import subgraphs
from cotiled.drivers.common.model_file import as_text
from cotiled.drivers.common.randomness import DRAWING
from cotiled.drivers.sycl.compiler import operators

#: These read only a shape or a type, of their inputs from this position on.
_NO_VALUES_FROM = {"Shape": 0, "Size": 0, "EyeLike": 0, "CastLike": 1}


def describe(node: onnx.NodeProto) -> str:
    output = as_text(next(filter(None, node.output), ""))
    which = f"node {as_text(node.name)!r}" if node.name else f"the node that makes {output!r}"
    return f"{which} ({as_text(node.op_type)})"


def refusal(node: onnx.NodeProto, why: str) -> Unsupported:
    return Unsupported(f"sycl devices cannot run {describe(node)}: {why}; use an ort device")


def check_not_random(node: onnx.NodeProto) -> None:
    if node.op_type in DRAWING:
        raise refusal(node, "it draws random numbers, which could not be checked; pass them as an input instead")


class Dependencies:
    """Raises Unsupported for a node that can have no kernel, whatever the shapes."""

    def __init__(self, model: onnx.ModelProto, sizes: Mapping[str, int]) -> None:
        """`sizes` has the least number of elements of each input."""
        self._sizes, self._versions = sizes, {each.domain: each.version for each in model.opset_import}
        self._inputs = {name: frozenset([name]) for name in sizes}
        #: The inputs whose values select a variant.
        self.value_inputs: set[str] = set()
        self._visit(model.graph, certain=True)

    def of(self, *values: str) -> frozenset[str]:
        return frozenset().union(*(self._inputs.get(value, ()) for value in values))

    def _visit(self, graph: onnx.GraphProto, *, certain: bool) -> None:
        """A branch is not `certain` to be lowered."""
        for node in graph.node:
            for branch in subgraphs(node):
                self._visit(branch, certain=False)
            inner = (value.name for branch in subgraphs(node) for value in branch.output)
            read = self.of(*node.input[: _NO_VALUES_FROM.get(node.op_type)], *inner)
            self._inputs.update(dict.fromkeys(node.output, read))
            if certain:
                check_not_random(node)
                if read and not operators.find(node.op_type, node.domain, self._versions.get(node.domain, 1)):
                    raise refusal(node, "the compiler lacks that operator")
            positions = operators.VALUE_INPUTS.get(node.op_type, ())
            needed = self.of(*(name for position, name in enumerate(node.input) if position in positions))
            if not (large := sorted(name for name in needed if self._sizes[name] > MOST_SELECTING)):
                self.value_inputs |= needed
            elif certain:
                raise refusal(
                    node, f"its kernels depend on the values of {listed(large)}, of more than {MOST_SELECTING} elements"
                )
