"""Models on sycl:cpu, through a daemon. Each new model or shape costs a compile, so the tests share them."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cotile
import cotile.aio
from cotile_proto import blobs
from tests import conformance as all_devices
from tests import models
from tests.daemon import until
from tests.sycl_models import conformance, edge_values
from tests.sycl_models.support import NET, WIDTH, assert_right, expected, rows
from tests.tile.rigs import KernelRig, needs

pytestmark = needs("sycl:cpu")


def sent(client):
    usage = next(each for each in client.status()["devices"] if each["name"] == "sycl:cpu")["usage"]
    return usage["bytes_to_device"]


def test_buckets_pad_and_split_and_their_variants_share_the_weights(daemon, client):
    source, weights = models.matmul(WIDTH, seed=12), models.weights(WIDTH, WIDTH, seed=12)
    before = sent(client)
    model = client.load(source, buckets={"batch": [1, 2]})
    until(lambda: sent(client) - before >= weights.nbytes + 6 * 4 * WIDTH)  # The weights, and the samples.
    assert sent(client) - before < 2 * weights.nbytes
    for count in (1, 2, 5):
        assert_right(model.run({"x": rows(count)}), source, {"x": rows(count)}, atol=1e-5)
    one, other = daemon.cache.glob(f"compiled-v1/*/files/weights/{blobs.of_bytes(weights.tobytes()).digest}")
    assert one.samefile(other)


def test_sessions_and_the_asyncio_sdk_run_it(daemon, transport):
    inputs = {"x": rows(4)}
    with daemon.connect("sycl:cpu", transport) as client:
        assert_right(client.load(NET).run(inputs), NET, inputs)
    session = cotile.InferenceSession(NET, address=daemon.address, device="sycl:cpu")
    assert_right({"y": session.run(None, inputs)[0]}, NET, inputs)

    async def run():
        async with await cotile.aio.connect(daemon.address, "sycl:cpu", transport) as client:
            return await (await client.load(NET)).run(inputs)

    assert_right(asyncio.run(run()), NET, inputs)


@pytest.mark.parametrize("in_order", [True, False])
def test_a_chain_of_runs_stays_on_the_device(client, in_order):
    model, queue, right = client.load(NET), client.queue(in_order=in_order), rows(4)
    kept = model.run({"x": right}, keep=["y"])["y"]
    # These views begin 4 bytes into their block, where no vector load could.
    block = client.alloc(1 + 2 * right.size, "float32")
    one, other = (block[1 + index * right.size :][: right.size].reshape(right.shape) for index in range(2))
    events = [queue.run(model, {"x": kept}, into={"y": one})]
    for _ in range(5):
        events.append(queue.run(model, {"x": one}, into={"y": other}, after=events[-1:]))
        one, other = other, one
    events[-1].wait(30)
    for _ in range(7):
        right = expected(NET, {"x": right})["y"]
    np.testing.assert_allclose(one.read(), right, 1e-5)


def test_a_command_list_repeats_it(client):
    model, steps, right = client.load(NET), client.command_list(), rows(4)
    x, y = client.alloc((4, WIDTH), "float32"), client.alloc((4, WIDTH), "float32")
    x.write(right)
    steps.run(model, {"x": x}, into={"y": y})
    steps.copy(x, y)
    client.queue().submit(steps, repeat=3).wait(30)
    for _ in range(3):
        right = expected(NET, {"x": right})["y"]
    np.testing.assert_allclose(y.read(), right, 1e-5)


def test_runs_at_once_do_not_share_their_intermediates(daemon):
    def work(seed):
        with daemon.connect("sycl:cpu") as client:
            model, queue = client.load(NET), client.queue()
            x, y = client.alloc((4, WIDTH), "float32"), client.alloc((4, WIDTH), "float32")
            x.write(given := rows(4, seed))
            right = expected(NET, {"x": given})["y"]
            for _ in range(40):
                event = queue.run(model, {"x": x}, into={"y": y})
                np.testing.assert_allclose(model.run({"x": given})["y"], right, 1e-5)
                event.wait(30)
                np.testing.assert_allclose(y.read(), right, 1e-5)

    with ThreadPoolExecutor() as threads:
        list(threads.map(work, range(4)))


def test_a_value_that_shapes_the_kernels_selects_a_variant(client):
    source = models.parse("g (float[2,2] x, int64[1] axes) => (float[2] y) { y = ReduceSum<keepdims=0>(x, axes) }")
    model, x = client.load(source), np.array([[1, 2], [4, 8]], np.float32)
    for axis, right in ((0, [5, 10]), (1, [3, 12]), (0, [5, 10])):
        assert model.run({"x": x, "axes": np.array([axis])})["y"].tolist() == right
    with pytest.raises(cotile.Unsupported, match="values of input 'axes'"):
        model.run({"x": x, "axes": client.alloc(1, "int64")})


def test_a_bad_index_or_divisor_fails_the_run_and_names_the_node(client):
    model = client.load(
        models.parse(
            """g (int64[2] index, int64[2] by) => (int64[2] y) {
                [look] found = Gather(table, index)
                [share] y = Div(found, by)
            }""",
            table=np.arange(0, 80, 10),
        )
    )

    def run(index, by):
        return model.run({"index": np.array(index), "by": np.array(by)})["y"].tolist()

    for index in (8, -9, 2**32):
        with pytest.raises(cotile.InvalidArgument, match=r"node 'look' \(Gather\) was given an index outside -8 to 7"):
            run([0, index], [1, 1])
    with pytest.raises(cotile.InvalidArgument, match=r"node 'share' \(Div\) was given a divisor of 0"):
        run([0, 1], [1, 0])
    assert run([7, -7], [-3, 2]) == [-23, 5]


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("g (float[n] x) => (int64[1,m] y) { [it] y = NonZero(x) }", "lacks that operator"),
        ("g (float[n] x) => (float[n] y) { [it] y = RandomNormalLike(x) }", "random numbers"),
        ("g (float[99] x, bool[99] on) => (float[m] y) { [it] y = Compress(x, on) }", "the values of 'on'"),
    ],
)
def test_what_cannot_be_lowered_is_refused_at_the_load_by_the_nodes_name(client, text, why):
    with pytest.raises(cotile.Unsupported, match=f"node 'it' .*{why}"):
        client.load(models.parse(text))


def test_values_that_no_sample_has_give_onnxruntimes_answers(client):
    edge_values.check(client, edge_values.REPLACED, atol=1e-30)


def test_a_maximum_keeps_a_nan_wherever_that_stands(client):
    """onnxruntime's depends on the place."""
    model = client.load(edge_values.model_of(["ReduceMax(x,last)", "MaxPool<kernel_shape=[1,4]>(image)"]))
    for result in model.run(edge_values.INPUTS).values():
        np.testing.assert_array_equal(result.ravel(), edge_values.INPUTS["x"].max(1))


