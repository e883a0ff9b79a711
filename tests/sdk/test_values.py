"""Every kind of value goes there and back, on both transports, and a wrong one gets a clear error."""

import ml_dtypes
import numpy as np
import onnxruntime as ort
import pytest

import cotile
from cotile_proto.tensors import dtypes
from tests import models

NUMERIC = [
    kind for kind in dtypes.TYPES.values() if kind.name not in ("string", "complex64", "complex128", "float4e2m1")
]


def identity(kind):
    return models.parse(f"g ({kind} x) => ({kind} y) {{ y = Identity(x) }}", opset=25)


def same(got, expected):
    return got.dtype == expected.dtype and got.shape == expected.shape and got.tobytes() == expected.tobytes()


@pytest.mark.parametrize(
    "kind", [kind for kind in NUMERIC if kind.bits >= 8 and kind.name != "float8e8m0"], ids=lambda kind: kind.name
)
def test_every_bit_pattern_survives_an_identity(client, kind):
    noise = np.random.default_rng(0).integers(0, 2 if kind.name == "bool" else 256, 1031 * kind.itemsize, np.uint8)
    x = noise.view(dtypes.to_numpy(kind.number))
    model = client.load(identity(f"{kind.name}[n]"))
    assert all(same(model.run({"x": x})["y"], x) for _ in range(2))


@pytest.mark.parametrize("name", ["int4", "uint4", "int2", "uint2"])
def test_types_narrower_than_a_byte_keep_every_value_at_an_odd_length(client, name):
    dtype, number = np.dtype(getattr(ml_dtypes, name)), dtypes.BY_NAME[name].number
    info = ml_dtypes.iinfo(dtype)
    values = np.array([*range(info.min, info.max + 1), 1], np.float32)
    there = client.load(models.parse(f"g ({name}[n] x) => (float[n] y) {{ y = Cast<to=1>(x) }}", opset=25))
    back = client.load(models.parse(f"g (float[n] x) => ({name}[n] y) {{ y = Cast<to={number}>(x) }}", opset=25))
    assert same(there.run({"x": values.astype(dtype)})["y"], values)
    assert same(back.run({"x": values})["y"], values.astype(dtype))


@pytest.mark.parametrize("shape", [(), (0, 4), (3, 0), (1,), (2, 1, 3), (1250, 1000)], ids=str)
def test_any_shape_goes_there_and_back(client, shape):
    x = np.asarray(models.weights(*shape))
    assert same(client.load(identity("float[]")).run({"x": x})["y"], x)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.T,
        lambda x: x[::2],
        lambda x: x[::-1],
        np.asfortranarray,
        lambda x: x.astype(">f4"),
        lambda x: np.broadcast_to(x[0], x.shape),
    ],
    ids=["transposed", "stepped", "reversed", "fortran", "big-endian", "broadcast"],
)
def test_an_array_of_any_layout_gives_the_result_of_a_contiguous_copy(client, view):
    model, x = client.load(models.matmul()), view(models.weights(16, 16, seed=1))
    expected = model.run({"x": np.ascontiguousarray(x, np.float32)})["y"]
    assert same(model.run({"x": x})["y"], expected)


@pytest.mark.parametrize(
    "convert", [list, lambda texts: np.array(texts, object), np.array, lambda texts: np.array(texts, "T")]
)
def test_strings_come_back_exactly(client, convert):
    texts = ["", "naïve 🦊", "a\0b", "x" * 100_000]
    assert client.load(identity("string[n]")).run({"x": convert(texts)})["y"].tolist() == texts


def test_bytes_are_read_as_utf8_or_refused(client):
    model = client.load(identity("string[n]"))
    assert model.run({"x": np.array(["é".encode()], object)})["y"].tolist() == ["é"]
    for bad in (b"\xff", "\ud800"):
        with pytest.raises(cotile.InvalidArgument, match="UTF-8"):
            model.run({"x": np.array([bad], object)})


ZIP_MAP = 'g (float[n,2] x) => (seq(map(string,float)) y) { y = ai.onnx.ml.ZipMap<classlabels_strings=["a","b"]>(x) }'
VECTORIZER = "g (map(int64,float) x) => (float[1,3] y) { y = ai.onnx.ml.DictVectorizer<int64_vocabulary=[1,5,9]>(x) }"
ONES = np.ones(2, np.float32)


