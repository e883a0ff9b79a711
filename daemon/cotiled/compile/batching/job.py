"""The job that writes a variant of a cache entry's graph. It reads no weights, and copies none."""

from pathlib import Path

import onnx

from cotile_proto.errors import LimitExceeded, Unsupported
from cotile_proto.v1.internal_pb2 import WriteVariant
from cotiled.compile.analysis.annotation import facts_of
from cotiled.compile.batching.rewrite import rewrite
from cotiled.drivers.common.contents import Contents

#: A graph's file that is larger holds weights, of which each variant would have a copy.
_MOST_BYTES = 32 << 20
#: A runtime takes a few kilobytes for each node.
_MOST_NODES = 200_000


def write_variant(command: WriteVariant) -> None:
    graph = Path(command.graph)
    if graph.stat().st_size > _MOST_BYTES:
        raise Unsupported("its weights are inside its graph, where a variant could not share them")
    model = onnx.load_model_from_string(graph.read_bytes())
    if len(Contents(model).nodes) * command.size > _MOST_NODES:
        raise LimitExceeded(f"a variant of it would have over {_MOST_NODES:,} nodes")
    variant = rewrite(model, command.size, facts_of(command.signature, graph))
    Path(command.output).write_bytes(variant.SerializeToString())
