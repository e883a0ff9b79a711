"""The gRPC form. Raw contents are framed here, because protobuf would copy them whole while it holds the GIL."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

from google.protobuf.message import DecodeError, Message

from cotile_proto import wire
from cotile_proto.errors import InvalidArgument
from cotile_proto.v1.inference_pb2 import ModelInferRequest, ModelInferResponse
from cotiled.front.kserve.copying import Data, size_of
from cotiled.front.kserve.tensors import InferRequest

D = TypeVar("D", bound=Data)

RAW_INPUTS = ModelInferRequest.RAW_INPUT_CONTENTS_FIELD_NUMBER
RAW_OUTPUTS = ModelInferResponse.RAW_OUTPUT_CONTENTS_FIELD_NUMBER
#: Stepping over a field costs about as much as decoding this many bytes.
_FIELD_COST = 32
_MALFORMED = "that was no ModelInferRequest"


def read(message: Data) -> InferRequest:
    try:
        head = ModelInferRequest.FromString(bytes(message))
    except DecodeError:
        raise InvalidArgument(_MALFORMED) from None
    return InferRequest(head, head.raw_input_contents[:])


def read_within(most: int, message: Data) -> InferRequest | None:
    """Reads a request if that means decoding at most `most` bytes. Its raw contents are views of the message."""
    if len(message) <= most:
        return read(message)
    view, head, raw = memoryview(message), [], []
    try:
        for found in wire.fields(view, 0, len(view)):
            if found.number == RAW_INPUTS and found.delimited:
                raw.append(view[found.body : found.end])
            else:
                head.append(view[found.start : found.end])
                most -= found.end - found.start
            if (most := most - _FIELD_COST) < 0:
                return None
    except DecodeError:
        raise InvalidArgument(_MALFORMED) from None
    return InferRequest(read(b"".join(head)).head, raw)


def field(number: int, pieces: Sequence[D]) -> list[bytes | D]:
    """A field with these bytes, in pieces."""
    return [wire.prefix(number, size_of(pieces)), *pieces]


def write(head: Message, number: int, raw: Iterable[Sequence[D]]) -> list[bytes | D]:
    """A message with its raw contents in the field `number`, in pieces."""
    message: list[bytes | D] = [head.SerializeToString()]
    for pieces in raw:
        message += field(number, pieces)
    return message
