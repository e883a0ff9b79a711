"""Dynamic models on a device that compiles static shapes, and padding on any device."""

import numpy as np
import psutil
import pytest
from numpy.testing import assert_allclose

import cotile
from tests import models
from tests.daemon import until
from tests.tile.rigs import NARROW, needs

qnn = needs("ort:qnn")


def compiles(client):
    return client.status()["totals"]["compiles"]


def status_of(client, model):
    return next(m for m in client.status()["models"] if (m["digest"], m["device"]) == (model.digest, model.device))


def check(model, batch, seed):
    x = models.weights(batch, 16, seed=batch)
    assert_allclose(model.run({"x": x})["y"], models.matmul_of(x, seed), atol=2e-2, strict=True)  # An NPU's fp16.


@qnn
def test_each_new_shape_gets_a_variant_which_is_cached_and_evicted_under_the_cap(daemon_with):
    with daemon_with(*NARROW).connect("ort:qnn") as client:
        model = client.load(models.matmul(seed=1))
        before = compiles(client)
        with pytest.warns(RuntimeWarning, match="dimension 'batch' has taken 8 sizes.*buckets"):
            for batch in range(1, 21):
                check(model, batch, 1)
        assert compiles(client) - before == 20
        until(lambda: status_of(client, model)["usage"]["requests"] == 20)
        assert status_of(client, model)["variants"] == 4
        for batch in (20, 1, 2):  # Still loaded; evicted, and loaded again from the cache.
            check(model, batch, 1)
        assert compiles(client) - before == 20

        children = psutil.Process(daemon_with(*NARROW).process.pid).children()
        compilers = [child for child in children if "cotiled.compile" in child.cmdline()]
        try:
            for compiler in compilers:
                compiler.suspend()
            new = client.queue().run(model, {"x": models.weights(21, 16)})
            until(lambda: client.status()["totals"]["compiling"])
            check(model, 20, 1)  # Known shapes keep running meanwhile.
            assert not new.done()
        finally:
            for compiler in compilers:
                compiler.resume()
        assert new.result(60)["y"].shape == (21, 16)


@qnn
def test_with_buckets_a_few_variants_compiled_ahead_serve_every_size(daemon_with):
    with daemon_with(*NARROW).connect("ort:qnn") as client:
        client.load(models.matmul(seed=2))  # Reads the model, and compiles no shape.
        before = compiles(client)
        model = client.load(models.matmul(seed=2), batching=True, buckets={"batch": [1, 4, 16]})
        assert compiles(client) - before == 3
        unmerged = client.load(models.matmul(seed=2), buckets={"batch": [1, 4, 16]})
        for batch in range(1, 21):
            check(unmerged, batch, 2)
        queue, inputs = client.queue(in_order=False, batched=True), [models.weights(n, 16, seed=n) for n in (1, 2, 3)]
        for x, event in [(x, queue.run(model, {"x": x})) for x in inputs]:
            assert_allclose(event.result()["y"], models.matmul_of(x, 2), atol=2e-2)
        until(lambda: status_of(client, model)["usage"]["merged"] == 3)
        assert compiles(client) - before == 3
        with pytest.raises(cotile.InvalidArgument, match="max_variants"):
            client.load(models.matmul(seed=2), buckets={"batch": [1, 2, 3, 4, 5]})


def test_inputs_are_padded_with_their_pad_values_and_outputs_cut_back(daemon_with, transport):
    text = "g (float[batch,n] x) => (float[batch,n] y, float[batch,1] total) { y = Neg(x) total = ReduceSum(x, last) }"
    with daemon_with().connect(None, transport) as client:
        source, buckets = models.parse(text, last=np.array([1])), {"batch": [2], "n": [4, 8]}
        zeros, hundreds = (client.load(source, buckets=buckets, pad_values=pad) for pad in (None, {"x": 100}))
        for shape, padding in [((1, 3), 1), ((1, 3), 1), ((2, 4), 0), ((5, 5), 3), ((1, 9), 0)]:
            x = np.random.default_rng().permutation(np.prod(shape)).reshape(shape).astype(np.float32)
            assert_allclose(zeros.run({"x": x})["total"], x.sum(1, keepdims=True), strict=True)
            results = hundreds.run({"x": x})
            assert_allclose(results["y"], -x, strict=True)
            assert_allclose(results["total"], x.sum(1, keepdims=True) + 100 * padding, strict=True)
            assert_allclose(zeros.run({"x": x}, keep=["y"])["y"].read(), -x, strict=True)
            room = client.alloc(shape)
            client.queue().run(zeros, {"x": x}, {"y": room})
            assert_allclose(room.read(), -x, strict=True)


