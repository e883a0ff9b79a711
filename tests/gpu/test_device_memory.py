"""Buffers are device memory that the engines bind, and only what a caller reads or writes crosses to the host."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import cotile
from tests import models
from tests.daemon import until
from tests.gpu.standins import OpenVino, WebGpu

ADD = models.add()
ADD_2D = models.parse("g (float[n,m] x) => (float[n,m] y) { y = Add(x, one) }", one=np.float32(1))
#: Its output's length is the first element of an input, which no analysis can foresee.
HEAD = models.parse(
    "g (float[n] x, int32[1] count) => (float[k] y) { doubled = Add(x, x) y = Slice(doubled, zero, count) }",
    zero=np.zeros(1, np.int32),
)
X = models.weights(1024)


@pytest.fixture(params=[WebGpu(), OpenVino()], ids=lambda stack: stack.device, scope="module")
def stack(request):
    return request.param


@pytest.fixture(scope="module")
def gpu(daemon_on, stack):
    with daemon_on(stack).connect() as client:
        yield client


def usage(client):
    return next(entry for entry in client.status()["devices"] if entry["name"] == client.device)["usage"]


def crossed(client):
    """The counters, once the worker has pushed them again."""
    time.sleep(0.6)
    return np.array([usage(client)[key] for key in ("bytes_to_device", "bytes_from_device")])


@contextmanager
def crossing(client, to_device, from_device):
    before = crossed(client)
    yield
    assert list(crossed(client) - before) == [to_device, from_device]


def uploaded(client, array):
    buffer = client.alloc(array.shape, array.dtype)
    buffer.write(array)
    return buffer


def chain(model):
    value = X
    for _ in range(10):
        value = model.run({"x": value}, keep=["y"])["y"]
    np.testing.assert_allclose(value.read(), X + 10, atol=1e-5)


def test_ten_chained_runs_move_only_their_ends(gpu):
    assert "device_memory" in next(each for each in gpu.devices() if each["name"] == gpu.device)["capabilities"]
    model = gpu.load(ADD)
    with crossing(gpu, X.nbytes, X.nbytes):
        chain(model)
    with crossing(gpu, X.nbytes, X.nbytes):
        np.testing.assert_allclose(model.run({"x": X})["y"], X + 1)


def test_many_kept_caches_stay_on_the_device(gpu):
    model, x, names = gpu.load(models.growing(6, X.size)), uploaded(gpu, X[None]), range(6)
    caches = [uploaded(gpu, X[None] + index) for index in names]
    with crossing(gpu, 0, 0):
        for _ in range(3):
            inputs = {"x": x} | {f"past{index}": caches[index] for index in names}
            caches = list(model.run(inputs, keep=[f"present{index}" for index in names]).values())
    np.testing.assert_array_equal([cache.read() for cache in caches], [[X + index, X, X, X] for index in names])


def test_the_opencl_layer_sees_only_the_ends_of_the_chain_too(daemon_on):
    daemon = daemon_on(OpenVino(), stand_in=True)
    with daemon.connect() as client:
        chain(model := client.load(ADD))
        before = daemon.gpu.counters()
        chain(model)
        seen = daemon.gpu.counters(before)
    assert (seen["bytes_to_device"], seen["bytes_from_device"]) == (X.nbytes, X.nbytes)
    assert seen["launches"] >= 10


def test_views_stay_on_the_device_and_leave_their_neighbours_alone(gpu):
    field = models.weights(8, 20)
    model, queue = gpu.load(ADD_2D), gpu.queue()
    places = [np.s_[:1, :3], np.s_[4:6], np.s_[1:3], np.s_[::2, 1:4], np.s_[::-1, ::-3]]
    source, expected = uploaded(gpu, field), np.zeros_like(field)
    target = gpu.alloc(field.shape)
    with crossing(gpu, 0, (len(places) + 1) * field.nbytes):
        for place in places:
            queue.run(model, {"x": source[place]}, {"y": target[place]})
            expected[place] = field[place] + 1
            np.testing.assert_array_equal(target.read(), expected)
        queue.run(model, {"x": source[:4].T}, {"y": source[2:6].T})  # It overlaps its input.
        field[2:6] = field[:4] + 1
        np.testing.assert_array_equal(source.read(), field)


def test_an_output_of_unforeseen_shape_stays_on_the_device(gpu):
    model, x, target = gpu.load(HEAD), uploaded(gpu, X), gpu.alloc(16)
    for count in (5, 700, 0):
        kept = model.run({"x": x, "count": np.array([count], np.int32)}, keep=["y"])["y"]
        np.testing.assert_array_equal(kept.read(), 2 * X[:count], strict=True)
    before = crossed(gpu)
    gpu.queue().run(model, {"x": x, "count": np.array([3], np.int32)}, {"y": target}).wait(60)
    assert (crossed(gpu) - before)[1] == 0
    np.testing.assert_array_equal(target.read(), [*(2 * X[:3]), *[0] * 13])
    with pytest.raises(cotile.InvalidArgument, match="too small"):
        gpu.queue().run(model, {"x": x, "count": np.array([17], np.int32)}, {"y": target}).wait(60)


def test_outputs_that_are_inputs_wrongly_declared_or_half_wanted_are_right(gpu):
    text = """g (float[n] x) => (float[n] x, float[n] twice, float[n] longer, int64[1] size) {
        twice = Add(x, x) longer = Concat<axis = 0>(x, x) size = Shape(x) }"""
    model = gpu.load(models.parse(text))
    expected = {"x": X, "twice": 2 * X, "longer": np.tile(X, 2), "size": [X.size]}
    for keep in (list(expected), ["twice"], [], ["longer"]):
        for given_x in (X, uploaded(gpu, X)):
            got = model.run({"x": given_x}, keep=keep)
            assert [name for name in got if isinstance(got[name], cotile.Buffer)] == keep
            for name, value in got.items():
                np.testing.assert_array_equal(np.asarray(value), expected[name])


def test_clients_whose_shapes_grow_and_shrink_in_turn_get_their_own_answers(daemon_on, stack):
    def run_many(seed):
        with daemon_on(stack).connect() as client:
            model = client.load(ADD_2D)
            for step in range(100):
                x = np.full((1, 1 + 7 * step), seed + step, np.float32)
                np.testing.assert_array_equal(model.run({"x": x}, keep=["y"][: step % 2])["y"], x + 1)

    with ThreadPoolExecutor() as threads:
        list(threads.map(run_many, range(3)))
    assert not daemon_on(stack).events("a worker was lost")


def test_buckets_pad_on_the_device(gpu):
    model, x = gpu.load(ADD, buckets={"n": [8, 64]}), uploaded(gpu, X[:5])
    with crossing(gpu, 0, 20):
        np.testing.assert_array_equal(model.run({"x": x}, keep=["y"])["y"].read(), X[:5] + 1)


@pytest.mark.parametrize("dtype", ["int64", "float16", "uint8"])
def test_other_types_pass_through_buffers(gpu, dtype):
    model = gpu.load(models.parse(f"g ({dtype}[n] x) => ({dtype}[n] y) {{ y = Add(x, x) }}"), precision=None)
    x, y = uploaded(gpu, np.arange(7, dtype=dtype)), uploaded(gpu, np.full(9, 99, dtype))
    gpu.queue().run(model, {"x": x[:5]}, {"y": y[:5]})
    gpu.queue().run(model, {"x": x[6:]}, {"y": y[7:8]})
    assert y.read().tolist() == [0, 2, 4, 6, 8, 99, 99, 12, 99]


@settings(max_examples=40, suppress_health_check=list(HealthCheck))
@given(st.sampled_from(["uint8", "int16", "float32", "int64"]), st.slices(50), st.slices(61), st.booleans())
def test_any_view_reads_and_writes_as_in_numpy(gpu, dtype, rows, columns, transposed):
    array = np.arange(50 * 61).astype(dtype).reshape(50, 61)
    with uploaded(gpu, array) as buffer:
        ours, theirs = (each[rows, columns].T if transposed else each[rows, columns] for each in (buffer, array))
        np.testing.assert_array_equal(ours.read(), theirs, strict=True)
        theirs += 1
        ours.write(theirs)
        np.testing.assert_array_equal(buffer.read(), array)


def test_a_large_buffer_is_zeroed_and_moved_whole(gpu):
    data = np.arange(36 << 20, dtype=np.int32)
    with gpu.alloc(data.size + 1, "int32") as buffer:
        assert not buffer[-1000:].read().any()
        buffer[1:].write(data)
        assert np.array_equal(buffer[1:].read(), data)


def test_a_full_device_gives_up_its_pool_and_idle_models_and_then_says_so(start_on):
    mib = 1 << 20
    daemon = start_on(OpenVino(), "--lts", stand_in=True)
    heavy = [models.matmul(2048, seed, batch=1) for seed in range(2)]  # 16 MiB of weights each.
    with daemon.connect() as client:
        for model in heavy:
            client.load(model).close()
        client.alloc(16 * mib, "uint8").free()
        until(lambda: len(client.status()["models"]) == 2 and client.status()["memory"]["pooled_bytes"])
        until(lambda: client.status()["memory"]["device_used_bytes"] >= 48 * mib)
        daemon.gpu.capacity = 56 * mib
        large = client.alloc(48 * mib, "uint8")
        until(lambda: not client.status()["models"] and not client.status()["memory"]["pooled_bytes"])
        with pytest.raises(cotile.LimitExceeded, match=r"openvino:gpu\.0 is full.*a buffer of 16"):
            client.alloc(16 * mib, "uint8")
        compiles = client.status()["totals"]["compiles"]
        with pytest.raises(cotile.LimitExceeded, match=r"is full.*the model"):
            client.load(heavy[0])
        large.free()  # To the pool, which the load takes back.
        x = models.weights(1, 2048)
        np.testing.assert_allclose(client.load(heavy[0]).run({"x": x})["y"], models.matmul_of(x), atol=1e-2)
        assert client.status()["totals"]["compiles"] == compiles
        assert not daemon.events("a worker was lost")


def test_limits_and_idle_eviction_go_by_the_devices_own_memory(start_on):
    daemon = start_on(OpenVino(), "--memory-pressure", 50, stand_in=True)
    daemon.gpu.reported_memory = 64 << 20
    with daemon.connect() as client:
        with pytest.raises(cotile.LimitExceeded, match=r"max_memory \(48"):
            client.alloc(50 << 20, "uint8")
        client.load(ADD).close()
        time.sleep(1.2)
        assert client.status()["models"]
        with client.alloc(40 << 20, "uint8"):
            until(lambda: not client.status()["models"])


def test_a_probe_tells_a_lost_context_from_a_failed_run(start_on):
    daemon = start_on(OpenVino(), stand_in=True)
    text = "g (float[n] x) => (float[2,2] y) { [CL_OUT_OF_RESOURCES] y = Reshape(x, shape) }"
    with daemon.connect() as client:
        model, worker = client.load(models.parse(text, shape=np.array([2, 2]))), daemon.worker(daemon.device)
        with pytest.raises(cotile.RunFailed):
            model.run({"x": X[:3]})
        assert daemon.worker(daemon.device) == worker
        kept = model.run({"x": X[:4]}, keep=["y"])["y"]
        daemon.gpu.lose()
        np.testing.assert_array_equal(model.run({"x": X[:4]})["y"].ravel(), X[:4])
        assert daemon.worker(daemon.device) != worker
        with pytest.raises(cotile.DeviceLost):
            kept.read()
