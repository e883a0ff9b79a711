"""Dynamic shapes: prediction, outputs that stay on the device, views and bounds."""

import grpc
import numpy as np
import psutil
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cotile
from cotile_proto.v1.service_pb2 import Shapes, ShapesRequest
from tests import models
from tests.daemon import until
from tests.tile.rigs import ADD, memory, on

GROW = models.parse(
    """g (float[batch,past] state, float[batch,1] x) => (float[batch,total] next, float[batch,1] y) {
        next = Concat <axis = 1> (state, x)
        y = ReduceSum(next, last)
    }""",
    last=np.array([1]),
)
NONZERO = models.parse("g (float[n] x) => (int64[1,found] y) { y = NonZero(x) }")
FLIP = models.parse("g (float[a,b] x) => (float[b,a] y, float[a,b] z) { y = Transpose(x) z = Neg(x) }")
devices = pytest.mark.parametrize("device", [on("ort:cpu"), on("openvino:cpu")])


@pytest.fixture
def device():
    return "ort:cpu"


@pytest.fixture
def client(daemon_with, device, transport):
    with daemon_with().connect(device, transport) as connected:
        yield connected


def upload(client, array):
    buffer = client.alloc(array.shape, array.dtype)
    buffer.write(array)
    return buffer


def test_output_shapes_are_known_before_a_run(client):
    model = client.load(GROW)
    assert model.output_shapes({"state": (3, 7), "x": (3, 1)}) == {"next": (3, 8), "y": (3, 1)}
    assert client.load(NONZERO).output_shapes({"x": (5,)}) == {"y": (1, None)}
    with pytest.raises(cotile.InvalidArgument, match="missing: 'x'"):
        model.output_shapes({"state": (3, 7)})


def test_the_rpc_predicts_shapes_for_a_caller_without_the_sdk(daemon_with):
    daemon = daemon_with()
    with daemon.connect() as client, grpc.insecure_channel(daemon.address) as channel:
        call = channel.unary_unary("/cotile.v1.Cotile/OutputShapes", ShapesRequest.SerializeToString, Shapes.FromString)

        def ask(name, **shapes):
            inputs = {"shapes": {name: {"dims": dims} for name, dims in shapes.items()}}
            return {name: shape.dims for name, shape in call(ShapesRequest(name=name, inputs=inputs)).shapes.items()}

        client.load(GROW, "grow", bounds={"batch": (1, 4)})
        client.load(NONZERO, "nonzero")
        assert ask("grow", state=[3, 7], x=[3, 1]) == {"next": [3, 8], "y": [3, 1]}
        assert ask("nonzero", x=[5]) == {"y": [1, -1]}
        with pytest.raises(grpc.RpcError, match="upper bound of 4"):
            ask("grow", state=[5, 7], x=[5, 1])
        client.unload("grow")
        client.unload("nonzero")


@devices
def test_a_shape_that_depends_on_the_data_is_right_wherever_the_output_goes(client):
    model, queue, room = client.load(NONZERO), client.queue(), client.alloc(4, "int64")
    for x in ([0, 1, 0, 1, 1], [1, 0, 0, 0, 0], [0] * 5, [1, 1, 1, 0, 1]):
        expected = np.array(np.nonzero(x))
        assert_array_equal(model.run({"x": x})["y"], expected, strict=True)
        assert_array_equal(model.run({"x": x}, keep=["y"])["y"].read(), expected, strict=True)
        assert_array_equal(queue.run(model, {"x": x}, {"y": room}).result()["y"].read(), expected, strict=True)
    with pytest.raises(cotile.InvalidArgument, match="needs 40 bytes"):
        queue.run(model, {"x": [1] * 5}, {"y": room}).wait()


def test_a_wrongly_declared_shape_is_not_believed(client):
    model = client.load(models.parse("g (float[n] x) => (float[n] y) { y = Concat <axis = 0> (x, x) }"))
    assert model.output_shapes({"x": (2,)}) == {"y": (4,)}
    for x in ([1, 2], [1, 2], [3]):
        assert model.run({"x": x})["y"].tolist() == x + x


@devices
def test_a_small_buffer_is_refused_at_once_and_a_large_one_reports_the_real_shape(client):
    model, queue, room = client.load(models.matmul()), client.queue(), upload(client, np.full((4, 16), -1, np.float32))
    with pytest.raises(cotile.InvalidArgument, match=r"too small: shape \[5, 16\] needs 320 bytes"):
        queue.run(model, {"x": models.weights(5, 16)}, {"y": room})
    with pytest.raises(cotile.InvalidArgument, match="which is float32"):
        queue.run(model, {"x": models.weights(1, 16)}, {"y": client.alloc(16, "int32")})
    event = queue.run(model, {"x": (x := models.weights(3, 16))}, {"y": room})
    assert event.shapes == {"y": (3, 16)}
    assert_allclose(event.result()["y"].read(), models.matmul_of(x), atol=1e-5)
    assert (room[3].read() == -1).all()


@devices
def test_different_shapes_are_in_flight_together_and_arrays_are_copied_at_submission(client):
    model, queues, runs = client.load(ADD), [client.queue(in_order, batched=True) for in_order in (True, False)], []
    for size in (3, 300_000, 1, 3, 20_000, 0):
        for index, queue in enumerate(queues):
            x = np.full(size, index, np.float32)
            runs.append((queue.run(model, {"x": x}), x + 1))
            x[:] = -5
    for event, expected in runs:
        assert_array_equal(event.result()["y"], expected, strict=True)


