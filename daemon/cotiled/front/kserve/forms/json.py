"""The REST form: JSON, which in Triton's binary extension is followed by some tensors' bytes."""

import json
import math
import struct
from collections.abc import Sequence
from itertools import chain
from typing import Any, TypeVar

from google.protobuf.internal.containers import MessageMap

from cotile_proto.errors import InvalidArgument
from cotile_proto.tensors import strings
from cotile_proto.v1.inference_pb2 import InferParameter, ModelInferRequest, ModelInferResponse
from cotiled.front.kserve import tensors
from cotiled.front.kserve.copying import Data
from cotiled.front.kserve.tensors import DATATYPES, InferRequest

T = TypeVar("T")

BINARY_SIZE = "binary_data_size"
#: The parameters that mean something here. Others may be any JSON, which the message could not hold.
_PARAMETERS = {
    *("priority", "timeout", "binary_data", "binary_data_output"),
    *("sequence_id", "shared_memory_region", "classification"),
}
_KINDS = {
    dict: "an object",
    list: "an array",
    str: "a string",
    int: "a whole number",
    float: "a number with a fraction",
    bool: "true or false",
    type(None): "null",
}


def read(body: Data, json_bytes: int) -> InferRequest:
    view = memoryview(body)
    try:
        return _request(parse(view[:json_bytes]), view[json_bytes:])
    except UnicodeError:
        raise InvalidArgument("the request has a string with half of a surrogate pair") from None


def parse(text: Data) -> dict[str, Any]:
    try:
        document = json.loads(bytes(text))
    except RecursionError:
        raise InvalidArgument("the request's JSON is nested too deeply") from None
    except ValueError as error:
        raise InvalidArgument(f"the request is not JSON: {error}") from None
    return _checked("the request", document, dict)


def _checked(what: str, value: Any, kind: type[T]) -> T:
    if type(value) is not kind:
        raise InvalidArgument(f"{what} is {_KINDS[type(value)]}, expected {_KINDS[kind]}")
    return value


def _member(what: str, parent: dict[str, Any], key: str, kind: type[T], *, optional: bool = False) -> T:
    if (value := parent.get(key)) is not None:
        return _checked(f'"{key}" of {what}', value, kind)
    if not optional:
        raise InvalidArgument(f'{what} has no "{key}"')
    return kind()


def _request(document: dict[str, Any], binary: memoryview) -> InferRequest:
    what = "the request"
    head = ModelInferRequest(id=_member(what, document, "id", str, optional=True))
    _copy_parameters(what, document, head.parameters)
    for wanted in _member(what, document, "outputs", list, optional=True):
        name = _member("an output", _checked("an output", wanted, dict), "name", str)
        _copy_parameters(f"output {name!r}", wanted, head.outputs.add(name=name).parameters)
    inputs = _member(what, document, "inputs", list)
    for given in inputs:
        name = _member("an input", _checked("an input", given, dict), "name", str)
        what = f"input {name!r}"
        shape = _member(what, given, "shape", list)
        if not all(type(size) is int and abs(size) < 2**63 for size in shape):
            raise InvalidArgument(f'"shape" of {what} must hold whole numbers below 2**63')
        tensor = head.inputs.add(name=name, datatype=_member(what, given, "datatype", str), shape=shape)
        _copy_parameters(what, given, tensor.parameters)
    tensors.check_parameters(head)
    raw: list[Data] = []
    for given, tensor in zip(inputs, head.inputs, strict=True):
        what = f"input {tensor.name!r}"
        if (size := (given.get("parameters") or {}).get(BINARY_SIZE)) is None:
            raw.append(_pack(what, tensor, _member(what, given, "data", list)))
        elif given.get("data"):
            raise InvalidArgument(f'{what} has "data" and "{BINARY_SIZE}", expected only one')
        elif not 0 <= _checked(f'"{BINARY_SIZE}" of {what}', size, int) <= len(binary):
            raise InvalidArgument(
                f'{what} has a "{BINARY_SIZE}" of {size}, and {len(binary)} bytes are left for it; '
                "binary data follows the JSON, whose length is in Inference-Header-Content-Length"
            )
        else:
            raw.append(binary[:size])
            binary = binary[size:]
    if binary:
        raise InvalidArgument(f'the last {len(binary)} bytes of the body are in no input\'s "{BINARY_SIZE}"')
    return InferRequest(head, raw)


