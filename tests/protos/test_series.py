"""Tensors that are described once, as a series."""

import numpy as np
import pytest

from cotile_proto.errors import InvalidArgument
from cotile_proto.tensors import codec, dtypes
from cotile_proto.v1.values_pb2 import TensorSeries

ARENA = np.arange(32, dtype=np.float32).view(np.uint8)


def series(**changes):
    codec.write_series(message := TensorSeries(), (1, 2), np.dtype(np.float32), ["last", "first"], [120, 0], 1)
    for name in changes:
        message.ClearField(name)
    message.MergeFrom(TensorSeries(**changes))
    return message


def test_each_tensor_is_read_at_its_offset():
    read = codec.read_series(series(), lambda _: ARENA)
    assert {name: array.tolist() for name, array in read.items()} == {"last": [[30, 31]], "first": [[0, 1]]}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"offsets": [0, 124]}, "lie outside"),
        ({"offsets": [2, 120]}, "multiple of 4"),
        ({"offsets": [0]}, "an offset for each"),
        ({"names": ["same", "same"]}, "distinct names"),
        ({"names": [], "offsets": []}, "an offset for each"),
        ({"shape": [1, 3]}, "expected 12"),
        ({"dtype": dtypes.STRING}, "type of numbers"),
        ({"region": {"size": 8}}, "needs an arena"),
    ],
)
def test_a_bad_series_is_refused(changes, words):
    with pytest.raises(InvalidArgument, match=words):
        codec.read_series(series(**changes), lambda _: ARENA)
