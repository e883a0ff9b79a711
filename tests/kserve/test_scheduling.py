"""Time-outs, priorities, replacements, lost workers and stops."""

import os
import queue
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest
import tritonclient.grpc as triton
from tritonclient.grpc import service_pb2 as pb
from tritonclient.utils import InferenceServerException

from cotile_proto.v1.service_pb2 import DrainRequest, Request
from tests import models
from tests.daemon import until
from tests.kserve.support import HTTP, Server, X, fetch, inputs, name, queued, raw_request


def test_a_time_out_stops_the_run_and_returns_its_credit(served, server):
    limits = [{"timeout": 50_000}] + [{"client_timeout": 0.05}] * (server.protocol == "grpc")
    for limit in limits * 5:
        with server.fails("DEADLINE_EXCEEDED", 504):
            server.infer("count", server.inputs(**models.count(models.FOREVER)), **limit)
    assert server.run("count", **models.count(3)) == 3
    until(lambda: not queued(served))


@pytest.mark.parametrize("kind", ["int64_param", "uint64_param"])
def test_a_high_priority_overtakes_a_low_one_and_its_wait_is_counted(served, grpc_server, stub, kind):
    def waited():
        return grpc_server.get_inference_statistics("add").model_stats[0].inference_stats.queue.ns

    before = waited()
    with served.connect() as client:
        client.policy(sync_each_submission=True)  # One at a time, so the order of the answers is the scheduler's.
        try:
            blocker = grpc_server.async_infer(
                "count", inputs(**models.count(models.FOREVER)), lambda result, error: None
            )
            until(lambda: queued(served) == 1)
            lows = []
            for steps in (50_000, models.FOREVER):  # The first may go ahead, and uses up the low share.
                low = pb.ModelInferRequest(model_name="count", parameters={"priority": {kind: 3}})
                low.inputs.add(name="steps", datatype="INT64", contents={"int64_contents": [steps]})
                low.inputs.add(name="x", datatype="FP32", shape=[1], contents={"fp32_contents": [0]})
                lows.append(stub.ModelInfer.future(low))
                until(lambda: queued(served) == 1 + len(lows))
            high = stub.ModelInfer.future(raw_request(parameters={"priority": {kind: 1}}))
            until(lambda: queued(served) == 4)
            blocker.cancel()
            assert high.result(30).raw_output_contents == [(X + 1).tobytes()]
            assert waited() > before
            lows[1].cancel()
            until(lambda: not queued(served))
        finally:
            client.policy(sync_each_submission=False)


def test_no_request_fails_while_the_model_is_replaced_and_the_worker_killed(served):
    name(served, moving=models.add(1))
    seen, done = {"grpc": [], "http": []}, threading.Event()

    def call(protocol):
        with Server(served, protocol) as own:
            while not done.is_set():
                seen[protocol].append(own.run("moving", x=X)[0])
                done.wait(0.005)

    with Server(served, "grpc") as server:
        with ThreadPoolExecutor() as pool:
            callers = [pool.submit(call, protocol) for protocol in ("grpc", "grpc", "http", "http")]
            try:
                until(lambda: all(seen.values()))
                name(served, moving=models.add(2))
                assert server.run("moving", x=X)[0] == 2
                os.kill(served.worker(), signal.SIGKILL)
                count = max(map(len, seen.values()))
                until(lambda: min(map(len, seen.values())) > count + 10)
            finally:
                done.set()
        assert [caller.result() for caller in callers] and set(seen["grpc"]) == set(seen["http"]) == {1, 2}
        with served.connect() as client:
            client.unload("moving")
        with server.fails("NOT_FOUND", 404):
            server.run("moving", x=X)
        name(served, moving=models.add(3))
        assert server.run("moving", x=X)[0] == 3


@pytest.mark.slow
def test_a_request_that_hangs_the_worker_fails_alone_an_idle_caller_is_forgotten_and_a_drain_refuses_newcomers(start):
    daemon = start(*HTTP, "--submission-timeout", "0.5", "--max-client-memory", "1MiB")
    name(daemon, count=models.COUNT)
    with triton.InferenceServerClient(daemon.address) as server, ThreadPoolExecutor() as pool:
        server.is_server_live()
        descriptors = psutil.Process(daemon.process.pid).num_fds()
        hanging = pool.submit(server.infer, "count", inputs(**models.count(models.FOREVER)))
        while not hanging.done():
            assert server.infer("count", inputs(**models.count(2))).as_numpy("y") == 2
            threading.Event().wait(0.05)
        with pytest.raises(InferenceServerException, match=r"ABORTED.*hung.*alone"):
            hanging.result()
        with pytest.raises(InferenceServerException, match=r"RESOURCE_EXHAUSTED.*max_client_memory"):
            server.infer("count", inputs(x=models.weights(1 << 19)))
        assert [client["transport"] for client in daemon.status()["clients"]] == ["inference"]
        until(lambda: not daemon.status()["clients"])
        until(lambda: psutil.Process(daemon.process.pid).num_fds() <= descriptors)
        assert server.infer("count", inputs(**models.count(2))).as_numpy("y") == 2

    with daemon.connect("cpu") as present, Server(daemon, "http") as early:
        early.run("count", **models.count(2))
        present._ask(Request(drain=DrainRequest()))
        assert early.run("count", **models.count(2)) == 2 and not early.is_server_ready()
        assert fetch(daemon, "/v2/health/live")[0] == 200
        with Server(daemon, "http") as late, late.fails("UNAVAILABLE", 503, "draining"):
            late.run("count", **models.count(2))


def test_a_stop_answers_what_is_in_flight_and_a_start_is_ready_only_with_its_models(start, tmp_path):
    (tmp_path / "count.onnx").write_bytes(models.COUNT)
    daemon = start(*HTTP, "--models", f"count={tmp_path / 'count.onnx'},broken={tmp_path / 'missing.onnx'}")
    answers = queue.SimpleQueue()

    def over_http():
        with Server(daemon, "http") as own:
            answers.put(own.run("count", **models.count(6)).item())

    with triton.InferenceServerClient(daemon.address) as server, ThreadPoolExecutor() as pool:
        until(server.is_server_ready)
        index = server.get_model_repository_index().models
        assert [(model.name, model.state) for model in index] == [("broken", "UNAVAILABLE"), ("count", "READY")]
        server.infer("count", inputs(**models.count(1)))
        os.kill(worker := daemon.worker(), signal.SIGSTOP)  # So that the requests are surely in flight.
        server.start_stream(lambda result, error: answers.put(error or result.as_numpy("y").item()))
        server.async_stream_infer("count", inputs(**models.count(5)))
        server.async_infer("count", inputs(**models.count(5)), lambda result, error: answers.put(error or 5))
        pool.submit(over_http)
        until(lambda: len(daemon.status()["clients"]) == 2)
        with pytest.raises(InferenceServerException, match="DEADLINE_EXCEEDED"):
            server.infer("count", inputs(**models.count(1)), timeout=200_000)
        daemon.process.terminate()
        until(lambda: daemon.events("stopping"))
        until(lambda: fetch(daemon, "/v2/models/count/infer", {}) == (503, {"error": "the daemon is stopping"}))
        assert fetch(daemon, "/v2/health/ready") == (400, {"ready": False})
        with suppress(ProcessLookupError):  # The watchdog may have replaced it.
            os.kill(worker, signal.SIGCONT)
        got = sorted(str(answers.get(timeout=30)) for _ in range(4))
        assert got == ["5", "5.0", "6.0", "[StatusCode.UNAVAILABLE] the daemon is stopping"]
    assert daemon.process.wait(30) == 0
