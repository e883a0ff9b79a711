"""Compiles models."""

import shutil
from collections.abc import Callable
from pathlib import Path

from cotile_proto.errors import CompileError, Error
from cotile_proto.v1.internal_pb2 import CompileModel
from cotile_proto.v1.model_pb2 import Record
from cotiled.compile import entries, signatures, sizes
from cotiled.compile.onnx_file import ModelFile
from cotiled.drivers.ort.providers import provider_of
from cotiled.drivers.ort.sessions import Sessions
from cotiled.settings import Settings


def compile_model(order: CompileModel, settings: Settings, progress: Callable[[str], None]) -> Record:
    source, target, output = order.sources[0], order.targets[0], Path(order.output)
    model = ModelFile.read(Path(source.folder, source.main))
    dims = {**order.options.dims, **source.dims}
    sizes.check(signatures.signature_of(signatures.parsed(model), model), dims, order.options)
    model = sizes.fixed(model, dims, order.options, output / ".scratch")
    sessions = Sessions(provider_of(target, settings), target, order.options)
    progress(f"compiling for {target.target}")
    try:
        record = (entries.optimized if model.proto else entries.unchanged)(model, sessions, output)
    except (Error, MemoryError, OSError):
        raise
    except Exception as error:
        raise CompileError(sessions.explain(error)) from None
    shutil.rmtree(output / ".scratch", ignore_errors=True)
    record.dynamic = bool(signatures.open_dimensions(record.signature))
    record.options.CopyFrom(order.options)
    record.targets.append(target.target)
    return record