@devices
@pytest.mark.parametrize("transport", ["direct"])
def test_strided_views_work_as_inputs_and_outputs(client):
    model, queue, array = client.load(FLIP), client.queue(), models.weights(4, 6)
    x, out = upload(client, array), client.alloc((2, 4, 6))
    for index in (np.s_[::2, 1:4], np.s_[::-1, ::-2], np.s_[1:3], np.s_[:, 2:3]):
        out.write(expected := np.zeros(out.shape, np.float32))
        queue.run(model, {"x": x[index]}, {"y": out[0][index].T, "z": out[1][index]})
        expected[0][index], expected[1][index] = array[index], -array[index]
        assert_array_equal(out.read(), expected)
    assert_array_equal(model.run({"x": x.view((3, 6), (0, 1), 6)})["z"], -np.tile(array[1], (3, 1)))
    with pytest.raises(cotile.InvalidArgument, match="must be equal"):
        queue.run(model, {"x": x[:2, :2]}, {"z": out[0, :, :3]})
    with pytest.raises(cotile.InvalidArgument, match="may overlap"):
        queue.run(model, {"x": x}, {"z": out.view((4, 6), (0, 1))}).wait()


@devices
def test_an_output_may_overlap_an_input_but_not_another_output(client):
    model, queue, array = client.load(FLIP), client.queue(), models.weights(40, 60)
    x = upload(client, array)
    results = queue.run(model, {"x": x}, {"y": x}).result()
    assert_array_equal(results["y"].read(), array.T)
    assert_array_equal(results["z"], -array)
    with pytest.raises(cotile.InvalidArgument, match="'y' and 'z' overlap"):
        queue.run(model, {"x": array[:2]}, {"y": x[:2], "z": x[1:3]}).wait()


@devices
def test_a_recurrent_state_stays_on_the_device_and_old_ones_are_collected(client):
    model, state = client.load(GROW), np.zeros((2, 0), np.float32)
    for step in range(1, 41):
        results = model.run({"state": state, "x": [[step], [1]]}, keep=["next"])
        state = results["next"]
        assert isinstance(state, cotile.Buffer)
        assert (state.shape, results["y"].tolist()) == ((2, step), [[step * (step + 1) / 2], [step]])
    assert state[0].read().tolist() == list(range(1, 41))
    until(lambda: memory(client) == state.nbytes)


def test_a_kept_output_that_nobody_asks_for_is_freed(client):
    model, queue, witness = client.load(ADD), client.queue(), client.alloc(1)
    event = queue.run(model, {"x": [1, 2]}, keep=["y"])
    until(lambda: memory(client) == witness.nbytes + 8)
    del event
    until(lambda: memory(client) == witness.nbytes)


def test_what_a_failed_run_was_to_fill_cannot_be_read_until_it_is_filled_again(client):
    lookup, add, queue, rows = client.load(models.LOOKUP), client.load(ADD), client.queue(), client.alloc((3, 2))
    for row, index in enumerate(([1, 2], [1, 99], [3, 4])):
        queue.run(lookup, {"index": index}, {"y": rows[row]})
    for use in (rows.read, queue.run(add, {"x": rows[1]}).wait, lambda: add.run({"x": rows[1]})):
        with pytest.raises(cotile.DependencyFailed, match="was to fill"):
            use()
    assert rows[2].read().tolist() == [30, 40]
    queue.run(lookup, {"index": [0, 7]}, {"y": rows[1]})
    assert add.run({"x": rows[1]})["y"].tolist() == [1, 71]


@devices
def test_shapes_are_checked_against_the_signature_and_the_upper_bounds(client):
    model = client.load(GROW, bounds={"batch": (2, 4)})

    def run(state, x):
        return model.run({"state": np.ones(state, np.float32), "x": np.ones(x, np.float32)})["y"]

    assert run((1, 3), (1, 1)).tolist() == [[4]]  # Below the lower bound.
    assert run((4, 1), (4, 1)).tolist() == [[2]] * 4
    for state, x, words in [
        ((5, 3), (5, 1), "'batch' of input 'state' is 5, above its upper bound of 4"),
        ((2, 3), (2, 2), "axis 1 must be 1"),
        ((2,), (2, 1), "expected rank 2"),
    ]:
        with pytest.raises(cotile.InvalidArgument, match=words):
            run(state, x)
    with pytest.raises(cotile.InvalidArgument, match="'rows'"):
        client.load(GROW, bounds={"rows": (1, 4)})


def test_memory_levels_off_however_many_shapes_come(daemon_with):
    daemon = daemon_with()
    with daemon.connect() as client:
        # Integers are copied out of the client's reach, so each shape has scratch arrays.
        model = client.load(models.parse("g (int64[n] x) => (int64[n] y) { a = Neg(x) b = Abs(a) y = Add(a, b) }"))
        worker = psutil.Process(daemon.worker())

        def private_after(sizes):
            for size in sizes:
                assert model.run({"x": np.ones(size, np.int64)})["y"].shape == (size,)
            info = worker.memory_info()
            return info.rss - info.shared

        before = private_after(range(2500, 2000, -1))
        assert private_after(range(2000, 0, -1)) - before < 2 << 20
        assert private_after(range(200_000, 200_064)) - before < 64 << 20  # 64 plans' scratch is 195 MiB.
