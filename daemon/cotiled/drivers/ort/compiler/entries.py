"""Cache entries that hold no context of our making. Each model has been loaded here before a worker sees it."""

from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from cotile_proto.layout import MODEL
from cotile_proto.v1.model_pb2 import CompileOptions, Record, Signature
from cotiled.drivers.common import folders
from cotiled.drivers.common.model_file import ModelFile
from cotiled.drivers.common.outline import outline
from cotiled.drivers.common.randomness import random_nodes
from cotiled.drivers.common.signatures import signature_of
from cotiled.drivers.ort import placement
from cotiled.drivers.ort.compiler import alignment, packing, seeding
from cotiled.drivers.ort.sessions import LEVELS, RECORD_PLACEMENT, Sessions

#: From the first size, an entry refers to the source's weights where they lie. From the second, it is at first
#: provisional.
_LINKED, _LARGE = 1 << 20, 16 << 20


def optimized(model: ModelFile, sessions: Sessions, output: Path, *, thorough: bool) -> Record:
    """The graph as this CPU runs it, with weights packed for it that every session maps from one file.

    A large model's is provisional unless the job is `thorough`: it has no packed weights, and is not tried here.
    A random model's never is, since its engines hold a state and cannot be replaced.
    onnxruntime cannot save every model so that it loads again, and such a one is kept as it came.
    """
    size = model.path.stat().st_size + sum(model.weights.values())
    thorough = thorough or size < _LARGE or bool(random_nodes(model.contents))
    for by_reference in (True, False) if size >= _LINKED and not model.nested_weights else (False,):
        # If the fault is the model's and not the saving's, `unchanged` meets it again and reports it.
        with suppress(Exception):
            save = partial(_save_by_reference, aligned=thorough) if by_reference else _save_whole
            record = save(model, sessions, output)
            record.main, record.provisional = MODEL, by_reference and not thorough
            saved = ModelFile.read(output / MODEL)
            if _inputs(saved) != _inputs(model) or (
                sessions.options.seeded and not seeding.restore_indices(model, saved)
            ):
                break
            if record.provisional:
                return record
            if by_reference and sessions.packs and packing.is_worthwhile(saved):
                _pack(model, sessions, output)
            if _ports(signature_of(sessions.load(output / MODEL, record.kind)._sess, model)) == _ports(
                record.signature
            ):
                return record
        _empty(output)
    _empty(output)
    return unchanged(model, sessions, output)


def _save_whole(model: ModelFile, sessions: Sessions, output: Path, options: Any = None) -> Record:
    options = options or sessions.configure(model.path)
    options.optimized_model_filepath = str(output / MODEL)
    # No file of the source has this name, so a reference to one that survives cannot pass for ours.
    weights = folders.free_name("weights.bin", model.files)
    options.add_session_config_entry("session.optimized_model_external_initializers_file_name", weights)
    if sessions.packs:
        options.add_session_config_entry("session.save_external_prepacked_constant_initializers", "1")
    return _started(model, sessions, options, Record.OPTIMIZED_ONNX)


def _save_by_reference(model: ModelFile, sessions: Sessions, output: Path, *, aligned: bool) -> Record:
    """Links the source's files. The weights that optimising makes stay in the file that onnxruntime saves."""
    source, made = (folders.free_name(name, model.files) for name in ("source.bin", "optimized.bin"))
    if MODEL in model.files:
        raise FileExistsError(MODEL)
    for name, path in {source: model.path, **{name: model.path.parent / name for name in model.files}}.items():
        folders.link(path, output / name)
    (output / MODEL).write_bytes(outline(model.path, source))
    options = sessions.configure(model.path)
    options.optimized_model_filepath = str(output / made)
    options.add_session_config_entry("session.disable_prepacking", "1")
    record = _started(ModelFile.read(output / MODEL), sessions, options, Record.OPTIMIZED_ONNX)
    (output / MODEL).write_bytes(outline(output / made, made))
    used = ModelFile.read(output / MODEL).files
    for name in {source, made, *model.files} - set(used):
        (output / name).unlink()
    if aligned and made in used:
        alignment.align(output / MODEL, output / made)
    return record


def _pack(model: ModelFile, sessions: Sessions, output: Path) -> None:
    saved, scratch = ModelFile.read(output / MODEL), output / ".packing"
    scratch.mkdir()
    options = sessions.configure(saved.path)
    options.graph_optimization_level = LEVELS[CompileOptions.DISABLE]
    _save_whole(saved, sessions, scratch, options)
    packing.attach(saved.path, ModelFile.read(scratch / MODEL), folders.free_name("packed.bin", model.files))
    folders.remove(scratch)


def _empty(output: Path) -> None:
    """Removes what an attempt has written, and leaves the job's own scratch folder."""
    for path in output.iterdir():
        if path.name != ".scratch":
            folders.remove(path) if path.is_dir() else path.unlink()


def unchanged(model: ModelFile, sessions: Sessions, output: Path) -> Record:
    kind = Record.EP_CONTEXT if model.contexts else Record.SOURCE_MODEL
    if sessions.provider.loads_only_in_worker:
        record = Record(kind=kind)
    else:
        record = _started(model, sessions, sessions.configure(model.path), kind)
    record.main = folders.copy_model(model, output)
    return record


def _started(model: ModelFile, sessions: Sessions, options: Any, kind: "Record.Kind.ValueType") -> Record:
    options.add_session_config_entry(*RECORD_PLACEMENT)
    session = sessions.start(model.path, options)
    record = Record(kind=kind, signature=signature_of(session._sess, model))
    placement.report(record, placement.of_session(session), sessions)
    return record


def _inputs(model: ModelFile) -> set[str]:
    """The inputs that a run must give."""
    assert model.proto
    return {value.name for value in model.proto.graph.input} - {tensor.name for tensor in model.proto.graph.initializer}


def _ports(signature: Signature) -> list[list[tuple[str, str]]]:
    groups = (signature.inputs, signature.outputs, signature.initializers)
    return [sorted((port.name, port.type) for port in group) for group in groups]
