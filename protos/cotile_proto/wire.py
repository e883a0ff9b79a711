"""Protobuf's wire format, for taking large fields out of a message. Parsing would copy them, and hold the GIL."""

from collections.abc import Iterator
from mmap import mmap
from typing import NamedTuple

from google.protobuf.message import DecodeError

Data = bytes | memoryview | mmap

_DELIMITED = 2
_FIXED_WIDTHS = {1: 8, 5: 4}


class Field(NamedTuple):
    number: int
    #: Whether it has a length: bytes, a string, a message or packed numbers.
    delimited: bool
    #: Where it begins, where its value begins, and where it ends.
    start: int
    body: int
    end: int


def fields(data: Data, position: int, end: int) -> Iterator[Field]:
    """The fields of the message that lies between these offsets."""
    while position < end:
        tag, body = _read_varint(data, position)
        value, after = _read_varint(data, body)
        if tag & 7 == _DELIMITED:
            body, after = after, after + value
        elif tag & 7:
            after = body + _FIXED_WIDTHS.get(tag & 7, end)
        if after > end or not tag >> 3:
            raise DecodeError("a field does not fit its message")
        yield Field(tag >> 3, tag & 7 == _DELIMITED, position, body, after)
        position = after


def delimited(number: int, body: bytes) -> bytes:
    """A field with these bytes as its value."""
    return prefix(number, len(body)) + body


def prefix(number: int, size: int) -> bytes:
    """What comes before a field's value of so many bytes."""
    return _varint(number << 3 | _DELIMITED) + _varint(size)


def integer(number: int, value: int) -> bytes:
    """A field with this value, which is not negative."""
    return _varint(number << 3) + _varint(value)


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)


def _read_varint(data: Data, position: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(data[position : position + 10]):
        value |= (byte & 127) << 7 * index
        if byte < 128:
            return value, position + index + 1
    return value, position + 10
