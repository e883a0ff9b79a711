"""cotile's gRPC service as a client in another language sees it: no SDK, only the messages."""

import itertools
import queue
import random
import socket
from contextlib import suppress

import grpc
import numpy as np
import psutil
import pytest
from google.protobuf import descriptor_pool
from google.protobuf.message_factory import GetMessageClass
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from cotile_proto import blobs
from cotile_proto.v1 import service_pb2 as pb
from tests import models
from tests.conftest import internal_errors
from tests.daemon import Daemon, until

Code = grpc.StatusCode
SERVICE = pb.DESCRIPTOR.services_by_name["Cotile"]
X = np.arange(3, dtype=np.float32)


@pytest.fixture(scope="module")
def served():
    with Daemon("--max-message", "4MiB", "--max-user-memory", "64MiB") as daemon:
        with daemon.connect() as client:
            client.load(models.add(), "add")
        yield daemon
        assert daemon.stop() == 0
        assert not internal_errors(daemon)


@pytest.fixture
def channel(served):
    with grpc.insecure_channel(served.address, [("grpc.use_local_subchannel_pool", 1)]) as opened:
        yield opened


def call(channel, name, client="", /, **fields):
    """A streaming call gives its last reply."""
    method = SERVICE.methods_by_name[name]
    kind = channel.unary_stream if method.server_streaming else channel.unary_unary
    stub = kind(f"/{SERVICE.full_name}/{name}", None, GetMessageClass(method.output_type).FromString)
    message = GetMessageClass(method.input_type)(**fields).SerializeToString()
    result = stub(message, metadata=[("cotile-client", client)] if client else [], timeout=60)
    return list(result)[-1] if method.server_streaming else result


class Attached:
    def __init__(self, channel):
        self.outbox, self.ids = queue.SimpleQueue(), itertools.count(1)
        self.stream = channel.stream_stream("/cotile.v1.Cotile/Attach", None, pb.Reply.FromString)(
            iter(self.outbox.get, None)
        )
        self.key = self.ask(hello={"protocol": 1, "name": "plain"}).welcome.key

    def ask(self, **operation):
        self.outbox.put(pb.Request(id=next(self.ids), **operation).SerializeToString())
        return next(reply for reply in self.stream if not reply.HasField("progress"))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stream.cancel()
        self.outbox.put(None)


def run_of(handle, x):
    return {"model": handle, "inputs": [{"name": "x", "tensor": {"dtype": 1, "shape": x.shape, "raw": x.tobytes()}}]}


def assert_unharmed(daemon):
    with daemon.connect(transport="grpc") as client:
        assert client.model("add").run({"x": X})["y"].tolist() == [1, 2, 3]
    until(lambda: not daemon.status()["clients"])


def test_reflection_describes_every_service(channel):
    database = ProtoReflectionDescriptorDatabase(channel)
    pool = descriptor_pool.DescriptorPool(database)
    calls = {name: list(pool.FindServiceByName(name).methods_by_name) for name in database.get_services()}
    assert "Attach" in calls["cotile.v1.Cotile"] and "ModelInfer" in calls["inference.GRPCInferenceService"]
    assert "Check" in calls["grpc.health.v1.Health"]


def test_single_calls_load_compile_and_manage(served, channel):
    assert call(channel, "GetStatus").pid == served.process.pid
    model = models.add(5)
    source = {"main": (blob := blobs.of_bytes(model))}
    assert call(channel, "Load", source=source, name="five").need.digests == [blob.digest]
    call(channel, "Upload", blob=blob, data=model)
    assert call(channel, "Load", source=source, name="five").loaded.device == "ort:cpu"
    shapes = call(channel, "OutputShapes", name="five", inputs={"shapes": {"x": {"dims": [7]}}})
    assert shapes.shapes["y"].dims == [7]
    with Attached(channel) as client:
        compiled = call(channel, "Compile", client.key, units=[{"source": source}]).compiled
        data = call(channel, "Fetch", client.key, key=compiled.key, name=compiled.record.main).data
        assert blobs.of_bytes(data) == compiled.record.files[compiled.record.main]
    assert call(channel, "ManageCache").entries
    assert call(channel, "SetPolicy", sync_each_submission=True).sync_each_submission
    assert not call(channel, "SetPolicy", sync_each_submission=False).sync_each_submission
    call(channel, "Unload", name="five")
    for key, code in (("", Code.NOT_FOUND), ("unknown", Code.PERMISSION_DENIED)):
        with pytest.raises(grpc.RpcError) as caught:
            call(channel, "Unload", key, name="five")
        assert caught.value.code() == code
    assert_unharmed(served)


