"""`cotile check`, and what the other commands show of a device."""

import json
import socket
import threading
from contextlib import contextmanager, nullcontext, suppress
from types import SimpleNamespace

import numpy as np
import pytest
from typer.testing import CliRunner

import cotile
from cotile._api.reports import plain
from cotile._check import buffers, results
from cotile._check.case import Skipped, Wrong, in_background, raises, same
from cotile._check.models import IMAGE, noise
from cotile._check.rigs import LARGE, ModelRig
from cotile._cli import app
from cotile._cli.common import show
from cotile._cli.reports import describe_devices
from cotile_proto.v1.model_pb2 import Device
from tests import models
from tests.daemon import Daemon
from tests.tile.rigs import needs

CHAIN = buffers.a_chain_of_ten_moves_only_its_first_input_and_last_output
NETWORK = results.a_convolutional_network_matches_numpy_at_two_batch_sizes
CLIENT_ONLY = """
import sys
sys.modules.update(dict.fromkeys(["cotiled", "onnx", "onnxruntime", "psutil", "pytest", "structlog"]))
from cotile._cli import main
main()
"""


@pytest.fixture(scope="module")
def shared():
    """A daemon as a site might run it: with a policy, tight limits, and guests."""
    with Daemon("--lts", "--max-client-queued", 32, "--max-client-memory", "64MiB", "--listen", "127.0.0.1:0") as own:
        yield own


def check(address, *arguments):
    result = CliRunner().invoke(app, ["check", "--json", "--address", address, *arguments], catch_exceptions=False)
    return result.exit_code, json.loads(result.stdout)


def with_outcome(report, outcome):
    return {result["name"]: result["detail"] for result in report["results"] if result["outcome"] == outcome}


