"""Says which files a model needs, and whether it carries native code, before any of it is compiled."""

from pathlib import Path

from cotile_proto.v1.internal_pb2 import Inspect, Inspection
from cotiled.compile import package
from cotiled.drivers.common.model_file import ModelFile


def inspect(command: Inspect) -> Inspection:
    path = Path(command.source.folder, command.source.main)
    if (variants := package.read(path)) is not None:
        # A manifest could say anything of its variants, so every package counts as native.
        files = {place for variant in variants for place in variant.places.values()}
        return Inspection(files=sorted(files), native="it is a package of compiled variants")
    model = ModelFile.read(path, complete=False)
    return Inspection(files=model.files, native="it holds a compiled context" if model.contexts else "")
