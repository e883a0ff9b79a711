"""OpenVINO's own runtime, through a daemon."""

import shutil

import numpy as np
import pytest

import cotile
from tests import models
from tests.compile.support import X, check, entries, need, total

DEVICE = "openvino:cpu"


@pytest.fixture
def client(daemon):
    need(daemon, DEVICE)
    with daemon.connect(DEVICE) as connected:
        yield connected


def precision_of(client, label):
    return next(model["precision"] for model in client.status()["models"] if model["label"] == label)


def test_an_input_that_passes_straight_through_keeps_its_name_and_its_values(client):
    model = client.load(models.parse("g (float[n] x) => (float[n] y, float[n] y) { y = Dropout(x) }"))
    for _ in range(2):
        assert model.run({"x": [1, 2]})["y"].tolist() == [1, 2]


@pytest.mark.parametrize("external", [False, True])
def test_a_constant_beyond_32_bits_is_refused(client, external, tmp_path):
    model = models.parse("g (int64[n] x) => (int64[n] y) { c = Identity(k) y = Add(x, c) }", k=np.int64(5 * 10**9))
    with pytest.raises(cotile.Unsupported, match="constant 'k' holds 5000000000"):
        client.load(models.save_external(model, tmp_path / "m.onnx") if external else model)


def test_arithmetic_on_wide_data_is_warned_of_and_on_shapes_and_indices_is_not(client, recwarn):
    text = "g (int64[n] x) => (int64[m] y) { s = Shape(x) h = Div(s, two) e = Unsqueeze(end, zero) y = Slice(x, h, e) }"
    half = client.load(models.parse(text, two=np.int64([2]), zero=np.int64([0]), end=np.int64(2**63 - 1)))
    assert half.run({"x": [1, 2, 3, 4]})["y"].tolist() == [3, 4] and client.load(models.minilm()) and not recwarn
    with pytest.warns(RuntimeWarning, match="in 32 bits, so Mul 'y' is wrong for large values"):
        client.load(models.parse("g (int64[n] x) => (int64[n] y) { y = Mul(x, x) }"))


def test_minilm_is_within_1e_4_of_onnxruntime(daemon, client):
    with daemon.connect() as reference:
        ours, theirs = client.load(models.minilm()), reference.load(models.minilm())
        for feed in (models.tokens(1, 16), models.tokens(3, 40)):
            [(got, expected)] = zip(ours.run(feed).values(), theirs.run(feed).values(), strict=True)
            np.testing.assert_allclose(got, expected, rtol=0, atol=1e-4)


def test_the_precision_is_the_models_own_unless_less_is_asked_for_and_is_reported(client, tmp_path):
    for name in ("own.onnx", "less.onnx"):
        (tmp_path / name).write_bytes(models.matmul(seed=31))
    own = client.load(tmp_path / "own.onnx")
    check(own, seed=31)
    assert precision_of(client, "own.onnx") == "f32"
    try:
        less = client.load(tmp_path / "less.onnx", precision="bf16")
    except cotile.Unsupported as error:
        assert "cannot compute in bf16" in str(error)
        pytest.skip("this CPU has no bf16")
    assert precision_of(client, "less.onnx") == "bf16"
    assert 1e-4 < np.abs(less.run({"x": X})["y"] - models.matmul_of(X, 31)).max() < 0.2
    check(own, seed=31)


def test_a_precision_that_a_device_cannot_honour_is_refused(daemon):
    with daemon.connect() as client, pytest.raises(cotile.Unsupported, match="f16"):
        client.load(models.matmul(), precision="f16")


def test_a_blob_comes_back_from_the_cache_after_a_restart(daemon, start):
    need(daemon, DEVICE)
    own = start()
    with own.connect(DEVICE) as client:
        model = client.load(models.matmul())
        assert [path.name for path in (entries(own.cache)[0] / "files").iterdir()] == ["model.blob"]
        own.stop()
        own.start()
        check(model)
        assert (total(own, "compiles"), total(own, "cache_hits")) == (0, 1)


@pytest.mark.parametrize("embed", [False, True])
def test_a_shipped_result_loads_again_without_its_source(daemon, client, tmp_path, embed):
    source = models.save_external(models.matmul(), tmp_path / "source" / "net.onnx")
    result = client.compile(source, tmp_path / "out", dims={"batch": 2}, embed=embed)
    assert result.path == tmp_path / "out" / "model.onnx" and len(result.files) == (1 if embed else 2)
    assert "portable ONNX" in result.warnings[0]
    shutil.rmtree(source.parent)
    check(model := client.load(result.path))
    with pytest.raises(cotile.InvalidArgument):
        model.run({"x": X[:1]})
    with daemon.connect() as other:
        check(other.load(result.path))


@pytest.mark.parametrize(
    ("options", "words"),
    [({"precision": "bf16"}, "when you load it"), ({"dims": [{"batch": 1}, {"batch": 2}]}, "share")],
)
def test_what_a_shipped_result_cannot_hold_is_refused(client, tmp_path, options, words):
    with pytest.raises(cotile.Unsupported, match=words):
        client.compile(models.matmul(), tmp_path, **options)
