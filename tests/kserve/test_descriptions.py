"""Metadata, readiness and statistics, on both protocols."""

import subprocess
import sys
from collections import Counter

from google.protobuf import descriptor_pb2, descriptor_pool
from tritonclient.grpc import service_pb2 as pb

from tests import models
from tests.kserve.support import X


def test_every_call_field_and_enum_of_our_proto_is_tritons():
    code = "import sys, cotile_proto.v1.inference_pb2 as m; sys.stdout.buffer.write(m.DESCRIPTOR.serialized_pb)"
    file = descriptor_pb2.FileDescriptorProto.FromString(subprocess.check_output([sys.executable, "-c", code]))
    (private := descriptor_pool.DescriptorPool()).Add(file)
    ours, theirs = private.FindFileByName(file.name), pb.DESCRIPTOR.pool

    def facts(field):
        kinds = (field.message_type, field.enum_type, field.containing_oneof)
        return field.number, field.type, field.is_repeated, [kind and kind.full_name for kind in kinds]

    messages = list(ours.message_types_by_name.values())
    for message in messages:
        messages.extend(message.nested_types)
        for field in message.fields:
            assert facts(field) == facts(theirs.FindFieldByName(field.full_name))
    for method in ours.services_by_name["GRPCInferenceService"].methods:
        pair = (method, theirs.FindMethodByName(method.full_name))
        assert len({(m.input_type.name, m.output_type.name, m.client_streaming, m.server_streaming) for m in pair}) == 1
    pair = (pool.FindEnumTypeByName("inference.DataType") for pool in (private, theirs))
    assert len({tuple((value.name, value.number) for value in enum.values) for enum in pair}) == 1


def test_the_server_and_its_models_describe_themselves(server):
    def ports(model, kind):
        found = server.get_model_metadata(model)[kind]
        return [(port["name"], port["datatype"], list(map(int, port.get("shape", [])))) for port in found]

    assert server.is_server_live() and server.is_server_ready()
    assert server.get_server_metadata()["name"] == "cotile"
    assert server.is_model_ready("add") and server.is_model_ready("add", "1")
    assert not server.is_model_ready("add", "2") and not server.is_model_ready("missing")
    assert ports("count", "inputs") == [("steps", "INT64", []), ("x", "FP32", [1])]
    assert ports("add", "outputs") == [("y", "FP32", [-1])]
    assert ("add", "READY") in server.index()
    with server.fails("NOT_FOUND", 404, "only version '1'"):
        server.get_model_metadata("add", "2")


def test_a_configuration_has_the_optional_inputs(server):
    def config(model):
        found = server.get_model_config(model)
        return found.get("config", found)

    assert [
        (port["name"], port["data_type"], list(map(int, port["dims"])), port.get("optional", False))
        for port in config("several")["input"]
    ] == [("x", "TYPE_FP32", [-1], False), ("w", "TYPE_FP32", [1], True)]
    assert config("typed")["output"][-1]["data_type"] == "TYPE_STRING"


def test_shared_memory_and_loading_by_path_point_to_the_sdk(server):
    for call in (
        lambda: server.register_system_shared_memory("region", "/key", 64),
        server.get_system_shared_memory_status,
        server.unregister_cuda_shared_memory,
        lambda: server.load_model("add"),
        lambda: server.unload_model("add"),
    ):
        with server.fails("UNIMPLEMENTED", 501, "SDK"):
            call()


def test_statistics_count_successes_and_failures_and_time_each_phase(server):
    def statistics(*model):
        [entry] = [e for e in server.get_inference_statistics(*model)["model_stats"] if e["name"] == "count"]
        phases = entry["inference_stats"].items()
        found = Counter({(phase, key): int(value) for phase, both in phases for key, value in both.items()})
        return found + Counter({key: int(entry.get(key, 0)) for key in ("inference_count", "last_inference")})

    before = statistics("count")
    for _ in range(8):  # The later ones take a lane.
        server.run("count", **models.count(2000))
    with server.fails("INVALID_ARGUMENT", 400):
        server.run("count", x=X)
    grown, parts = statistics() - before, ("queue", "compute_input", "compute_infer", "compute_output")
    assert (grown["inference_count"], grown["fail", "count"]) == (8, 1) and grown["last_inference"]
    assert all(grown[phase, "count"] == 8 for phase in ("success", *parts))
    assert all(grown[phase, "ns"] for phase in parts[1:])  # On an idle tile, a run need not wait.
    assert sum(grown[phase, "ns"] for phase in parts) < grown["success", "ns"]
