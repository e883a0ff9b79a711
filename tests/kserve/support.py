"""What the tests of the Open Inference Protocol share: one interface to both tritonclients, and plain HTTP."""

import http.client
import json
from contextlib import closing, contextmanager
from functools import partial

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.grpc import service_pb2 as pb
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests import models

HTTP = "--http-listen", "127.0.0.1:0"
TYPED = {
    "bool": ("bool_contents", [True, False]),
    "int8": ("int_contents", [-128, 127]),
    "int16": ("int_contents", [-(2**15), 2**15 - 1]),
    "int32": ("int_contents", [-(2**31), 2**31 - 1]),
    "int64": ("int64_contents", [-(2**63), 2**63 - 1]),
    "uint8": ("uint_contents", [0, 255]),
    "uint16": ("uint_contents", [0, 2**16 - 1]),
    "uint32": ("uint_contents", [0, 2**32 - 1]),
    "uint64": ("uint64_contents", [0, 2**64 - 1]),
    "float": ("fp32_contents", [-1.5, 2.0**100]),
    "double": ("fp64_contents", [-1.5, 1e300]),
    "string": ("bytes_contents", [b"", "é\0z".encode()]),
}
X = np.arange(3, dtype=np.float32)


def identities(kinds):
    ports = [", ".join(f"{kind}[n] {prefix}_{kind}" for kind in kinds) for prefix in "xy"]
    nodes = " ".join(f"y_{kind} = Identity(x_{kind})" for kind in kinds)
    return models.parse(f"g ({ports[0]}) => ({ports[1]}) {{ {nodes} }}")


def name(daemon, **named):
    with daemon.connect() as client:
        for key, model in named.items():
            client.load(model, key)


def inputs(module=tritonclient.grpc, /, **arrays):
    return [
        module.InferInput(key, list(array.shape), np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
        for key, array in arrays.items()
    ]


def raw_request(model="add", **fields):
    request = pb.ModelInferRequest(model_name=model, raw_input_contents=[X.tobytes()], **fields)
    request.inputs.add(name="x", datatype="FP32", shape=[3])
    return request


def queued(daemon):
    return sum(device["usage"]["queued"] for device in daemon.status()["devices"])


def http_address(daemon):
    return f"127.0.0.1:{daemon.events('listening on HTTP')[-1]['port']}"


class Server:
    """A tritonclient of either protocol, which answers as the HTTP one does. That one serves only its own thread."""

    def __init__(self, daemon, protocol):
        self.protocol, self._module = protocol, getattr(tritonclient, protocol)
        self._client = self._module.InferenceServerClient(
            http_address(daemon) if protocol == "http" else daemon.address
        )
        self.inputs, self.output = partial(inputs, self._module), self._module.InferRequestedOutput

    def __getattr__(self, call):
        method = getattr(self._client, call)
        return partial(method, as_json=True) if call.startswith("get_") and self.protocol == "grpc" else method

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._client.close()

    def run(self, model, **arrays):
        return self.infer(model, self.inputs(**arrays)).as_numpy("y")

    def index(self):
        models = self.get_model_repository_index()
        return [(m["name"], m["state"]) for m in (models["models"] if self.protocol == "grpc" else models)]

    @contextmanager
    def fails(self, code, status, words=""):
        with pytest.raises(InferenceServerException, match=words or None) as caught:
            yield
        assert caught.value.status() == (f"StatusCode.{code}" if self.protocol == "grpc" else str(status))


def document(**tensor):
    """A request for the model `add`, with these changes to its input."""
    return {"inputs": [{"name": "x", "datatype": "FP32", "shape": [3], "data": [0, 1, 2]} | tensor]}


def fetch(daemon, path, body=None, headers=None, method=None):
    """The status and the body, which is parsed if it is JSON."""
    body = json.dumps(body) if isinstance(body, dict | list) else body
    with closing(http.client.HTTPConnection(http_address(daemon), timeout=60)) as connection:
        connection.request(method or ("GET" if body is None else "POST"), path, body, headers or {})
        answer = (response := connection.getresponse()).read()
    plain = response.getheader("Content-Type") == "application/json" and not response.getheader("Content-Encoding")
    return response.status, json.loads(answer) if plain else answer
