"""Reads an ONNX file's bytes without the data of its large weights, which take most of the time to parse."""

import mmap
from pathlib import Path

from onnx import StringStringEntryProto, TensorProto

from cotile_proto import wire

_LARGE = 64 << 10
#: The numbers of ModelProto.graph, GraphProto.initializer and TensorProto.raw_data.
_PATH = (7, 5, 9)
_DATA_TYPE = 2
#: These may hold sizes or indices, so they are kept.
_KEPT = (TensorProto.INT64, TensorProto.UINT64, TensorProto.UINT32)


def outline(path: Path, location: str = "") -> bytes:
    """With a `location`, the weights become external data, where they lie in a link to the file by that name.

    Raises DecodeError for a file that is no protobuf message, and ValueError for an empty one.
    """
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
        return _without_weights(data, 0, len(data), _PATH, location)


def _without_weights(data: mmap.mmap, start: int, end: int, path: tuple[int, ...], location: str) -> bytes:
    parts, kept_from, element_type = [], start, 0
    for number, _, begins, body, ends in wire.fields(data, start, end):
        if len(path) == 1 and number == _DATA_TYPE:
            element_type = data[body]
        if number == path[0] and ends - body > _LARGE and element_type not in _KEPT:
            parts.append(data[kept_from:begins])
            kept_from = ends
            if path[1:]:
                parts.append(wire.delimited(number, _without_weights(data, body, ends, path[1:], location)))
            elif location:
                reference = external(location, body, ends - body).SerializeToString()
                return b"".join([*parts, data[ends:end], reference])
    return b"".join([*parts, data[kept_from:end]])


def external(location: str, offset: int, length: int) -> TensorProto:
    """The fields of a tensor that say where its data lies."""
    place = {"location": location, "offset": str(offset), "length": str(length)}
    entries = [StringStringEntryProto(key=key, value=value) for key, value in place.items()]
    return TensorProto(data_location=TensorProto.EXTERNAL, external_data=entries)
