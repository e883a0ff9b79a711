"""A model's inputs, outputs and metadata, as an in-process session shows them."""

import re
from collections.abc import Iterable
from typing import Any

from cotile_proto.errors import InvalidModel
from cotile_proto.v1.model_pb2 import Metadata, Port, Signature
from cotiled.drivers.common.model_file import ModelFile
from cotiled.drivers.common.reference import parse, plain_message

_TOO_NEW = re.compile(r"Opset \d+ is under development|official support|Unsupported model IR version", re.I)


def declared(model: ModelFile) -> Signature:
    """The signature before any optimisation. This is also where onnxruntime checks the model."""
    return signature_of(_parsed(model), model)


def _parsed(model: ModelFile) -> Any:
    try:
        return parse(model.path)
    except MemoryError:
        raise
    except Exception as error:
        message = re.sub(r"^Load model from .*? failed: ?", "", plain_message(error))
    if _TOO_NEW.search(message):
        what = "IR version" if "IR version" in message else "opset"
        raise InvalidModel(
            f"the model's {what} is too new for the daemon's onnxruntime; export it with an older one, "
            f"or upgrade onnxruntime ({message})"
        )
    raise InvalidModel(f"the model is not valid: {message}")


def signature_of(core: Any, model: ModelFile) -> Signature:
    """`core` is a session's compiled core."""
    # onnxruntime shows [] for a scalar and for an unknown rank alike.
    declared = (*model.proto.graph.input, *model.proto.graph.output) if model.proto else ()
    ranked = {value.name for value in declared if value.type.tensor_type.HasField("shape")}

    def ports(arguments: Iterable[Any]) -> list[Port]:
        return [
            Port(
                name=argument.name,
                type=argument.type,
                shape=map(_dimension, argument.shape),
                ranked=bool(argument.shape) or argument.name in ranked,
            )
            for argument in arguments
        ]

    try:
        meta = core.model_meta
        return Signature(
            inputs=ports(core.inputs_meta),
            outputs=ports(core.outputs_meta),
            initializers=ports(core.overridable_initializers),
            metadata=Metadata(
                producer_name=meta.producer_name,
                graph_name=meta.graph_name,
                domain=meta.domain,
                description=meta.description,
                graph_description=meta.graph_description,
                version=meta.version,
                custom=meta.custom_metadata_map,
            ),
        )
    except UnicodeDecodeError:
        raise InvalidModel("the model has a name or metadata that is not UTF-8; export it again") from None


def _dimension(dim: int | str | None) -> Port.Dimension:
    if isinstance(dim, int):
        return Port.Dimension(size=dim)
    return Port.Dimension(name=dim) if dim else Port.Dimension()


def open_dimensions(signature: Signature) -> list[str]:
    """What keeps the shapes of the tensor inputs from being fixed, by name where it has one."""
    found: list[str] = []
    for port in signature.inputs:
        if port.type.startswith("tensor") and not port.ranked:
            found.append(f"{port.name}[...]")
        found += (dim.name or f"{port.name}[{axis}]" for axis, dim in enumerate(port.shape) if not dim.HasField("size"))
    return list(dict.fromkeys(found))
