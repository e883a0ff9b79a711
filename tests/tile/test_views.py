import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cotile_proto.errors import InvalidArgument, LimitExceeded
from cotile_proto.tensors import dtypes
from cotile_proto.v1.values_pb2 import BufferView, Tensor
from cotiled.drivers.memory import HostMemory
from cotiled.tile.memory.buffer import Buffer
from cotiled.tile.memory.view import Layout, View

CAPACITY = 40


def view(shape, strides, offset):
    """Of a buffer whose elements are their own indices."""
    memory = HostMemory(4096)
    memory.write(0, np.arange(CAPACITY, dtype=np.int32).view(np.uint8))
    place = BufferView(offset=offset, strides=strides)
    tensor = Tensor(dtype=dtypes.from_numpy(np.dtype(np.int32)).number, shape=shape, buffer=place)
    return View(Buffer(1, 4 * CAPACITY, memory, None), Layout.checked(tensor, 4 * CAPACITY, 1 << 20))


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(-6, 9)), max_size=3), st.integers(0, CAPACITY))
def test_a_view_is_refused_or_shows_just_its_elements_and_is_writable_only_without_repeats(axes, offset):
    shape, strides = [size for size, _ in axes], [stride for _, stride in axes]
    indices = [offset + sum(map(math.prod, zip(index, strides, strict=True))) for index in np.ndindex(*shape)]
    if not all(0 <= index < CAPACITY for index in indices):
        with pytest.raises(InvalidArgument, match="reaches"):
            view(shape, strides, offset)
        return
    made = view(shape, strides, offset)
    assert (made.tensor().shape, made.tensor().ravel().tolist()) == (tuple(shape), indices)
    assert made.dense == (indices == list(range(offset, offset + len(indices))))
    if len(set(indices)) < len(indices):
        with pytest.raises(InvalidArgument, match="overlap"):
            made.check_writable()


@pytest.mark.parametrize(
    ("shape", "strides", "offset"),
    [([2], [2**62], 0), ([2**40], [0], 0), ([-1], [], 0), ([2, 2], [1], 0), ([1], [], 2**64 - 1), ([41], [], 0)],
)
def test_a_view_that_overflows_or_makes_no_sense_is_refused(shape, strides, offset):
    with pytest.raises((InvalidArgument, LimitExceeded)):
        view(shape, strides, offset)
