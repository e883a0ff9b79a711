"""What callers pass and get, to and from the codec's plain values."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cotile._api.buffer import Buffer
from cotile._transport.calls import NEVER, Deadline
from cotile._transport.link import RunSpec, WorkerConnection
from cotile_proto.errors import InvalidArgument
from cotile_proto.tensors import checks, codec, dtypes
from cotile_proto.tensors.shapes import Contract, Shape
from cotile_proto.v1.service_pb2 import Reply, Request
from cotile_proto.v1.tile_pb2 import Run
from cotile_proto.v1.values_pb2 import Tensor, Value


def coerce(what: str, expected: str, value: Any) -> Any:
    """Lists and Python numbers take the model's type, as in onnxruntime. An array's own type is kept."""
    if value is None or isinstance(value, Buffer):
        return value
    kind, inner = checks.inner_type(expected)
    if kind == "optional":
        return coerce(what, inner, value)
    if kind == "seq" and isinstance(value, list | tuple):
        return [coerce(f"an item of {what}", inner, item) for item in value]
    if isinstance(value, Mapping):
        return dict(value)
    element = dtypes.of_tensor_type(expected)
    try:
        if element and not hasattr(value, "__array__"):
            array = np.array(value, dtypes.to_numpy(element.number))
        else:
            array = np.asarray(value)
    except (TypeError, ValueError, OverflowError) as error:
        raise InvalidArgument(f"{what} cannot be made a {expected}: {error}") from None
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def checked_inputs(
    contract: Contract, inputs: Mapping[str, Any], outputs: Sequence[str], tile: WorkerConnection
) -> tuple[dict[str, Any], dict[str, Shape]]:
    """The inputs as plain values and buffers, and their shapes."""
    if not isinstance(inputs, Mapping):
        raise InvalidArgument(f"the inputs are a mapping from name to value, not a {type(inputs).__name__}")
    values = {name: coerce(f"input {name!r}", contract.input(name).type, value) for name, value in inputs.items()}
    for value in values.values():
        if isinstance(value, Buffer):
            value._check(tile)
    return values, checks.check_inputs(contract, values, outputs)


def names(outputs: Any) -> tuple[str, ...]:
    return (outputs,) if isinstance(outputs, str) else tuple(outputs)


def plain_request(terms: RunSpec) -> Request:
    contract = terms.form.contract
    contract.check_names(list(contract.inputs), terms.outputs)
    checks.check_stays(contract, terms.outputs or list(contract.outputs), (), terms.keep)
    return Request(
        run=Run(model=terms.form.handle, outputs=terms.outputs, keep=terms.keep, submission=terms.submission())
    )


def plain_inputs(
    terms: RunSpec, inputs: Mapping[str, Any], tile: WorkerConnection
) -> tuple[dict[str, Any], dict[str, Shape]]:
    values, shapes = checked_inputs(terms.form.contract, inputs, terms.outputs, tile)
    deadline = Deadline(terms.timeout) if terms.timeout else NEVER
    for value in values.values():
        if isinstance(value, Buffer):
            for writer in value._flush_writers():
                writer.settle(deadline)
    return values, shapes


def write(message: Value, value: Any, packer: codec.Packer) -> None:
    if isinstance(value, Buffer):
        value._describe(message.tensor)
    else:
        packer.value(message, value)


def read_outputs(
    reply: Reply, arenas: codec.Arenas, tile: WorkerConnection, into: Mapping[str, Buffer] | None = None
) -> dict[str, Any]:
    """Arrays that lie in `arenas` are views of them. The rest are copies."""

    def tensor(message: Tensor) -> codec.Array:
        array = codec.read_tensor(message, arenas)
        return array if array.flags.writeable else array.copy()

    results: dict[str, Any] = {}
    for value in reply.outputs.values:
        if not value.tensor.HasField("buffer"):
            results[value.name] = codec.read_value(value, tensor)
        elif into and value.name in into:
            results[value.name] = into[value.name]._filled(tuple(value.tensor.shape))
        else:
            shape, dtype = tuple(value.tensor.shape), dtypes.to_numpy(value.tensor.dtype)
            results[value.name] = Buffer._adopt(tile, value.tensor.buffer.handle, shape, dtype)
    return results
