"""Makes a large request into a small one with a payload, as the SDK would have sent it."""

from google.protobuf.descriptor import Descriptor

from cotile_proto import wire
from cotile_proto.errors import LimitExceeded
from cotile_proto.ipc import packets
from cotile_proto.ipc.mappings import Mapping
from cotile_proto.text import format_size
from cotile_proto.v1.service_pb2 import Request
from cotile_proto.v1.values_pb2 import Region, Tensor
from cotiled.tile.scheduling.loop import unlocked

_RAW = Tensor.DESCRIPTOR.fields_by_name["raw"]
#: A field up to this size stays as it is.
_SMALL = 8 << 10
_DEEPEST = 64


class Refused(LimitExceeded):
    """A limit that fails this one request."""

    def __init__(self, request: int, why: LimitExceeded) -> None:
        super().__init__(str(why))
        self.request = request


class _Splitter:
    def __init__(self, data: memoryview, *, has_payload: bool) -> None:
        self._data, self._has_payload = data, has_payload
        self.parts: list[tuple[int, memoryview]] = []
        self.size = self._kept = 0

    def rest(self, kind: Descriptor, start: int, end: int, depth: int = 0) -> bytes:
        """The message between these offsets, with regions in place of its large tensors' data."""
        data, rest = self._data, bytearray()
        for field in wire.fields(data, start, end):
            known = kind.fields_by_number.get(field.number) if field.end - field.body > _SMALL else None
            if known is _RAW and not self._has_payload:
                rest += self._move(data[field.body : field.end])
            elif known and known.message_type and depth < _DEEPEST:
                rest += wire.delimited(field.number, self.rest(known.message_type, field.body, field.end, depth + 1))
            else:
                self._kept += field.end - field.start
                if self._kept > packets.MOST_DECODED:
                    most = format_size(packets.MOST_DECODED)
                    raise LimitExceeded(f"apart from its large tensors' data, a request may take {most}; divide it")
                rest += data[field.start : field.end]
        return bytes(rest)

    def _move(self, raw: memoryview) -> bytes:
        self.parts.append((offset := self.size, raw))
        self.size = packets.aligned(offset + len(raw))
        return Tensor(region=Region(offset=offset, size=len(raw))).SerializeToString()


@unlocked
def split(memfd: int, limit: int, *, has_payload: bool) -> tuple[bytes, int | None]:
    """Returns the smaller request, and its new payload if it has one. Raises DecodeError for what is no request."""
    data = Mapping(memfd, packets.long_size(memfd, limit), shared=False).array().data
    splitter = _Splitter(data, has_payload=has_payload)
    try:
        message = splitter.rest(Request.DESCRIPTOR, 0, len(data))
        return message, packets.sealed(splitter.size, splitter.parts) if splitter.parts else None
    except LimitExceeded as error:
        raise Refused(Request.FromString(packets.id_field(bytes(data[:16]))).id, error) from None
