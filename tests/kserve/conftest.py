"""One daemon for the tests that leave it as it was."""

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
from tritonclient.grpc.service_pb2_grpc import GRPCInferenceServiceStub

from tests import models
from tests.conftest import internal_errors
from tests.daemon import Daemon
from tests.kserve.support import HTTP, TYPED, Server, identities, name


@pytest.fixture(scope="session")
def served():
    with Daemon(*HTTP, "--max-client-queued", 4, "--max-message", "8MiB") as daemon:
        name(
            daemon,
            add=models.add(),
            count=models.COUNT,
            lookup=models.LOOKUP,
            typed=identities(TYPED),
            halves=identities(["float16", "bfloat16"]),
            several=models.parse(
                "g (float[n] x, float[1] w) => (float[n] sum, float[n] minus, seq(float[n]) items) "
                "{ sum = Add(x, w) minus = Neg(x) items = SequenceConstruct(x) }",
                w=np.ones(1, np.float32),
            ),
            grow=models.parse("g (float[1] x, int64[1] n) => (float[m] y) { y = Expand(x, n) }"),
        )
        yield daemon
        assert daemon.stop() == 0
        assert not internal_errors(daemon)


@pytest.fixture(params=["grpc", "http"])
def server(served, request):
    with Server(served, request.param) as client:
        yield client


@pytest.fixture
def grpc_server(served):
    with triton.InferenceServerClient(served.address) as client:
        yield client


@pytest.fixture
def stub(served):
    with grpc.insecure_channel(served.address) as channel:
        yield GRPCInferenceServiceStub(channel)
