"""Writes a model's variants to files: beside a cache entry's weights, or as models of their own."""

from dataclasses import replace
from pathlib import Path

import onnx

from cotile_proto.errors import LimitExceeded, Unsupported
from cotile_proto.v1.internal_pb2 import WriteVariant
from cotile_proto.v1.model_pb2 import Signature
from cotiled.compile.analysis.annotation import facts_of
from cotiled.compile.batching.rewrite import rewrite
from cotiled.drivers.common import folders
from cotiled.drivers.common.contents import Contents
from cotiled.drivers.common.job import Unit
from cotiled.drivers.common.model_file import ModelFile

#: A graph's file that is larger holds weights, of which each variant would have a copy.
_MOST_BYTES = 32 << 20
#: A runtime takes a few kilobytes for each node.
_MOST_NODES = 200_000


def write_variant(command: WriteVariant) -> None:
    """Writes the variant of a cache entry's graph. It reads no weights, and copies none."""
    graph = Path(command.graph)
    if graph.stat().st_size > _MOST_BYTES:
        raise Unsupported("its weights are inside its graph, where a variant could not share them")
    Path(command.output).write_bytes(_variant(graph, command.signature, command.size).SerializeToString())


def stage_variant(unit: Unit, size: int, scratch: Path) -> Unit:
    """The variant of a source model, for a driver to compile."""
    variant = _variant(unit.model.path, unit.signature, size)
    staged = folders.restage(replace(unit.model, proto=variant, contents=Contents(variant)), scratch)
    return Unit(ModelFile.read(staged.path))


def _variant(path: Path, signature: Signature, size: int) -> onnx.ModelProto:
    model = onnx.load_model_from_string(path.read_bytes())
    if len(Contents(model).nodes) * size > _MOST_NODES:
        raise LimitExceeded(f"a variant of it would have over {_MOST_NODES:,} nodes")
    return rewrite(model, size, facts_of(signature, path))
