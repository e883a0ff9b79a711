"""The one encoder of runs, and the one decoder of their results, for plain and queued runs on both transports."""

import math
from collections.abc import Container, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np

from cotile._transport.arrays import to_array
from cotile._transport.worker import Allocation, DeviceTensor, RunSpec, WorkerConnection
from cotile_proto.errors import InvalidArgument
from cotile_proto.tensors import checks, codec, dtypes
from cotile_proto.tensors.shapes import Shape
from cotile_proto.v1.service_pb2 import Reply, Request
from cotile_proto.v1.tile_pb2 import Run
from cotile_proto.v1.values_pb2 import Tensor, TensorSeries

T = TypeVar("T")

_NONE: Mapping[str, Any] = {}


class EncodedRun(NamedTuple):
    request: Request
    #: The shapes of the inputs that are tensors.
    shapes: dict[str, Shape]


def encode_run(
    worker: WorkerConnection,
    spec: RunSpec,
    inputs: Mapping[str, Any],
    packer: codec.Packer,
    into: Mapping[str, DeviceTensor] = _NONE,
    skip: Container[str] = (),
) -> EncodedRun:
    """Checks a run against the model's signature, and makes its request. The caller adds the inputs in `skip`."""
    contract, values = spec.model.contract, coerce_inputs(spec, inputs)
    shapes = checks.check_inputs(contract, values, spec.outputs)
    if into or spec.keep:
        checks.check_stays(contract, spec.outputs or list(contract.outputs), list(into), spec.keep)
    request = Request()
    run, submission = request.run, request.run.submission
    run.model = spec.model.handle
    run.outputs.extend(spec.outputs)
    run.keep.extend(spec.keep)
    run.takes_series = len(spec.keep) >= codec.MANY
    submission.priority = spec.priority  # type: ignore[assignment]
    submission.alone, submission.retries, submission.ticket = spec.exclusive, spec.retries, spec.ticket
    if spec.timeout is not None:
        submission.timeout_seconds = spec.timeout or 1e-9  # On the wire, 0 means none.
    for name, buffer in into.items():
        if not isinstance(buffer, DeviceTensor):
            raise InvalidArgument(f"into[{name!r}] is a {type(buffer).__name__}, expected a Buffer")
        buffer._describe(run.into.add(name=name).tensor, worker)
        checks.check_type(f"the buffer for output {name!r}", contract.outputs[name].type, buffer)
        if (shape := contract.exact(name, shapes)) is not None:
            checks.check_fit(name, shape, buffer, buffer._dense)
    buffers = {}
    for name, value in values.items():
        if isinstance(value, DeviceTensor):
            buffers[name] = value
        elif name not in skip:
            packer.value(run.inputs.add(name=name), value)
    if buffers:
        _add_buffers(run, buffers, worker, as_series=run.takes_series and worker.protocol >= 2)
    return EncodedRun(request, shapes)


def _add_buffers(run: Run, buffers: Mapping[str, DeviceTensor], worker: WorkerConnection, *, as_series: bool) -> None:
    alike: dict[tuple[Shape, np.dtype[Any]], dict[str, int]] = {}
    for name, buffer in buffers.items():
        if as_series and buffer._dense and not buffer.offset:
            alike.setdefault((buffer.shape, buffer.dtype), {})[name] = buffer._check(worker)
        else:
            buffer._describe(run.inputs.add(name=name).tensor, worker)
    for (shape, dtype), handles in alike.items():
        codec.write_series(run.series.add(), shape, dtype, handles, handles.values(), None)


def coerce_inputs(spec: RunSpec, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """The inputs as arrays, lists, dicts and device tensors."""
    if not isinstance(inputs, Mapping):
        raise InvalidArgument(f"the inputs are a mapping from name to value, not a {type(inputs).__name__}")
    contract = spec.model.contract
    return {
        name: value
        if (type(value) is np.ndarray and value.dtype.isnative) or isinstance(value, DeviceTensor)
        else coerce(f"input {name!r}", contract.input(name).type, value)
        for name, value in inputs.items()
        if value is not None or name in contract.inputs  # onnxruntime passes over None under any name.
    }


def coerce(what: str, expected: str, value: Any) -> Any:
    """Gives lists and Python numbers the model's type, as onnxruntime does. An array keeps its own."""
    if value is None or isinstance(value, DeviceTensor):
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
        return to_array(value, element and dtypes.to_numpy(element.number))
    except (TypeError, ValueError, OverflowError) as error:
        raise InvalidArgument(f"{what} cannot be made a {expected}: {error}") from None


def decode_tensor(message: Tensor, arenas: codec.Arenas) -> codec.Array:
    """An array that the caller may change: a view where `arenas` is writable, and otherwise a copy."""
    array = codec.read_tensor(message, arenas)
    return array if array.flags.writeable else array.copy()


def decode_outputs(
    worker: WorkerConnection,
    spec: RunSpec,
    reply: Reply,
    arenas: codec.Arenas,
    into: Mapping[str, DeviceTensor] = _NONE,
    read: Mapping[str, Any] = _NONE,
) -> dict[str, Any]:
    """A run's results by name. Kept outputs get their owners here, so a reply must be decoded only once.

    `read` has the outputs that the transport has read itself.
    """
    results, one_of_many = dict(read), len(spec.keep) >= codec.MANY

    def keep(names: Iterable[str], handles: Iterable[int], described: Tensor | TensorSeries) -> None:
        shape, dtype = tuple(described.shape[:]), dtypes.to_numpy(described.dtype)
        size, buffer_type = math.prod(shape) * dtype.itemsize, spec.buffer_type
        for name, handle in zip(names, handles, strict=True):
            results[name] = buffer_type(Allocation(worker, handle, size, one_of_many=one_of_many), shape, dtype)

    for series in reply.outputs.series:
        if series.buffers:
            keep(series.names[:], series.buffers[:], series)
    for value in reply.outputs.values:
        name, tensor = value.name, value.tensor
        if not tensor.HasField("buffer"):
            if name not in read:
                results[name] = codec.read_value(value, lambda message: decode_tensor(message, arenas))
        elif (target := into.get(name)) is None:
            keep([name], [tensor.buffer.handle], tensor)
        elif (shape := tuple(tensor.shape[:])) == target.shape:
            results[name] = target
        else:  # It filled the start of a larger buffer.
            results[name] = spec.buffer_type(target._allocation, shape, target.dtype, None, target.offset)
    return in_order(spec, results)


def in_order(spec: RunSpec, outputs: dict[str, T]) -> dict[str, T]:
    """A reply's outputs as they were asked for. They may be others, if a named model has just been replaced."""
    return {name: outputs[name] for name in spec.outputs or spec.model.contract.outputs if name in outputs} | outputs