def test_the_devices_are_listed(daemon):
    with grpc.insecure_channel(daemon.address) as channel:
        assert "ort:cpu" in [device.name for device in call(channel, "ListDevices").devices]


def test_a_model_runs_over_attach(channel):
    with Attached(channel) as client:
        assert client.ask(open_tile={}).tile.device.name == "ort:cpu"
        handle = client.ask(load={"name": "add"}).loaded.handle
        assert client.ask(run=run_of(handle, X)).outputs.values[0].tensor.raw == (X + 1).tobytes()


def test_garbage_harms_only_its_sender(served, channel):
    noise = random.Random(0)
    singles = [f"/cotile.v1.Cotile/{name}" for name in ("GetStatus", "Upload", "Fetch", "OutputShapes")]
    for path in (*singles, *(f"/inference.GRPCInferenceService/Model{name}" for name in ("Infer", "Config"))):
        for message, code in ((b"\xff\xff", Code.INVALID_ARGUMENT), (bytes(5 << 20), Code.RESOURCE_EXHAUSTED)):
            with pytest.raises(grpc.RpcError) as caught:
                channel.unary_unary(path)(message)
            assert caught.value.code() == code
    valid = pb.Request(id=5, run=run_of(1, X)).SerializeToString()
    for _ in range(30):
        with Attached(channel) as client:
            client.ask(open_tile={})
            damaged = bytearray(valid)
            damaged[noise.randrange(3, len(valid))] = noise.randrange(256)
            for message in (bytes(damaged), b"\xff\xff"):
                client.outbox.put(message)
            assert "no Request" in list(client.stream)[-1].failure.message
    for preface in (b"", b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"):
        with socket.socket(socket.AF_UNIX) as raw, suppress(ConnectionError):
            raw.connect(str(served.socket))
            raw.sendall(preface + noise.randbytes(4096))
    assert_unharmed(served)


def test_unfinished_payloads_count_against_their_users_memory(served, channel):
    piece = pb.Request(id=9, chunk={"data": bytes(2 << 20)}).SerializeToString()

    def gather(client):
        for _ in range(20):
            client.outbox.put(piece)
        return client.ask(status={})

    with Attached(channel) as first, Attached(channel) as second:
        assert gather(first).HasField("status")
        assert "max_user_memory" in gather(second).failure.message
    assert_unharmed(served)
    with Attached(channel) as third:
        assert gather(third).HasField("status")


def test_a_client_that_never_reads_is_held_back_and_costs_the_front_little(served, channel):
    front, x = psutil.Process(served.process.pid), models.weights(250_000)
    memory, descriptors = front.memory_info().rss, front.num_fds()
    with Attached(channel) as client:
        client.ask(open_tile={})
        run = pb.Request(run=run_of(client.ask(load={"name": "add"}).loaded.handle, x[:25_000]))
        for number in itertools.islice(client.ids, 1500):
            client.outbox.put(pb.Request(id=number).SerializeToString() + run.SerializeToString())

        def answered():
            return next(c["usage"]["requests"] for c in served.status()["clients"] if c["name"] == "plain")

        until(lambda: answered() > 200)
        with served.connect(transport="grpc") as other:
            model = other.model("add")
            for _ in range(20):
                np.testing.assert_array_equal(model.run({"x": x})["y"], x + 1)
        assert answered() < 1500 and front.memory_info().rss < memory + (80 << 20)
    assert_unharmed(served)
    until(lambda: front.num_fds() <= descriptors + 1)


def test_health_turns_at_a_stop_which_a_watcher_does_not_hold_up(start):
    daemon = start()
    with grpc.insecure_channel(daemon.address) as channel:
        for service in ("", "cotile.v1.Cotile", "inference.GRPCInferenceService"):
            assert HealthStub(channel).Check(HealthCheckRequest(service=service)).status == HealthCheckResponse.SERVING
        with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
            HealthStub(channel).Check(HealthCheckRequest(service="another"))
        watch, leaver = (HealthStub(channel).Watch(HealthCheckRequest()) for _ in range(2))
        assert next(watch).status == next(leaver).status == HealthCheckResponse.SERVING
        leaver.cancel()
        call(channel, "Stop")
        assert next(watch).status == HealthCheckResponse.NOT_SERVING
        assert daemon.process.wait(30) == 0
