"""String tensors' bytes: each element is a 4-byte little-endian length, then that many bytes."""

from collections.abc import Iterable

from cotile_proto.errors import InvalidArgument


def join(elements: Iterable[bytes]) -> bytes:
    return b"".join(len(element).to_bytes(4, "little") + element for element in elements)


def split(data: bytes, count: int) -> list[bytes]:
    elements: list[bytes] = []
    position = 0
    while position + 4 <= len(data) and len(elements) < count:
        start = position + 4
        position = start + int.from_bytes(data[position:start], "little")
        elements.append(data[start:position])
    if len(elements) != count or position != len(data):
        raise InvalidArgument(f"a string tensor's {len(data)} bytes do not hold the {count} elements of its shape")
    return elements
