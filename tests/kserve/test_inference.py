"""Inputs and outputs, on both protocols."""

import itertools

import ml_dtypes
import numpy as np
import pytest
import tritonclient.grpc as triton
from tritonclient.grpc import service_pb2 as pb
from tritonclient.utils import np_to_triton_dtype

from cotile_proto.tensors import dtypes
from tests import models
from tests.daemon import until
from tests.kserve.support import TYPED, Server, X


@pytest.mark.parametrize("size", [0, 3, 20_000, 1_500_000])
def test_an_answer_is_the_sdks_and_echoes_the_id(served, server, size):
    x = models.weights(size)
    result = server.infer("add", server.inputs(x=x), request_id="mine")
    with served.connect() as client:
        np.testing.assert_array_equal(result.as_numpy("y"), client.model("add").run({"x": x})["y"], strict=True)
    response = result.get_response(**{"as_json": True} if server.protocol == "grpc" else {})
    assert (response["id"], response["model_name"], response["model_version"]) == ("mine", "add", "1")


@pytest.mark.parametrize("repeats", [1, 3001])
@pytest.mark.parametrize("form", ["grpc raw", "grpc typed", "http binary", "http json"])
def test_every_type_comes_back_as_it_went(served, stub, form, repeats):
    arrays = {kind: np.array(values * repeats, dtypes.BY_NAME[kind].numpy) for kind, (_, values) in TYPED.items()}
    if form == "grpc typed":
        request = pb.ModelInferRequest(model_name="typed")
        for kind, (field, values) in TYPED.items():
            datatype = np_to_triton_dtype(arrays[kind].dtype)
            request.inputs.add(
                name=f"x_{kind}", datatype=datatype, shape=[2 * repeats], contents={field: values * repeats}
            )
        result = triton.InferResult(stub.ModelInfer(request))
    else:
        with Server(served, form[:4]) as server:
            given, wanted = server.inputs(**{f"x_{kind}": array for kind, array in arrays.items()}), None
            if form == "http json":
                for tensor, array in zip(given, arrays.values(), strict=True):
                    tensor.set_data_from_numpy(array, binary_data=False)
                wanted = [server.output(f"y_{kind}", binary_data=False) for kind in arrays]
                arrays["string"] = np.array([element.decode() for element in arrays["string"]], object)
            result = server.infer("typed", given, outputs=wanted)
    for kind, array in arrays.items():
        np.testing.assert_array_equal(result.as_numpy(f"y_{kind}"), array, strict=True)


def test_repeated_shapes_use_shared_memory_and_never_give_an_earlier_answer(served, server):
    def shared():
        server.infer("add", server.inputs(x=X))
        return served.status()["memory"]["shared_bytes"]

    until(shared)
    for n in range(60):  # The outputs lie on both sides of the room that a lane has for them.
        size = (0, 3, 16_384, 16_385, 300_000)[n % 5]
        y = server.infer("grow", server.inputs(x=np.float32([n]), n=np.array([size]))).as_numpy("y")
        np.testing.assert_array_equal(y, np.full(size, n, np.float32), strict=True)
        np.testing.assert_array_equal(server.infer("add", server.inputs(x=X + n)).as_numpy("y"), X + n + 1)


def test_large_tensors_get_arenas_of_their_size(served, server):
    def shared(n):
        x = models.weights(600_000) + n
        result = server.infer("several", server.inputs(w=np.float32([n]), x=x), outputs=[server.output("sum")])
        np.testing.assert_array_equal(result.as_numpy("sum"), x + n, strict=True)
        return served.status()["memory"]["shared_bytes"]

    counter = itertools.count()
    until(lambda: shared(next(counter)) >= 4_800_000)
    assert max(shared(next(counter)) for _ in range(5)) <= 16 << 20


def test_half_precision_is_bit_exact(server):
    arrays = {"float16": X.astype(np.float16), "bfloat16": X.astype(ml_dtypes.bfloat16)}
    result = server.infer("halves", server.inputs(**{f"x_{kind}": array for kind, array in arrays.items()}))
    for kind, array in arrays.items():
        np.testing.assert_array_equal(result.as_numpy(f"y_{kind}"), array, strict=True)


def test_only_the_requested_outputs_come_and_in_their_order(server):
    wanted = [server.output(key) for key in ("minus", "sum")]
    result = server.infer("several", server.inputs(x=X, w=np.float32([5])), outputs=wanted)
    response = result.get_response(**{"as_json": True} if server.protocol == "grpc" else {})
    assert [output["name"] for output in response["outputs"]] == ["minus", "sum"]
    assert result.as_numpy("sum").tolist() == [5, 6, 7]
    with server.fails("UNIMPLEMENTED", 501, "'items'.*SDK"):
        server.run("several", x=X)


def test_messages_past_max_message_are_refused(server):
    with server.fails("RESOURCE_EXHAUSTED", 413, "max_message"):
        server.run("grow", x=X[:1], n=np.array([3 << 20]))
    with server.fails("RESOURCE_EXHAUSTED", 413):
        server.run("add", x=np.zeros(3 << 20, np.float32))
