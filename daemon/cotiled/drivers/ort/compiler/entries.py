"""Cache entries that hold no context of our making. Each is loaded here before a worker sees it."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from cotile_proto.layout import MODEL
from cotile_proto.v1.model_pb2 import Record, Signature
from cotiled.drivers.common import folders
from cotiled.drivers.common.model_file import ModelFile
from cotiled.drivers.common.signatures import signature_of
from cotiled.drivers.ort.compiler import placement, seeding
from cotiled.drivers.ort.sessions import Sessions


def optimized(model: ModelFile, sessions: Sessions, output: Path) -> Record:
    """The graph as this CPU runs it, with weights packed for it that every session maps from one file.

    onnxruntime cannot save every model so that it loads again, and such a one is kept as it came.
    """
    options = sessions.configure(model.path)
    options.optimized_model_filepath = str(output / MODEL)
    # No file of the source has this name, so a reference to one that survives cannot pass for ours.
    weights = folders.free_name("weights.bin", model.files)
    options.add_session_config_entry("session.optimized_model_external_initializers_file_name", weights)
    if sessions.config().get("session.disable_prepacking") != "1":
        options.add_session_config_entry("session.save_external_prepacked_constant_initializers", "1")
    # If the fault is the model's and not the saving's, `unchanged` meets it again and reports it.
    with suppress(Exception):
        record = _started(model, sessions, options, Record.OPTIMIZED_ONNX)
        record.main = MODEL
        saved = ModelFile.read(output / MODEL)
        if not sessions.options.seeded or seeding.restore_indices(model, saved):
            reloaded = signature_of(sessions.load(output / MODEL, record.kind)._sess, model)
            if _ports(reloaded) == _ports(record.signature):
                return record
    for name in (MODEL, weights):
        (output / name).unlink(missing_ok=True)
    return unchanged(model, sessions, output)


def unchanged(model: ModelFile, sessions: Sessions, output: Path) -> Record:
    kind = Record.EP_CONTEXT if model.contexts else Record.SOURCE_MODEL
    record = _started(model, sessions, sessions.configure(model.path), kind)
    record.main = folders.copy_model(model, output)
    return record


def _started(model: ModelFile, sessions: Sessions, options: Any, kind: "Record.Kind.ValueType") -> Record:
    options.add_session_config_entry(*placement.RECORDED)
    session = sessions.start(model.path, options)
    record = Record(kind=kind, signature=signature_of(session._sess, model))
    placement.report(record, placement.of_session(session), sessions)
    return record


def _ports(signature: Signature) -> list[list[tuple[str, str]]]:
    groups = (signature.inputs, signature.outputs, signature.initializers)
    return [sorted((port.name, port.type) for port in group) for group in groups]