@pytest.mark.slow
def test_a_seeded_sample_of_onnx_node_cases_is_right_or_refused(client):
    names = conformance.check(conformance.counted(all_devices.all_cases(), 5), client)
    assert not names["wrong"]
    assert names["right"]  # So few tell no share: `make sycl-models` holds that to 70%.


def test_under_lts_the_operands_of_a_comparison_keep_their_type_when_made_dense(lts_daemon):
    source = models.parse("g (float[4] x) => (float[3] y, int64[3] at) { y, at = TopK(x, k) }", k=[3])
    inputs = {"x": models.weights(4)}
    with lts_daemon.connect("sycl:cpu") as client:
        assert_right(client.load(source).run(inputs), source, inputs)


def test_under_lts_nothing_that_a_run_in_flight_uses_is_reused(lts_daemon):
    with lts_daemon.connect("sycl:cpu") as client:
        model, queue, shape = client.load(NET), client.queue(), (4, WIDTH)
        x, y, victim = (client.alloc(shape, "float32") for _ in range(3))
        x.write(rows(4))
        model.run({"x": x})  # The variant is there before the queue is held.
        with KernelRig(client).hold(queue):
            queue.run(model, {"x": x}, into={"y": victim})
            last = queue.run(model, {"x": x}, into={"y": y})
            del x, victim, model  # Collecting frees them without waiting.
            successors = [client.alloc(shape, "float32") for _ in range(4)]
        last.wait(30)
        assert_right({"y": y.read()}, NET, {"x": rows(4)})
        assert not any(successor.read().any() for successor in successors)


def test_under_lts_a_free_waits_for_runs_that_do_not_name_the_buffer(lts_daemon):
    with lts_daemon.connect("sycl:cpu") as client:
        model, queue = client.load(NET), client.queue(batched=True)
        x, y, unrelated = (client.alloc((4, WIDTH), "float32") for _ in range(3))
        model.run({"x": x})
        gathered = queue.run(model, {"x": x}, into={"y": y})  # Only a flush, or a drain, lets it go.
        client.queue().close()
        unrelated.free()
        until(gathered.done)
