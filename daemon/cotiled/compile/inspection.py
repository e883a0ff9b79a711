"""Says which files a model needs, and whether it carries native code, before any of it is compiled."""

from pathlib import Path

from cotile_proto.v1.internal_pb2 import Inspect, Inspection
from cotiled.compile.onnx_file import ModelFile


def inspect(order: Inspect) -> Inspection:
    model = ModelFile.read(Path(order.source.folder, order.source.main), complete=False)
    return Inspection(files=model.files, native="it holds a compiled context" if model.contexts else "")
