"""String tensors' bytes: each element is a 4-byte little-endian length, then that many bytes."""

from collections.abc import Iterable, Iterator

from cotile_proto.errors import InvalidArgument


def join(elements: Iterable[bytes]) -> bytes:
    data = bytearray()
    for element in elements:
        data += len(element).to_bytes(4, "little")
        data += element
    return bytes(data)


def split(data: bytes, count: int) -> Iterator[bytes]:
    position, left = 0, count
    while position + 4 <= len(data) and left:
        start = position + 4
        position, left = start + int.from_bytes(data[position:start], "little"), left - 1
        yield data[start:position]
    if left or position != len(data):
        raise InvalidArgument(f"a string tensor's {len(data)} bytes do not hold the {count} elements of its shape")
