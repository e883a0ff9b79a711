"""What the tests of compiling, the cache and the store share."""

import json
import os
import pty
import select
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress

import grpc
import numpy as np
import onnx
import psutil
import pytest
from google.protobuf.message_factory import GetMessageClass
from onnx import numpy_helper

from cotile_proto import blobs
from cotile_proto.v1 import service_pb2
from tests import models
from tests.daemon import Daemon, until

X = models.weights(2, 16, seed=99)


def slow(products, size=1024):
    """y = x + 1, where the compiler finds the 1 by multiplying that many large matrices."""
    steps = " ".join(f"m{n + 1} = MatMul(m{n}, m0)" for n in range(products))
    text = f"""g (float[1] x) => (float[1] y) {{
        m0 = Expand(cell, shape) {steps} one = ReduceMax<keepdims=0>(m{products}) sum = Mul(one, size) y = Add(x, sum)
    }}"""
    return models.parse(text, cell=np.float32(1 / size), shape=np.array([size, size]), size=np.float32(size))


#: It takes minutes to compile, and memory as it goes.
ENDLESS = slow(2000, 2048)


def external(tensor_model, **entries):
    """The model's first initializer as external data that is described by `entries`. No file is written."""
    model = onnx.load_from_string(tensor_model)
    tensor = model.graph.initializer[0]
    data = numpy_helper.to_array(tensor).tobytes()
    tensor.ClearField("raw_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))
    return model, data


def check(model, seed=0, tolerance=1e-5, x=X):
    np.testing.assert_allclose(model.run({"x": x})["y"], models.matmul_of(x, seed), atol=tolerance)


def need(daemon, device):
    with daemon.connect("") as client:
        if device not in [found["name"] for found in client.devices()]:
            pytest.skip(f"this machine has no {device}: it lacks the wheel or the hardware")


@contextmanager
def serving(*flags):
    """A daemon for a whole module."""
    with Daemon(*flags) as own:
        yield own
        assert not [event for event in own.events() if "exception" in event]


def total(daemon, name):
    return daemon.status()["totals"][name]


def all_unloaded(daemon):
    """For a daemon with --model-idle 0."""
    until(lambda: not daemon.status()["models"])


def jobs(daemon):
    found = []
    for child in psutil.Process(daemon.process.pid).children():
        with suppress(psutil.Error):
            found += [child] * ("cotiled.compile" in child.cmdline())
    return found


def entries(cache):
    """The folders of the compile cache's entries, the newest last."""
    return sorted((cache / "compiled-v1").glob("[0-9a-f]*"), key=lambda entry: (entry / "lock").stat().st_mtime_ns)


def half_made(cache):
    return list(cache.glob("*/.work/*"))


def reseal(entry, **changes):
    """Makes an entry's checksums right for whatever it now holds."""
    record = json.loads((entry / "record.json").read_text()) | changes
    for name in record["files"]:
        blob = blobs.of_file(entry / "files" / name)
        record["files"][name] = {"digest": blob.digest, "size": blob.size}
    (entry / "record.json").write_text(json.dumps(record))
    (entry / "record.sum").write_text(blobs.of_file(entry / "record.json").digest)


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 0x40
    path.chmod(0o600)
    path.write_bytes(data)


def tree(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def rpc(channel, name):
    method = service_pb2.DESCRIPTOR.services_by_name["Cotile"].methods_by_name[name]
    kind = f"{'stream' if method.client_streaming else 'unary'}_{'stream' if method.server_streaming else 'unary'}"
    return getattr(channel, kind)(
        f"/cotile.v1.Cotile/{name}",
        lambda sent: sent.SerializeToString(),
        GetMessageClass(method.output_type).FromString,
    )


def channel(address):
    return grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


class Terminal:
    """A Python client of the daemon whose standard streams are a terminal."""

    def __init__(self, daemon, *arguments, **options):
        self._ours, theirs = pty.openpty()
        environment = os.environ | {"COTILE_ADDRESS": daemon.address, "TERM": "xterm", "COLUMNS": "120"}
        streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
        self.process = subprocess.Popen([sys.executable, *map(str, arguments)], env=environment, **streams, **options)
        os.close(theirs)
        self.shown = b""

    def read(self, upto=None):
        """Until it has shown `upto`, or has ended."""
        with suppress(OSError):
            while not (upto and upto.encode() in self.shown) and select.select([self._ours], [], [], 150)[0]:
                self.shown += os.read(self._ours, 65536)
        return self.shown.decode(errors="replace")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._ours)


class Unshared(Daemon):
    """A daemon with mounts of its own, which the shell script `mounts` makes. Nothing else sees them."""

    def __init__(self, mounts, *flags):
        probe = ["unshare", "-rm", "mount", "-t", "tmpfs", "none", "/mnt"]
        if not shutil.which("unshare") or subprocess.run(probe, capture_output=True).returncode:
            pytest.skip("this machine gives no mount namespace to an ordinary process (unshare -rm)")
        super().__init__(*flags)
        self._mounts = mounts

    @property
    def command(self):
        return ["unshare", "-rm", "sh", "-ec", f'{self._mounts}; exec "$@"', "sh", *super().command]
