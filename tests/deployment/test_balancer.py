"""Two daemons behind HAProxy, with the example's configuration."""

import os
import shutil
import signal
import socket
import subprocess
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from tritonclient.utils import InferenceServerException

from tests import models
from tests.daemon import until

HAPROXY = shutil.which("haproxy") or shutil.which("haproxy", path="/usr/sbin")


@pytest.mark.skipif(not HAPROXY, reason="haproxy is not installed")
@pytest.mark.slow
def test_no_request_fails_while_one_of_two_daemons_stops_and_comes_back(start):
    one, two = (start("--listen", "127.0.0.1:0", "--stop-notice", "3s") for _ in range(2))
    addresses = {}
    for amount, (key, daemon) in enumerate({"ONE": one, "TWO": two}.items(), 1):
        addresses[key] = f"127.0.0.1:{daemon.events('listening on TCP')[0]['port']}"
        with daemon.connect() as client:
            client.load(models.add(amount), "add")  # So each answer tells who gave it.
    answers, done = Counter(), threading.Event()

    def call(address):
        with triton.InferenceServerClient(address) as server:
            x = triton.InferInput("x", [1], "FP32").set_data_from_numpy(np.zeros(1, np.float32))
            while not done.wait(0.002):
                answers[server.infer("add", [x], client_timeout=60).as_numpy("y").item()] += 1

    def wait_for_more_from(amount):
        enough = answers[amount] + 20
        until(lambda: answers[amount] > enough or any(caller.done() for caller in callers))

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(4) as pool:
        command = [HAPROXY, "-db", "-f", Path(__file__).parents[2] / "examples/haproxy.cfg"]
        environment = os.environ | addresses | {"FRONT": f"fd@{listener.fileno()}"}
        proxy = subprocess.Popen(command, env=environment, pass_fds=[listener.fileno()], stderr=subprocess.PIPE)
        callers = [pool.submit(call, f"127.0.0.1:{listener.getsockname()[1]}") for _ in range(4)]
        try:
            wait_for_more_from(1)
            wait_for_more_from(2)
            assert one.stop(signal.SIGTERM) == 0
            wait_for_more_from(2)
            one.flags += ["--listen", addresses["ONE"]]
            one.start()
            wait_for_more_from(1)
        finally:
            done.set()
            errors = [caller.exception() for caller in callers]
            proxy.kill()
            said = proxy.communicate()[1]
    assert [str(error) for error in errors if error] == []
    assert b"one is DOWN, reason: Layer7 invalid response" in said, "the notice, not a closed port, must tell it"
    assert answers.keys() == {1, 2}


def test_during_its_notice_a_daemon_says_that_it_is_not_ready_and_serves_until_a_ctrl_c(start):
    daemon = start("--stop-notice", "10m")
    client = daemon.connect()
    client.load(models.add(), "add")
    client.load(models.COUNT, "count")
    daemon.process.terminate()
    with grpc.insecure_channel(daemon.address) as channel, triton.InferenceServerClient(daemon.address) as server:
        check = HealthCheckRequest(service="inference.GRPCInferenceService")
        until(lambda: HealthStub(channel).Check(check).status == HealthCheckResponse.NOT_SERVING)
        assert server.is_server_live() and not server.is_server_ready()
        x = triton.InferInput("x", [1], "FP32").set_data_from_numpy(np.zeros(1, np.float32))
        assert server.infer("add", [x]).as_numpy("y") == 1

        def interrupt():
            with client:
                until(lambda: client.status()["devices"][0]["usage"]["queued"])
            daemon.process.send_signal(signal.SIGINT)

        steps = triton.InferInput("steps", [], "INT64").set_data_from_numpy(np.array(models.FOREVER))
        threading.Thread(target=interrupt).start()
        with pytest.raises(InferenceServerException, match=r"UNAVAILABLE.*is stopping"):
            server.infer("count", [steps, x], client_timeout=60)
    assert daemon.process.wait(30) == 0
    assert len(daemon.events("a worker started")) == 1
