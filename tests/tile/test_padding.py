import pytest

from cotile_proto.errors import InvalidArgument
from cotile_proto.v1.model_pb2 import Range, Signature
from cotile_proto.v1.service_pb2 import Serving
from cotiled.tile.ops.padding import Padding


def padding(buckets, bounds=None, pad_values=None, obstacle=""):
    """For x [batch, length, 3] -> y [length, batch, 7]."""
    x = {
        "name": "x",
        "type": "tensor(float)",
        "ranked": True,
        "shape": [{"name": "batch"}, {"name": "length"}, {"size": 3}],
    }
    axes = [{"axis": {"input": "x", "axis": 1}}, {"axis": {"input": "x", "axis": 0}}, {"constant": 7}]
    y = {"name": "y", "type": "tensor(float)", "prediction": {"dims": axes}}
    serving = Serving(buckets={dim: {"sizes": sizes} for dim, sizes in buckets.items()}, pad_values=pad_values)
    return Padding(Signature(inputs=[x], outputs=[y], batch_dimensions={"batch": obstacle}), serving, bounds or {})


def test_a_size_goes_to_the_next_bucket_and_past_the_last_only_a_batch_is_padded():
    made = padding({"batch": [4, 1, 4], "length": [8, 16]})
    assert [made.size("batch", size) for size in (0, 1, 2, 4, 5, 9)] == [1, 1, 4, 4, 8, 12]
    assert [made.size("length", size) for size in (1, 8, 9, 17)] == [8, 8, 16, 17]
    assert made.split({"batch": 4, "length": 20}) is None
    assert made.split({"batch": 9, "length": 5}) == (4, 12, {"x": 0}, {"y": 1})


def test_each_output_axis_is_cut_by_the_dimension_that_it_follows():
    made = padding({"batch": [4], "length": [8]})
    assert made.padded({"x": (3, 5, 3)}) == {"x": (4, 8, 3)}
    assert made.cuts("y", {"batch": 3, "length": 5}) == {0: (5, 8), 1: (3, 4)}
    assert made.cuts("y", {"batch": 4, "length": 9}) == {}


def test_shapes_are_known_ahead_only_if_the_buckets_fix_every_dimension():
    shapes = [shapes["x"] for shapes in padding({"batch": [1, 4], "length": [8]}).combinations()]
    assert shapes == [(1, 8, 3), (4, 8, 3)]
    assert not list(padding({"batch": [1, 4]}).combinations())


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (({"batch": []},), "positive sizes"),
        (({"batch": [0, 2]},), "positive sizes"),
        (({"batch": [8]}, {"batch": Range(lower=1, upper=4)}), "above the upper bound"),
        (({"batch": [8]}, None, {"mask": 1}), "no input 'mask'"),
        (({"batch": [8]}, None, None, "Softmax 's' mixes"), "Softmax 's' mixes"),
    ],
)
def test_buckets_that_make_no_sense_are_refused(arguments, words):
    with pytest.raises(InvalidArgument, match=words):
        padding(*arguments)
