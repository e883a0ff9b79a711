"""What only HTTP has: JSON, the binary extension, compression, and bodies that are wrong."""

import gzip
import json
import shutil
import socket
import subprocess
import zlib
from contextlib import suppress

import ml_dtypes
import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tritonclient.grpc import service_pb2 as pb

from tests import models
from tests.daemon import until
from tests.kserve.support import Server, X, document, fetch, http_address, identities, name, queued

INFER, LENGTH = "/v2/models/add/infer", "Inference-Header-Content-Length"
GOOD = json.dumps(document()).encode()
BINARY = json.dumps(document(data=None, parameters={"binary_data_size": 12})).encode()


def connect(daemon):
    host, _, port = http_address(daemon).rpartition(":")
    return socket.create_connection((host, int(port)), timeout=30)


def post(sock, path, body):
    sock.sendall(
        b"POST %s HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s" % (path.encode(), len(body), body)
    )


def converters(daemon):
    found = []
    for child in psutil.Process(daemon.process.pid).children():
        with suppress(psutil.Error):
            found += [child] * ("cotiled.front.kserve.forms" in child.cmdline())
    return found


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
def test_curl_needs_no_header(served, tmp_path):
    def curl(path, *flags):
        command = ["curl", "-sS", "--noproxy", "*", "--expect100-timeout", "600", *flags, http_address(served) + path]
        return subprocess.run(command, capture_output=True, check=True, cwd=tmp_path, timeout=60).stdout

    assert json.loads(curl("/v2/health/ready", "--fail")) == {"ready": True}
    assert json.loads(curl(INFER, "-d", GOOD)) == {
        "model_name": "add",
        "model_version": "1",
        "outputs": [{"name": "y", "datatype": "FP32", "shape": [3], "data": [1, 2, 3]}],
    }
    (x := models.weights(400_000)).tofile(tmp_path / "x")  # So large that curl asks before it sends.
    answer = curl(INFER, "-H", f"{LENGTH}: 0", "--data-binary", "@x")
    assert answer.endswith((x + 1).tobytes()) and json.loads(answer[: -x.nbytes])["outputs"][0]["shape"] == [400_000]
    (tmp_path / "x").write_bytes(bytes(9 << 20))
    assert curl(INFER, "--data-binary", "@x", "-w", " %{http_code} %{size_upload}").endswith(b" 413 0")


def test_data_may_be_nested_and_unknown_parameters_anything(served):
    name(served, matrix=models.parse("g (float[n, m] x) => (float[n, m] y) { y = Neg(x) }"))
    request = document(shape=[2, 2], data=[[1, 2.5], [float("inf"), 4]], parameters={"content_type": {"any": [None]}})
    text = b"\xef\xbb\xbf" + json.dumps(request, indent=1).replace("\n", "\r\n").encode()
    [output] = fetch(served, "/v2/models/matrix/versions/1/infer", text)[1]["outputs"]
    assert (output["shape"], output["data"]) == ([2, 2], [-1, -2.5, -float("inf"), -4])


def test_half_precision_in_json_is_rounded_as_numpy_does(served):
    x = models.weights(200) * 100
    kinds = {"float16": ("FP16", np.float16), "bfloat16": ("BF16", ml_dtypes.bfloat16)}
    given = [{"name": f"x_{key}", "datatype": kinds[key][0], "shape": [200], "data": x.tolist()} for key in kinds]
    outputs = fetch(served, "/v2/models/halves/infer", {"inputs": given})[1]["outputs"]
    assert [output["data"] for output in outputs] == [
        x.astype(kind).astype(float).tolist() for _, kind in kinds.values()
    ]


def test_a_body_with_no_json_is_one_string(served):
    name(served, text=identities(["string"]))
    status, answer = fetch(served, "/v2/models/text/infer", "héllo".encode(), {LENGTH: "0"})
    assert status == 200 and answer.endswith(b"}]}\6\0\0\0" + "héllo".encode())
    assert "one input" in fetch(served, "/v2/models/count/infer", b"1234", {LENGTH: "0"})[1]["error"]