@pytest.mark.parametrize(
    ("graph", "words"),
    [
        ("(float[past] x, float[1] new) => (float[m] y) { y = Concat <axis = 0> (x, new) }", "computed from 'past'"),
        ("(float[past] x) => (int64[1,m] y) { y = NonZero(x) }", "depends on the data"),
        ("(float[past] x) => (float[1] y) { y = ReduceMean(x) }", "computed over all of 'past'"),
        ("(float[past,1] x) => (float[past,1] y) { y = Softmax<axis = 0>(x) }", "Softmax 'y' mixes"),
        ("(float[past] x, float[1] k) => (float[past] y) { m = ReduceMax(x) y = Add(x, m) }", "ReduceMax 'm' mixes"),
        ('(float[past,1] x) => (float[past,1] y) { y = Einsum<equation = "ai,bi->ai">(x, x) }', "Einsum 'y' mixes"),
        ("(float[past] x) => (float[past] y) { y = RandomUniformLike(x) }", "RandomUniformLike 'y' is random"),
        ("(float[n] x) => (float[n] y) { y = Neg(x) }", "no dimension 'past'"),
    ],
)
def test_padding_that_could_not_be_undone_is_refused(daemon_with, graph, words):
    with daemon_with().connect() as client, pytest.raises(cotile.InvalidArgument, match=words):
        client.load(models.parse(f"g {graph}"), buckets={"past": [4]})


def test_only_what_has_the_batch_axis_is_padded_and_split(daemon_with, transport):
    text = """g (float[2,batch] x, float[5] table, float[5] k) => (float[batch,2] y, float[5] z) {
        t = Transpose(x) m = ReduceSum(table) y = Mul(t, m) z = Add(table, k)
    }"""
    with daemon_with().connect(transport=transport) as client:
        model = client.load(models.parse(text, k=np.zeros(5, np.float32)), buckets={"batch": [2]})
        for rows in (1, 2, 5):
            x, table = models.weights(2, rows), np.arange(5, dtype=np.float32)
            results = model.run({"x": x, "table": table, "k": table})
            assert_allclose(results["y"], 10 * x.T, strict=True)
            assert_allclose(results["z"], 2 * table, strict=True)


@qnn
def test_a_variant_takes_empty_tensors_and_shapes_that_the_outputs_do_not_declare(daemon_with):
    text = "g (float[1,p,4] past, float[n,s,4] new) => (float[1,3,4] y) { c = Concat<axis = 1>(past, new) y = Relu(c) }"
    with daemon_with().connect("ort:qnn") as client:
        model = client.load(models.parse(text))
        for past in (0, 2):
            feed = {"past": np.ones((1, past, 4), np.float32), "new": np.ones((1, 3, 4), np.float32)}
            assert_allclose(model.run(feed)["y"], np.ones((1, past + 3, 4), np.float32), strict=True)
        with pytest.warns(RuntimeWarning, match="takes no empty tensor"):
            assert client.load(models.matmul()).run({"x": np.ones((0, 16), np.float32)})["y"].shape == (0, 16)
            client.alloc(1)  # The warning is ahead of this reply.


def test_a_run_that_fails_again_and_again_keeps_nothing(start):
    daemon = start()
    two = models.parse("g (float[n] a, int32[n] b) => (float[n] y) { f = Cast<to=1>(b) y = Add(a, f) }")
    with daemon.connect() as client:
        model = client.load(two, buckets={"n": [1 << 18]}, pad_values={"a": 1, "b": 0.5})
        worker = psutil.Process(daemon.worker())
        before = worker.memory_info().rss
        for _ in range(200):
            with pytest.raises(cotile.InvalidArgument, match="is no int32"):
                model.run({"a": np.ones(3, np.float32), "b": np.ones(3, np.int32)})
        assert worker.memory_info().rss - before < 50 << 20
