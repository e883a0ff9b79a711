"""The parsers that read what a client sends: whatever comes, they give a value or one of our errors."""

import os
import socket
import struct
from contextlib import suppress

import numpy as np
import pytest
from google.protobuf.message import DecodeError
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from cotile_proto import text
from cotile_proto.errors import Error, InvalidArgument, LimitExceeded
from cotile_proto.ipc import packets
from cotile_proto.tensors import codec, strings
from cotile_proto.v1.values_pb2 import Region, Tensor, Value

SHAPES = arrays.array_shapes(min_dims=0, min_side=0, max_side=4)
NUMBERS = arrays.arrays(st.sampled_from(["f2", "f4", "f8", "i1", "u2", "i8", "?"]), SHAPES)
TEXTS = arrays.arrays(object, SHAPES, elements=st.text(max_size=5))
MAPS = st.dictionaries(st.text(max_size=3), st.floats()) | st.dictionaries(st.integers(-9, 9), st.text(max_size=3))
VALUES = st.recursive(NUMBERS | TEXTS | MAPS | st.none(), lambda items: st.lists(items, max_size=3), max_leaves=6)


def pack(value, inline):
    message, packer = Value(), codec.Packer(inline, 1 << 20)
    packer.value(message, value)
    payload = np.zeros(packer.size, np.uint8)
    for offset, part in packer.parts:
        payload[offset : offset + part.size] = part
    return message.SerializeToString(), payload


def unpack(message, payload):
    return codec.read_value(Value.FromString(message), lambda tensor: codec.read_tensor(tensor, lambda _: payload))


@given(VALUES, st.sampled_from([0, 16, 1 << 20]))
def test_any_value_survives_packing(value, inline):
    got = unpack(*pack(value, inline))
    np.testing.assert_equal(got, value)
    assert pack(got, inline)[0] == pack(value, inline)[0]


@given(VALUES, st.lists(st.tuples(st.integers(0, 400), st.integers(0, 255)), min_size=1, max_size=4))
def test_a_damaged_value_is_read_or_refused(value, damage):
    message, payload = pack([value], 8)
    message = bytearray(message)
    for position, byte in damage:
        message[position % len(message)] = byte
    with suppress(Error, DecodeError):
        assert isinstance(unpack(bytes(message), payload), list | dict | np.ndarray | None)


EDGES = st.sampled_from([0, 1, 2, 3, 64, 2**31, 2**62, 2**63 - 1])


@given(st.integers(-1, 30), st.lists(EDGES | st.just(-1), max_size=3), EDGES, EDGES)
def test_a_tensor_never_reaches_outside_its_arena(dtype, shape, offset, size):
    arena = np.zeros(128, np.uint8)
    with suppress(InvalidArgument):
        got = codec.read_tensor(
            Tensor(dtype=dtype, shape=shape, region=Region(offset=offset, size=size)), lambda _: arena
        )
        assert got.shape == tuple(shape)
        assert got.dtype == object or offset + got.nbytes <= arena.size


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ([-1, 4], "negative"),
        ([2**62, 4], "overflows"),
        ([0, 2**62, 4], "overflows"),
        ([1] * 65, "rank"),
        ([3], "expected 12"),
    ],
)
def test_a_bad_shape_says_what_was_expected(shape, message):
    with pytest.raises(InvalidArgument, match=message):
        codec.read_tensor(Tensor(dtype=1, shape=shape, raw=b"1234"), None)


@given(st.binary(max_size=24), st.sampled_from([0, 1, 2, 3, 2**60]))
def test_string_bytes_split_exactly_or_are_refused(data, count):
    with suppress(InvalidArgument):
        assert strings.join(strings.split(data, count)) == data


def open_descriptors():
    return len(os.listdir("/proc/self/fd"))


@pytest.mark.parametrize("size", [1, packets.LONGEST_PACKET, packets.LONGEST_PACKET + 1, 3 << 20])
def test_a_message_of_any_length_arrives_with_its_descriptor(size):
    sender, receiver = packets.pair()
    with sender, receiver:
        message, before, fd = b"\x08" * size, open_descriptors(), packets.sealed(3, [(0, b"abc")])
        packets.send(sender, message, fd)
        got, passed = packets.receive(receiver)
        assert (got, os.pread(passed, 9, 0)) == (message, b"abc")
        packets.close(fd, passed)
        assert open_descriptors() == before


MAKERS = {
    "sealed": lambda: packets.sealed(8, [(0, b"12345678")]),
    "too large": lambda: packets.sealed(1 << 40),
    "unsealed": packets.new_memfd,
    "device": lambda: os.open(os.devnull, os.O_RDONLY),
}


@given(
    st.sampled_from([b"", b"\0", b"\0\0", b"x" * (packets.LONGEST_PACKET + 1)]) | st.binary(max_size=8),
    st.lists(st.sampled_from(sorted(MAKERS)), max_size=4),
)
def test_any_packet_is_read_or_refused_and_leaks_no_descriptor(message, kinds):
    sender, receiver = packets.pair()
    with sender, receiver:
        before, fds = open_descriptors(), [MAKERS[kind]() for kind in kinds]
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack(f"{len(fds)}i", *fds))]
        sender.sendmsg([message], rights if fds else [])
        packets.close(*fds)
        with suppress(EOFError, InvalidArgument, LimitExceeded):
            try:
                got, fd = packets.receive(receiver, 1 << 20)
            except packets.Unread as unread:
                packets.close(unread.memfd, unread.fd)
                raise
            packets.close(fd)
            assert got == (b"12345678" if message.startswith(b"\0") and kinds else message)
        assert open_descriptors() == before


@pytest.mark.parametrize(
    ("parse", "spelling", "value"),
    [
        *[(text.parse_bool, word, True) for word in ("1", "TRUE", "Yes", " on", True)],
        *[(text.parse_bool, word, False) for word in ("0", "False", "NO", "off", 0)],
        *[(text.parse_size, *pair) for pair in ((7, 7), ("2G", 2**31), ("2 gb", 2 * 10**9), ("1.5KiB", 1536))],
        *[(text.parse_seconds, *pair) for pair in ((2, 2), (0.5, 0.5), ("250ms", 0.25), ("5M", 300), (1e-5, 1e-5))],
    ],
)
def test_settings_are_read_as_people_spell_them(parse, spelling, value):
    assert parse("name", spelling) == value


@pytest.mark.parametrize("parse", [text.parse_bool, text.parse_size, text.parse_seconds])
@pytest.mark.parametrize("spelling", ["", "maybe", "-1", "nan", "9" * 400])
def test_a_misspelt_setting_is_named(parse, spelling):
    with pytest.raises(InvalidArgument, match=r"^the_key: "):
        parse("the_key", spelling)
