"""What only gRPC has: typed contents, deadlines and streams."""

import asyncio
import queue
from pathlib import Path

import grpc
import pytest
import tritonclient.grpc.aio
import tritonclient.http
from tritonclient.grpc import service_pb2 as pb
from tritonclient.grpc.service_pb2_grpc import GRPCInferenceServiceStub

from tests import models
from tests.daemon import until
from tests.kserve.support import X, inputs, queued

Code = grpc.StatusCode


def typed(datatype, **contents):
    return {
        "raw_input_contents": [],
        "inputs": [{"name": "x", "datatype": datatype, "shape": [1], "contents": contents}],
    }


def tensor(**fields):
    return {"inputs": [{"name": "x", "datatype": "FP32", "shape": [3]} | fields]}


@pytest.mark.parametrize(
    ("change", "code", "words"),
    [
        ({"model_name": "missing"}, Code.NOT_FOUND, "the names are 'add'"),
        ({"model_version": "2"}, Code.NOT_FOUND, "only version '1'"),
        (tensor(name="z"), Code.INVALID_ARGUMENT, "'x'"),
        (tensor(name="漢" * 5000), Code.INVALID_ARGUMENT, ""),
        (tensor(datatype="FLOAT"), Code.INVALID_ARGUMENT, "'FP32'"),
        (tensor(datatype="INT32"), Code.INVALID_ARGUMENT, "float"),
        (tensor(datatype="BYTES"), Code.INVALID_ARGUMENT, "do not hold"),
        (tensor(shape=[4]), Code.INVALID_ARGUMENT, "expected 16"),
        (tensor(shape=[-3]), Code.INVALID_ARGUMENT, "negative"),
        (tensor(shape=[2**62, 4]), Code.INVALID_ARGUMENT, "overflows"),
        (tensor(contents={"fp32_contents": [1]}), Code.INVALID_ARGUMENT, "only one"),
        ({"raw_input_contents": [b"", b""]}, Code.INVALID_ARGUMENT, "one for each input"),
        ({"raw_input_contents": [], "inputs": []}, Code.INVALID_ARGUMENT, "'x'"),
        (typed("FP32", int_contents=[1]), Code.INVALID_ARGUMENT, "expected fp32_contents"),
        (typed("FP16", fp32_contents=[1]), Code.INVALID_ARGUMENT, "expected raw_input_contents"),
        (typed("INT8", int_contents=[128]), Code.INVALID_ARGUMENT, "range"),
        (typed("INT8", int_contents=[128] * 50_000), Code.INVALID_ARGUMENT, "range"),
        ({"id": "i" * 600_000}, Code.RESOURCE_EXHAUSTED, "apart from its tensors' data"),
        ({"outputs": [{"name": "z"}]}, Code.INVALID_ARGUMENT, "'y'"),
        ({"parameters": {"priority": {"int64_param": -1}}}, Code.INVALID_ARGUMENT, "priority"),
        ({"parameters": {"timeout": {"string_param": "1s"}}}, Code.INVALID_ARGUMENT, "timeout"),
        ({"parameters": {"sequence_id": {"int64_param": 7}}}, Code.UNIMPLEMENTED, "sequences"),
        (tensor(parameters={"shared_memory_region": {"string_param": "r"}}), Code.UNIMPLEMENTED, "SDK"),
        ({"outputs": [{"name": "y", "parameters": {"classification": {}}}]}, Code.UNIMPLEMENTED, "TopK"),
    ],
)
def test_a_bad_request_is_told_what_was_expected(stub, change, code, words):
    good = {"model_name": "add", "raw_input_contents": [X.tobytes()]} | tensor()
    with pytest.raises(grpc.RpcError) as caught:
        stub.ModelInfer(pb.ModelInferRequest(**good | change))
    assert caught.value.code() == code
    assert words in caught.value.details()


@pytest.mark.parametrize("size", [10, 100_000])
def test_a_message_that_is_cut_short_is_refused(served, size):
    message = pb.ModelInferRequest(model_name="add", raw_input_contents=[bytes(size)]).SerializeToString()
    with grpc.insecure_channel(served.address) as channel, pytest.raises(grpc.RpcError) as caught:
        channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")(message[:-1])
    assert (caught.value.code(), caught.value.details()) == (Code.INVALID_ARGUMENT, "that was no ModelInferRequest")


def test_asyncio_callers_past_the_credits_wait_their_turn(served):
    async def main():
        async with tritonclient.grpc.aio.InferenceServerClient(served.address) as client:
            results = await asyncio.gather(*(client.infer("add", inputs(x=X + n)) for n in range(100)))

            async def requests():
                for n in range(5):
                    yield {"model_name": "add", "inputs": inputs(x=X + n)}

            results += [result async for result, _ in client.stream_infer(requests())]
        return [result.as_numpy("y")[0] for result in results]

    assert asyncio.run(main()) == [*range(1, 101), *range(1, 6)]


def test_a_stream_answers_in_order_and_outlives_a_bad_request(grpc_server):
    answers = queue.SimpleQueue()
    grpc_server.start_stream(lambda result, error: answers.put(error or result))
    grpc_server.async_stream_infer("count", inputs(**models.count(20_000)), request_id="slow")
    grpc_server.async_stream_infer("missing", inputs(x=X))
    for n in range(100):
        grpc_server.async_stream_infer("add", inputs(x=X + n), request_id=str(n))
    assert answers.get(timeout=30).get_response().id == "slow"
    assert "no model named 'missing'" in str(answers.get(timeout=30))
    assert [answers.get(timeout=30).as_numpy("y")[0] for _ in range(100)] == list(range(1, 101))
    grpc_server.stop_stream()


def test_cancelling_a_stream_cancels_its_runs(served, grpc_server):
    grpc_server.start_stream(lambda result, error: None)
    for _ in range(6):
        grpc_server.async_stream_infer("count", inputs(**models.count(models.FOREVER)))
    until(lambda: queued(served) == 4)
    grpc_server.stop_stream(cancel_requests=True)
    until(lambda: not queued(served))


def test_a_stream_that_is_never_read_holds_up_nobody(served, grpc_server):
    request = pb.ModelInferRequest(model_name="grow")
    request.inputs.add(name="x", datatype="FP32", shape=[1], contents={"fp32_contents": [1]})
    request.inputs.add(name="n", datatype="INT64", shape=[1], contents={"int64_contents": [250_000]})

    def answered():
        return grpc_server.get_inference_statistics("grow").model_stats[0].inference_count

    before = answered()
    with grpc.insecure_channel(served.address, [("grpc.use_local_subchannel_pool", 1)]) as channel:
        stream = GRPCInferenceServiceStub(channel).ModelStreamInfer(iter([request] * 500))
        until(lambda: answered() >= before + 32)
        for _ in range(50):
            assert grpc_server.infer("add", inputs(x=X)).as_numpy("y")[0] == 1
        assert answered() < before + 100
        stream.cancel()


def test_the_example_runs(served):
    result = served.python(Path(__file__).parents[2] / "examples/triton_client.py", served.address, "add")
    assert result.stdout.splitlines() == ["y (1,) [2.]", "streamed: request-0 request-1 request-2"], result.stderr
