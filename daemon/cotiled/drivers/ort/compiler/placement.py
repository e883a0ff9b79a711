"""Which nodes landed on which provider."""

from collections.abc import Iterable, Mapping
from typing import Any

from cotile_proto.text import listed
from cotile_proto.v1.model_pb2 import Placement, Record
from cotiled.drivers.common.model_file import ModelFile, as_text
from cotiled.drivers.ort.providers.base import CPU
from cotiled.drivers.ort.sessions import Sessions

#: Makes a session keep what `of_session` reads.
RECORDED = ("session.record_ep_graph_assignment_info", "1")

Nodes = Mapping[str, Iterable[Any]]


def of_session(session: Any) -> Nodes:
    nodes: dict[str, list[Any]] = {}
    for subgraph in session.get_provider_graph_assignment_info():
        nodes.setdefault(subgraph.ep_name, []).extend(subgraph.get_nodes())
    return nodes


def of_result(provider: str, source: ModelFile, result: ModelFile) -> Nodes:
    """Infers the placement without a session: a context took what lay between its outputs and the nodes left."""
    assert source.proto and result.proto
    left = [node for node in result.proto.graph.node if node.op_type != "EPContext"]
    made_outside = {name for node in left for name in node.output}
    wanted = {name for node in result.contexts for name in node.output}
    taken = []
    for node in reversed(source.proto.graph.node):
        if node.op_type != "Constant" and wanted.intersection(node.output):
            taken.append(node)
            wanted.update(set(node.input) - made_outside - {""})
    return {provider: taken[::-1], CPU: left} if result.contexts else {CPU: left}


def _name(node: Any) -> str:
    try:
        return as_text(node.name)
    except UnicodeDecodeError as error:
        return as_text(error.object)


def report(record: Record, nodes: Nodes, sessions: Sessions) -> None:
    for provider, placed in nodes.items():
        if names := [f"{node.op_type} {_name(node)}".strip() for node in placed]:
            record.placement.append(Placement(provider=provider, nodes=names))
            if provider == CPU and not sessions.on_cpu:
                record.warnings.append(
                    f"{len(names)} node(s) fall back from {sessions.device.target} to the CPU: "
                    f"{listed(names, 8)}; disable_cpu_fallback makes this an error"
                )
