"""Reads requests without decoding more of them than the front needs. Protobuf holds the GIL while it decodes."""

from itertools import islice

from google.protobuf.message import DecodeError

from cotile_proto import wire
from cotile_proto.errors import InvalidArgument, LimitExceeded
from cotile_proto.ipc.packets import LARGE, MOST_DECODED
from cotile_proto.text import format_size
from cotile_proto.v1.service_pb2 import Request

_MOST_FIELDS = 64
#: The operations whose field `data` is a piece of a file or of a payload.
_PIECES = ("upload", "chunk")

FOR_THE_WORKER = {field.name for field in Request.DESCRIPTOR.fields if field.number >= 32}

#: A request, and if it is a large piece, its data, which the request then lacks.
Decoded = tuple[Request, memoryview | None]


class TooLong(LimitExceeded):
    def __init__(self, request: int, size: int) -> None:
        super().__init__(
            f"a request of {format_size(size)} exceeds the {format_size(MOST_DECODED)} that the front takes"
        )
        self.request = request


def _fields(message: wire.Data) -> list[wire.Field]:
    if len(found := list(islice(wire.fields(message, 0, len(message)), _MOST_FIELDS + 1))) > _MOST_FIELDS:
        raise DecodeError
    return found


def outline(message: bytes) -> bytes:
    """A large Request or Reply with its submessages emptied, which still shows its id and its kind."""
    if len(message) <= LARGE:
        return message
    return b"".join(
        wire.delimited(field.number, b"") if field.delimited else message[field.start : field.end]
        for field in _fields(message)
    )


def _merge(request: Request, name: str, body: memoryview) -> memoryview | None:
    """Decodes a large operation into its request. Of a piece it leaves the data where it lies, and returns that."""
    operation, parts, data = getattr(request, name), [body], None
    if name in _PIECES:
        parts, number = [], operation.DESCRIPTOR.fields_by_name["data"].number
        for field in _fields(body):
            if field.number == number:
                data = body[field.body : field.end]
            else:
                parts.append(body[field.start : field.end])
    if sum(map(len, parts)) > MOST_DECODED:
        raise TooLong(request.id, len(body))
    operation.SetInParent()
    operation.MergeFromString(b"".join(parts))
    return data


def read_request(message: bytes) -> Decoded:
    """Decodes a request. Of a large one for the worker, it gives only the outline."""
    try:
        request, data = Request.FromString(outline(message)), None
        if len(message) > LARGE and (name := request.WhichOneof("operation")) and name not in FOR_THE_WORKER:
            for field in _fields(message):
                if field.number == Request.DESCRIPTOR.fields_by_name[name].number:
                    data = _merge(request, name, memoryview(message)[field.body : field.end])
        return request, data
    except DecodeError:
        raise InvalidArgument("that was no Request") from None


def read_call(name: str, message: bytes) -> Decoded:
    """Decodes the message of an operation that is a gRPC call by itself."""
    request = Request()
    try:
        return request, _merge(request, name, memoryview(message))
    except DecodeError:
        raise InvalidArgument(f"that was no {getattr(request, name).DESCRIPTOR.name}") from None