@pytest.mark.parametrize("size", [3, 30_000])
def test_json_and_binary_tensors_mix(served, size):
    with Server(served, "http") as server:
        given = server.inputs(x=(x := models.weights(size)), w=(w := np.float32([2])))
        given[0].set_data_from_numpy(x, binary_data=False)
        result = server.infer("several", given, outputs=[server.output("minus", False), server.output("sum", True)])
    assert ["data" in output for output in result.get_response()["outputs"]] == [True, False]
    np.testing.assert_array_equal([result.as_numpy("minus"), result.as_numpy("sum")], [-x, x + w])


@pytest.mark.parametrize("coding", ["gzip", "deflate"])
@pytest.mark.parametrize("size", [3, 700_000])
def test_compression_goes_both_ways(served, coding, size):
    x = np.resize(X, size)
    with Server(served, "http") as server:
        codings = {"request_compression_algorithm": coding, "response_compression_algorithm": coding}
        np.testing.assert_array_equal(server.infer("add", server.inputs(x=x), **codings).as_numpy("y"), x + 1)
    assert json.loads(zlib.decompress(fetch(served, INFER, GOOD, {"Accept-Encoding": coding})[1], 47))["outputs"]


#: For each fault: a body, its headers, the status, and words of the error.
WRONG = {
    "empty": (b"", {}, 400, "not JSON"),
    "cut short": (GOOD[:-1], {}, 400, "not JSON"),
    "not UTF-8": (b'{"id": "\xff"}', {}, 400, "not JSON"),
    "surrogate": (document() | {"id": "\ud800"}, {}, 400, "surrogate"),
    "too deep": (b"[" * 50_000, {}, 400, "too deeply"),
    "too deep and long": (b'{"inputs":' * 100_000, {}, 400, "too deeply"),
    "endless number": (b'{"id":' + b"1" * 10_000 + b"}", {}, 400, "not JSON"),
    "no object": ([], {}, 400, "is an array, expected an object"),
    "no inputs": ({}, {}, 400, 'has no "inputs"'),
    "no data": (document(data=None), {}, 400, "input 'x' has no \"data\""),
    "datatype": (document(datatype="FLOAT"), {}, 400, "'FP32'"),
    "another type": (document(datatype="INT32"), {}, 400, "float"),
    "shape": (document(shape=[3.0]), {}, 400, "whole numbers"),
    "huge shape": (document(shape=[2**63]), {}, 400, "whole numbers"),
    "negative shape": (document(shape=[-1]), {}, 400, "negative"),
    "count": (document(shape=[4]), {}, 400, "3 elements, expected 4"),
    "ragged": (document(shape=[2, 2], data=[[1], [2, 3, 4]]), {}, 400, "not nested as its shape"),
    "deeper than its shape": (document(data=[[0], [1], [2]]), {}, 400, "holds an array"),
    "string for number": (document(data=[0, "1", 2]), {}, 400, "holds a string"),
    "bool for number": (document(data=[0, True, 2]), {}, 400, "holds true or false"),
    "fraction": (document(datatype="INT8", data=[0, 0.5, 2]), {}, 400, "fraction"),
    "range": (document(datatype="UINT8", data=[0, -1, 2]), {}, 400, "range"),
    "float's range": (document(data=[0, 1e39, 10**400]), {}, 400, "range"),
    "priority": (document() | {"parameters": {"priority": -1}}, {}, 400, "priority"),
    "output": (document() | {"outputs": [{"name": "z"}]}, {}, 400, "'y'"),
    "sequence": (document() | {"parameters": {"sequence_id": 7}}, {}, 501, "sequences"),
    "shared memory": (document(data=None, parameters={"shared_memory_region": "r"}), {}, 501, "SDK"),
    "length": (GOOD, {LENGTH: "-1"}, 400, LENGTH),
    "length past the body": (GOOD, {LENGTH: "999"}, 400, LENGTH),
    "too few bytes": (BINARY + bytes(11), {LENGTH: len(BINARY)}, 400, "11 bytes are left"),
    "too many bytes": (BINARY + bytes(13), {LENGTH: len(BINARY)}, 400, "the last 1 bytes"),
    "long id": (document() | {"id": "i" * 600_000}, {}, 413, "apart from its tensors' data"),
    "too large": (bytes(9 << 20), {}, 413, "max_message (8 MiB)"),
    "too large in chunks": ((bytes(1 << 20),) * 9, {}, 413, "max_message (8 MiB)"),
    "expands too far": (gzip.compress(bytes(9 << 20)), {"Content-Encoding": "gzip"}, 413, "expands"),
    "not gzip": (GOOD, {"Content-Encoding": "gzip"}, 400, "not in gzip"),
    "gzip cut short": (gzip.compress(GOOD)[:-4], {"Content-Encoding": "gzip"}, 400, "cut short"),
    "more after deflate": (zlib.compress(GOOD) + b"x", {"Content-Encoding": "deflate"}, 400, "follows"),
    "coding": (GOOD, {"Content-Encoding": "br"}, 415, "gzip or deflate"),
}