@pytest.mark.parametrize(
    ("model", "feed"),
    [
        (identity("seq(float[])"), {"x": [ONES, models.weights(300, 200), np.zeros((0, 2), np.float32)]}),
        (identity("seq(float[])"), {"x": []}),
        (identity("seq(string[n])"), {"x": [np.array(["a", ""], object)]}),
        (identity("optional(float[2])"), {"x": ONES}),
        (identity("optional(float[2])"), {"x": None}),
        (identity("optional(float[2])"), {}),
        (identity("optional(seq(float[2]))"), {"x": [ONES]}),
        (identity("float[n,2]"), {"x": [[1, 2], [3, 4.5]]}),
        (identity("int32[n]"), {"x": [1, 2]}),
        (models.parse(ZIP_MAP), {"x": models.weights(3000, 2)}),
        (models.parse(VECTORIZER), {"x": {9: 0.1, 1: 2}}),
        (
            models.parse("g (float[n] x) => (int64[1,m] y) { y = NonZero(x) }"),
            {"x": np.arange(50_000, dtype=np.float32)},
        ),
        (models.parse("g (float[2] x) => (float[2] x) { unused = Relu(x) }"), {"x": ONES}),
        (models.parse("g (float[2] x) => (float[2] y) { y = Neg(c) }", c=ONES), {"x": ONES}),
    ],
    ids=[
        "sequence",
        "empty sequence",
        "string sequence",
        "optional",
        "none",
        "left out",
        "optional sequence",
        "nested lists",
        "int list",
        "maps out",
        "map in",
        "data-dependent",
        "input as output",
        "constant output",
    ],
)
def test_a_value_of_any_kind_gives_what_onnxruntime_gives(client, model, feed):
    expected, loaded = ort.InferenceSession(model).run(None, feed), client.load(model)
    for _ in range(3):
        got = list(loaded.run(feed).values())
        np.testing.assert_equal(got, expected)
        assert [getattr(value, "dtype", type(value)) for value in got] == [
            getattr(v, "dtype", type(v)) for v in expected
        ]


def test_outputs_come_in_the_order_asked_for(client):
    model = client.load(models.parse("g (float[2] x) => (float[2] a, float[2] b) { a = Neg(x) b = Abs(x) }"))
    assert list(model.run({"x": ONES})) == ["a", "b"]
    assert list(model.run({"x": ONES}, ["b", "a"])) == ["b", "a"]
    assert model.run({"x": ONES}, ["a"])["a"].tolist() == [-1, -1]


@pytest.mark.parametrize(
    ("feed", "outputs", "message"),
    [
        ({"z": ONES}, None, "no input 'z'; its inputs are 'x'"),
        ({}, None, "missing: 'x'"),
        ({"x": np.ones((1, 16), np.float32)}, ["z"], "no output 'z'; its outputs are 'y'"),
        ({"x": np.ones(16, np.float32)}, None, r"rank 1 .* expected rank 2"),
        ({"x": np.ones((1, 16))}, None, r"dtype float64, expected tensor\(float\)"),
        ({"x": np.ones((1, 15), np.float32)}, None, "axis 1 must be 16"),
        ({"x": np.zeros((1, 16), "M8[s]")}, None, "no ONNX element type"),
        ({"x": None}, None, r"None, expected tensor\(float\)"),
        ({"x": {"a": 1}}, None, r"a dict, expected tensor\(float\)"),
        ({"x": [[1], [2, 3]]}, None, r"cannot be made a tensor\(float\)"),
        ([ONES], None, "a mapping from name to value"),
    ],
)
def test_a_wrong_input_is_told_what_was_expected(client, feed, outputs, message):
    model, x = client.load(models.matmul()), models.weights(1, 16)
    with pytest.raises(cotile.InvalidArgument, match=message):
        model.run(feed, outputs)
    np.testing.assert_allclose(model.run({"x": x})["y"], models.matmul_of(x), atol=1e-5)


def test_a_run_that_the_engine_fails_does_not_spoil_the_next_of_its_shape(client):
    model = client.load(models.LOOKUP)
    for index in (1, 2, 3):
        assert model.run({"index": np.array([index])})["y"].tolist() == [10 * index]
        with pytest.raises(cotile.Error, match="out of data bounds") as caught:
            model.run({"index": np.array([99])})
        assert ".cc:" not in str(caught.value)


def test_a_tensor_past_the_limit_is_refused_before_it_is_copied(client):
    huge = np.broadcast_to(np.float32(0), (2**40,))
    with pytest.raises(cotile.LimitExceeded, match=r"max_request \(8 GiB\)"):
        client.load(models.add()).run({"x": huge})


@pytest.mark.parametrize(("transport", "millions"), [("direct", 2200), ("grpc", 300)])
@pytest.mark.slow
def test_a_tensor_larger_than_any_message_goes_there_and_back(start, transport, millions):
    x = np.zeros(millions * 1_000_000, np.uint8)
    x[::1_000_003] = 7
    with start().connect(transport=transport) as client:
        y = client.load(identity("uint8[n]")).run({"x": x})["y"]
    assert y.shape == x.shape
    assert np.count_nonzero(y) == np.count_nonzero(y[::1_000_003]) == millions
