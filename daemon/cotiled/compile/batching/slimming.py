"""Makes a variant smaller. A node costs microseconds and kilobytes, and a variant has each node many times."""

from collections.abc import Iterator

from onnx import GraphProto, ModelProto, NodeProto, helper

from cotiled.compile.analysis.facts import Facts, Integers
from cotiled.drivers.common.contents import subgraphs


def read_inside(node: NodeProto) -> Iterator[str]:
    for graph in subgraphs(node):
        yield from (port.name for port in graph.output)
        for inner in graph.node:
            yield from (*inner.input, *read_inside(inner))


def with_sizes_shared(graph: GraphProto, facts: Facts) -> list[NodeProto]:
    """The graph's nodes, computing each size once. An exported transformer computes them again in every layer."""
    firsts: dict[Integers, str] = {}
    same, nodes = dict[str, str](), list[NodeProto]()
    was_read = {name for node in graph.node for name in node.input}
    for source in graph.node:
        node = NodeProto()
        node.CopyFrom(source)
        node.input[:] = [same.get(name, name) for name in node.input]
        # A node that nothing reads stays: it may be there to keep an initializer, as for the packed weights.
        if len(node.output) == 1 and (name := node.output[0]) in was_read and (value := facts.integers.get(name)):
            same[name] = firsts.setdefault(value, name)
            numbers = [element for element in value.elements if isinstance(element, int)]
            if same[name] == name and len(numbers) == len(value.elements):
                tensor = helper.make_tensor("", value.element_type, [] if value.is_scalar else [len(numbers)], numbers)
                node = helper.make_node("Constant", [], [name], value=tensor)
        nodes.append(node)
    read, kept = {port.name for port in graph.output}, []
    for node in reversed(nodes):
        if not all(name in same and name not in read for name in node.output):
            read.update(node.input, read_inside(node))
            kept.append(node)
    return kept[::-1]


def shorten_names(model: ModelProto) -> None:
    """Numbers the values that only nodes name."""
    graphs, names = [model.graph], {"": ""}
    for graph in graphs:  # The list grows as subgraphs are found.
        graphs += (inner for node in graph.node for inner in subgraphs(node))
        tensors = (*graph.initializer, *(sparse.values for sparse in graph.sparse_initializer))
        names.update((each.name, each.name) for each in tensors)
        names.update((port.name, port.name) for port in (*graph.input, *graph.output))
    for node in (node for graph in graphs for node in graph.node):
        for values in (node.input, node.output):
            values[:] = [names.setdefault(name, f"v{len(names)}") for name in values]