@pytest.mark.parametrize("fault", WRONG)
def test_a_wrong_body_is_told_what_was_expected(served, fault):
    body, headers, status, words = WRONG[fault]
    found, answer = fetch(served, INFER, body, headers)
    assert (found, words in answer["error"]) == (status, True), answer


anything = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(max_size=3)
    | st.sampled_from(["BYTES", "BOOL", "BF16"]),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["name", "binary_data_size", "timeout"]), inner)
    ),
    max_leaves=5,
)


@settings(max_examples=40)
@given(st.sampled_from(["name", "datatype", "shape", "data", "parameters", "id", "inputs", "outputs"]), anything)
def test_any_value_anywhere_is_served_or_refused(served, key, value):
    for request in (document(**{key: value}), document() | {key: value}):
        assert fetch(served, INFER, request)[0] in (200, 400, 504)


def test_wrong_paths_methods_and_bytes_are_refused(served):
    assert fetch(served, "/v2/models/missing/infer", GOOD)[0] == fetch(served, "/v2/models/%ff")[0] == 404
    assert "/v2/models/NAME/infer" in fetch(served, "/")[1]["error"]
    assert fetch(served, INFER) == (405, {"error": f"'{INFER}' takes POST"})
    for wrong in (b"\x16\x03\x01 no HTTP\r\n\r\n", b"GET /v2 HTTP/1.1\r\nHost: " + b"h" * 10_000 + b"\r\n\r\n"):
        with connect(served) as sock:
            sock.sendall(wrong)
            assert sock.recv(12).endswith(b" 400")
    assert served.events()  # The log is still all JSON.


def test_outputs_too_large_for_json_point_to_binary(served):
    given = [
        {"name": "x", "datatype": "FP32", "shape": [1], "data": [0.1]},
        {"name": "n", "datatype": "INT64", "shape": [1], "data": [450_000]},
    ]
    status, answer = fetch(served, "/v2/models/grow/infer", {"inputs": given})
    assert status == 413 and "binary_data_output" in answer["error"]


def test_closing_the_connection_cancels_the_run(served):
    steps = {"name": "steps", "datatype": "INT64", "shape": [], "data": [models.FOREVER]}
    with connect(served) as sock:
        post(
            sock,
            "/v2/models/count/infer",
            json.dumps({"inputs": [steps, *document(shape=[1], data=[0])["inputs"]]}).encode(),
        )
        until(lambda: queued(served))
    until(lambda: not queued(served))


def test_a_long_message_is_converted_in_a_process_that_holds_up_nobody_and_ends_with_its_caller(served, stub):
    def request(size):
        return json.dumps(document(shape=[size], data=[1] * size)).encode()

    def typed(size):
        given = {"name": "x", "datatype": "FP32", "shape": [size], "contents": {"fp32_contents": [1] * size}}
        return pb.ModelInferRequest(model_name="add", inputs=[given])

    def stop_the_next(send):
        known = converters(served)
        for process in known:
            process.kill()
        until(lambda: not any(process.is_running() for process in known))
        sent, [process] = send(), until(lambda: converters(served))
        process.suspend()
        assert fetch(served, INFER, GOOD)[0] == fetch(served, INFER, request(30_000))[0] == 200
        return sent, process

    with connect(served) as sock:
        _, process = stop_the_next(lambda: post(sock, INFER, request(1_500_000)))
    until(lambda: not process.is_running())
    call, process = stop_the_next(lambda: stub.ModelInfer.future(typed(1_100_000)))
    process.kill()
    assert "converted the message was killed" in call.exception(30).details()