def _copy_parameters(what: str, parent: dict[str, Any], parameters: MessageMap[str, InferParameter]) -> None:
    given = _member(what, parent, "parameters", dict, optional=True)
    for name in given.keys() & _PARAMETERS:
        if (value := given[name]) is None:
            continue
        if name.startswith("binary_data"):
            parameters[name].bool_param = _checked(f'"{name}" of {what}', value, bool)
        elif type(value) is int and 0 <= value < 2**64:
            parameters[name].uint64_param = value
        else:  # Whoever wants a number of it refuses it.
            parameters[name].string_param = value if type(value) is str else _KINDS[type(value)]


def _flatten(what: str, data: list[Any], shape: Sequence[int]) -> list[Any]:
    """The elements of data that is flat, or nested as its shape is."""
    if len(shape) > 64 or min(shape, default=0) < 0:
        raise InvalidArgument(f'"shape" of {what} has a negative size, or more than 64 sizes')
    if data and type(data[0]) is list:
        data = [data]
        for size in shape:
            if not all(type(row) is list and len(row) == size for row in data):
                raise InvalidArgument(f'"data" of {what} is not nested as its shape {list(shape)} is')
            data = list(chain.from_iterable(data))
    if len(data) != (count := math.prod(shape)):
        raise InvalidArgument(f"{what} has {len(data)} elements, expected {count} for its shape {list(shape)}")
    return data


def _pack(what: str, tensor: ModelInferRequest.InferInputTensor, data: list[Any]) -> bytes:
    code, name = tensors.datatype_of(tensor).code, tensor.datatype
    elements = _flatten(what, data, tensor.shape)
    allowed = {str} if name == "BYTES" else {bool} if name == "BOOL" else {int} if "INT" in name else {int, float}
    if strays := set(map(type, elements)) - allowed:
        raise InvalidArgument(f"{what} is {name}, and holds {min(_KINDS[kind] for kind in strays)}")
    if name == "BYTES":
        return strings.join(map(str.encode, elements))
    try:
        packed = struct.pack(f"<{len(elements)}{code or 'f'}", *elements)
    except (struct.error, OverflowError):
        raise InvalidArgument(f"{what} is {name}, and holds a number outside that type's range") from None
    if name != "BF16":
        return packed
    # A bfloat16 is a float's upper half, rounded to the nearest even.
    halves = [(word + 0x7FFF + (word >> 16 & 1)) >> 16 for word in memoryview(packed).cast("I")]
    return struct.pack(f"<{len(halves)}H", *halves)


def _unpack(tensor: ModelInferResponse.InferOutputTensor, raw: bytes) -> Sequence[Any]:
    count = math.prod(tensor.shape)
    match tensor.datatype:
        case "BYTES":
            return [element.decode() for element in strings.split(raw, count)]
        case "BOOL":
            return list(map(bool, raw))
        case "BF16":
            floats = bytearray(4 * count)
            floats[2::4], floats[3::4] = raw[::2], raw[1::2]
            return struct.unpack(f"<{count}f", floats)
    return struct.unpack(f"<{count}{DATATYPES[tensor.datatype].code}", raw)


def write(head: ModelInferResponse, raw: Sequence[bytes]) -> bytes:
    """A response's JSON. It leaves out the data of the outputs that have a binary size."""
    outputs = []
    for tensor, data in zip(head.outputs, raw, strict=True):
        output: dict[str, Any] = {"name": tensor.name, "datatype": tensor.datatype, "shape": tensor.shape[:]}
        if BINARY_SIZE in tensor.parameters:
            output["parameters"] = {BINARY_SIZE: tensor.parameters[BINARY_SIZE].int64_param}
        else:
            output["data"] = _unpack(tensor, data)
        outputs.append(output)
    document = {"model_name": head.model_name, "model_version": head.model_version, "outputs": outputs}
    return dumps({"id": head.id} | document if head.id else document)


def dumps(document: object) -> bytes:
    return json.dumps(document, ensure_ascii=False, separators=(",", ":")).encode(errors="replace")