@contextmanager
def faulty(daemon, change):
    """Gives an address of the daemon at which `change` alters the bytes that a client sends."""

    def forward(source, target, alter):
        with source, suppress(OSError):
            while data := source.recv(1 << 20):
                target.sendall(alter(data))
            target.shutdown(socket.SHUT_RDWR)

    def serve():
        while True:
            near, far = listener.accept()[0], socket.socket(socket.AF_UNIX)
            far.connect(str(daemon.socket))
            for arguments in ((near, far, change), (far, near, bytes)):
                threading.Thread(target=forward, args=arguments, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        in_background(serve)
        yield f"127.0.0.1:{listener.getsockname()[1]}"
        listener.shutdown(socket.SHUT_RDWR)


@pytest.mark.slow
def test_it_passes_with_only_the_clients_packages_while_another_client_works(shared):
    with shared.connect() as neighbour:
        model, runs = neighbour.load(models.add(5)), 0
        checking = in_background(lambda: shared.python("-c", CLIENT_ONLY, "check"))
        while not checking.done():
            with model.run({"x": np.full(16, runs, np.float32)}, keep=["y"])["y"] as kept:
                assert (kept.read() == runs + 5).all()
            runs += 1
            with suppress(TimeoutError):
                checking.result(0.01)
    result = checking.result()
    assert (result.returncode, result.stderr) == (0, ""), result.stdout
    lines = result.stdout.splitlines()
    assert max(map(len, lines)) <= 80 and str(shared.folder) not in result.stdout
    assert [lines[at + 1].strip() for at, line in enumerate(lines) if line.startswith("  skipped")] == [
        "(under the LTS policy, anybody's free flushes it)",
        "(the device's buffers are host memory)",
        "(ort:cpu runs no kernels)",
    ]
    for expected in ("onnxruntime ", "lts on", "other clients of the device: 1", "latency    run ", "/s, read "):
        assert expected in result.stdout
    assert lines[-1].startswith("verdict    passed")


def test_a_wrong_result_fails_its_case_and_the_check(shared):
    right = noise(1, *IMAGE).ravel()[100:102]
    with faulty(shared, lambda data: data.replace(right.tobytes(), (right + 0.01).tobytes())) as address:
        status, report = check(address, "--only", "models")
    assert (status, report["verdict"]) == (1, "failed")
    [(name, detail)] = with_outcome(report, "failed").items()
    assert name == NETWORK.name and detail.startswith("a batch of 1 is wrong in ")
    assert report["measurements"]["run_seconds"] > 0


def test_a_case_that_gets_no_answer_ends_the_check(shared):
    marker, over = np.random.default_rng(4099).integers(1, 256, 4099, np.uint8)[:8].tobytes(), threading.Event()

    def stall(data):
        if marker in data:
            over.wait(60)
        return data

    shared.connect().close()  # The worker's start is not to count.
    with faulty(shared, stall) as address:
        status, report = check(address, "--timeout", "2")
        over.set()
    assert status == 1
    assert [result["outcome"] for result in report["results"]] == ["failed", "skipped", "skipped", "skipped"]
    assert "no answer within 2 s" in report["results"][0]["detail"]


@needs("sycl:cpu")
def test_a_user_who_may_not_send_kernels_is_told_so_and_gets_no_pass_for_nothing(shared):
    guest = f"127.0.0.1:{shared.events('listening on TCP')[-1]['port']}"
    status, report = check(guest, "--device", "sycl:cpu", "--only", "kernels")
    assert (status, report["verdict"], with_outcome(report, "failed")) == (1, "unchecked", {})
    assert "native_code" in with_outcome(report, "skipped")["adding_one_gives_the_right_result"]


def test_a_device_that_refuses_f32_is_checked_in_f16(shared, monkeypatch):
    """No such device is at hand, so the CPU's model stands in, and its inputs and outputs are rounded."""

    def only_f16(source, precision=None):
        if precision != "f16":
            raise cotile.Unsupported("it cannot compute in f32")
        model = load(source)

        def run(inputs):
            return {"y": rounded(model.run({"x": rounded(inputs["x"])})["y"])}

        return SimpleNamespace(run=run, precision=precision, placement={})

    def rounded(array):
        return array.astype(np.float16).astype(np.float32)

    with ModelRig(shared.connect(), None, 30) as rig:
        load = rig.client.load
        monkeypatch.setattr(rig.client, "load", only_f16)
        assert NETWORK.run(rig).endswith("e-04 in f16")


@pytest.mark.parametrize(
    ("copies", "clients", "outcome"),
    [([3, 1], 2, None), ([11] * 4, 1, Wrong), ([11] * 4, 2, Skipped), ([0], 1, Wrong)],
    ids=["one exact count", "too much", "too much among others", "not counted"],
)
def test_the_chain_is_judged_by_the_counters(shared, copies, clients, outcome):
    class Counted(ModelRig):
        totals = enumerate(np.cumsum([0, *copies]) * 4 * LARGE)

        def status(self):
            chains, size = next(self.totals)
            usage = {"requests": 10 * chains, "bytes_to_device": size, "bytes_from_device": size}
            return {"clients": clients, "usage": usage}

    with Counted(shared.connect(), None, 0) as rig, pytest.raises(outcome) if outcome else nullcontext():
        CHAIN.run(rig)


@pytest.mark.parametrize("got", [[1, 2.001], [1, np.nan], [1, np.inf], [1], [[1, 2]], np.float32([1, 2])])
def test_a_comparison_refuses_other_values_shapes_and_types(got):
    assert same("y", [1, 2.0001], np.array([1.0, 2]), 1e-4) == pytest.approx(5e-5)
    with pytest.raises(Wrong):
        same("y", np.asarray(got, getattr(got, "dtype", float)), np.array([1.0, 2]), 1e-4)


def test_an_error_that_is_missing_or_has_another_cause_is_wrong():
    with pytest.raises(Wrong, match="succeeded"), raises(cotile.Timeout):
        pass
    with pytest.raises(Wrong, match="freed"), raises(cotile.Timeout, "freed"):
        raise cotile.Timeout("late")


@pytest.mark.parametrize("arguments", [("--timeout", "0"), ("--timeout", "soon"), ("--only", "all")])
def test_a_bad_option_is_named(arguments):
    with pytest.raises(cotile.InvalidArgument, match=arguments[0]):
        check("unix:/nonexistent", *arguments)


def test_devices_shows_memory_and_details(capsys):
    tile = {"type": "gpu", "limits": {"memory_bytes": 64 << 30}, "details": {"level_zero_adapter": "v2"}}
    kinds = {"cpu": {"type": "cpu"}, "gpu.0": tile, "gpu.1": tile}
    found = [plain(Device(name=name, target=name, **fields)) for name, fields in kinds.items()]
    assert json.loads(json.dumps(found))[1]["limits"] == {"memory_bytes": 64 << 30}
    show(*describe_devices(found))
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[3] for line in lines[:4]] == ["MEMORY", "-", "64", "64"]
    assert lines[-1] == "gpu.0, gpu.1: level zero adapter v2"
