"""Turns a request into a Run, and its outputs into a response. The worker checks the tensors."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

from cotile_proto.errors import InvalidArgument, LimitExceeded, Unsupported
from cotile_proto.ipc import packets
from cotile_proto.tensors import dtypes, strings
from cotile_proto.text import format_size, listed
from cotile_proto.v1.inference_pb2 import ModelInferRequest, ModelInferResponse
from cotile_proto.v1.service_pb2 import Reply, Request
from cotile_proto.v1.tile_pb2 import HIGH, LOW, NORMAL
from cotiled.front.kserve.copying import Data, Pieces

VERSION = "1"
NO_SHARED_MEMORY = "cotile has no named shared memory; on the daemon's host, its Python SDK shares memory by itself"
_INLINE = 48 << 10


class TooLarge(LimitExceeded):
    """A limit that sending the request again cannot meet."""

    @classmethod
    def check(cls, what: str, size: int, limit: int, advice: str = "the SDK carries more") -> None:
        if size > limit:
            raise cls(f"{what} more than max_message ({format_size(limit)}); {advice}")


class Datatype(NamedTuple):
    #: ONNX's.
    number: int
    #: The field of InferTensorContents that holds it, and `struct`'s code for its elements.
    field: str = ""
    code: str = ""


DATATYPES = {
    "FP32": Datatype(1, "fp32_contents", "f"),
    "UINT8": Datatype(2, "uint_contents", "B"),
    "INT8": Datatype(3, "int_contents", "b"),
    "UINT16": Datatype(4, "uint_contents", "H"),
    "INT16": Datatype(5, "int_contents", "h"),
    "INT32": Datatype(6, "int_contents", "i"),
    "INT64": Datatype(7, "int64_contents", "q"),
    "BYTES": Datatype(dtypes.STRING, "bytes_contents"),
    "BOOL": Datatype(9, "bool_contents", "B"),
    "FP16": Datatype(10, code="e"),
    "FP64": Datatype(11, "fp64_contents", "d"),
    "UINT32": Datatype(12, "uint_contents", "I"),
    "UINT64": Datatype(13, "uint64_contents", "Q"),
    "BF16": Datatype(16),
}
NAMES = {datatype.number: name for name, datatype in DATATYPES.items()}


class InferRequest(NamedTuple):
    """A request in either form. Its raw contents lie outside the message, which would copy them at each use."""

    head: ModelInferRequest
    raw: Sequence[Data]


class InferResponse(NamedTuple):
    head: ModelInferResponse
    raw: Sequence[Pieces]


class Inference(NamedTuple):
    """A Run that has yet to get its id and its model's handle."""

    request: Request
    #: The payload, as bytes at their offsets, and the size of all the inputs.
    parts: list[tuple[int, Data]]
    size: int
    #: The most that they take in an arena.
    room: int


class Answer(NamedTuple):
    """A worker's successful reply, and each output's bytes."""

    reply: Reply
    raw: list[Pieces]


def datatype_of(given: ModelInferRequest.InferInputTensor) -> Datatype:
    if not (datatype := DATATYPES.get(given.datatype)):
        raise InvalidArgument(f"input {given.name!r} is {given.datatype!r}, expected one of {listed(DATATYPES)}")
    return datatype


def contents(request: InferRequest) -> Sequence[Data]:
    """Each input's bytes, whether they came raw or typed."""
    inputs, raw = request.head.inputs, request.raw
    if not raw:
        return [_typed(given, datatype_of(given)) for given in inputs]
    if len(raw) != len(inputs):
        raise InvalidArgument(f"raw_input_contents has {len(raw)} entries, expected {len(inputs)}: one for each input")
    for given in inputs:
        if given.HasField("contents") and given.contents.ListFields():
            raise InvalidArgument(f"input {given.name!r} has contents and raw_input_contents, expected only one")
    return raw


def to_inference(request: InferRequest) -> Inference:
    check_parameters(head := request.head)
    run = (message := Request()).run
    parts: list[tuple[int, Data]] = []
    inline = end = 0
    for given, data in zip(head.inputs, raw := contents(request), strict=True):
        tensor = run.inputs.add(name=given.name).tensor
        tensor.dtype = datatype_of(given).number
        tensor.shape.extend(given.shape)
        if inline + len(data) <= _INLINE:
            tensor.raw = bytes(data)
            inline += len(data)
        else:
            tensor.region.offset, tensor.region.size = end, len(data)
            parts.append((end, data))
            end = packets.aligned(end + len(data))
    for wanted in head.outputs:
        run.outputs.append(wanted.name)
    if priority := whole_number(head, "priority"):
        run.submission.priority = HIGH if priority == 1 else LOW if priority > 2 else NORMAL
    return Inference(message, parts, inline + end, inline + end + packets.ALIGNMENT * (len(raw) + 1))


def check_parameters(head: ModelInferRequest) -> None:
    """Refuses the parameters that would change the answer. Clients send others freely, which mean nothing here."""
    if "sequence_id" in head.parameters:
        sequence = head.parameters["sequence_id"]
        if sequence.int64_param or sequence.uint64_param or sequence.string_param:
            raise Unsupported("cotile keeps no state between requests, so it has no sequences; pass state as tensors")
    for tensors in (head.inputs, head.outputs):
        for tensor in tensors:
            if parameters := tensor.parameters:
                if "shared_memory_region" in parameters:
                    raise Unsupported(NO_SHARED_MEMORY)
                if "classification" in parameters:
                    raise Unsupported(
                        "cotile has no classification extension; ask for the tensor, or add TopK to the model"
                    )


def whole_number(head: ModelInferRequest, name: str) -> int:
    if name not in head.parameters:
        return 0
    parameter = head.parameters[name]
    if parameter.WhichOneof("parameter_choice") not in ("int64_param", "uint64_param") or parameter.int64_param < 0:
        raise InvalidArgument(f"the parameter {name!r} must be an int64 or uint64 of 0 or more")
    return parameter.int64_param or parameter.uint64_param


def _typed(given: ModelInferRequest.InferInputTensor, datatype: Datatype) -> bytes:
    what = f"input {given.name!r} is {given.datatype}"
    for field, _ in given.contents.ListFields():
        if field.name != datatype.field:
            raise InvalidArgument(f"{what} and has {field.name}, expected {datatype.field or 'raw_input_contents'}")
    if not datatype.field:
        return b""
    elements = getattr(given.contents, datatype.field)
    try:
        return array(datatype.code, elements).tobytes() if datatype.code else strings.join(elements)
    except OverflowError:
        raise InvalidArgument(f"{what}, and holds a number outside that type's range") from None


def to_response(request: ModelInferRequest, answer: Answer) -> InferResponse:
    head = ModelInferResponse(model_name=request.model_name, model_version=VERSION, id=request.id)
    for value in answer.reply.outputs.values:
        if not (datatype := NAMES.get(value.tensor.dtype)):
            raise Unsupported(
                f"output {value.name!r} has a type that this protocol cannot carry; ask for the others, or use the SDK"
            )
        head.outputs.add(name=value.name, datatype=datatype, shape=value.tensor.shape)
    return InferResponse(head, answer.raw)
