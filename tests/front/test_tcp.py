"""TCP, TLS, the token and client certificates. Every daemon here listens on loopback."""

import pickle
import signal
import subprocess
import sys

import grpc
import numpy as np
import psutil
import pytest
import tritonclient.grpc as triton
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from tritonclient.utils import InferenceServerException

import cotile
from tests import certificates, models
from tests.certificates import TOKEN
from tests.conftest import internal_errors
from tests.daemon import Daemon, until

X = np.arange(3, dtype=np.float32)


def tcp(daemon):
    return f"127.0.0.1:{daemon.events('listening on TCP')[-1]['port']}"


def infer(server, **options):
    return server.infer("add", [triton.InferInput("x", [3], "FP32").set_data_from_numpy(X)], **options).as_numpy("y")


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    return certificates.make(tmp_path_factory.mktemp("keys"))


def tls(keys):
    return "--listen", "127.0.0.1:0", "--tls-cert", keys / "server.pem", "--tls-key", keys / "server.key"


@pytest.fixture(scope="module")
def guarded(keys):
    with Daemon(*tls(keys), "--token-file", keys / "token", "--log-level", "debug") as daemon:
        with daemon.connect() as client:
            client.load(models.add(), "add")
        yield daemon
        assert daemon.stop() == 0
        assert not internal_errors(daemon)
        assert TOKEN not in (daemon.folder / "log").read_text()


def test_tcp_is_off_by_default(daemon):
    assert not psutil.Process(daemon.process.pid).net_connections("inet")


def test_a_guest_with_the_token_runs_models_and_manages_nothing(guarded, keys):
    with cotile.connect(tcp(guarded), token=TOKEN, ca=keys / "ca.pem") as client:
        big = models.weights(600_000)
        np.testing.assert_array_equal(client.load(models.add(2)).run({"x": big})["y"], big + 2)
        assert client.model("add").run({"x": X})["y"].tolist() == [1, 2, 3]
        for deed in (
            lambda: client.policy(sync_each_submission=True),
            lambda: client.unload("add"),
            lambda: client.load(models.add(2), "mine"),
        ):
            with pytest.raises(cotile.PermissionDenied):
                deed()


@pytest.mark.parametrize("token", [None, "another-token-of-some-length", TOKEN[:-1]])
def test_without_the_token_nothing_is_served_but_health(guarded, keys, token):
    with pytest.raises(cotile.PermissionDenied, match="token"):
        cotile.connect(tcp(guarded), token=token, ca=keys / "ca.pem")
    headers = {"authorization": f"Bearer {token}"} if token else {}
    credentials = grpc.ssl_channel_credentials((keys / "ca.pem").read_bytes())
    with triton.InferenceServerClient(tcp(guarded), creds=credentials) as server:
        assert server.is_server_live() and server.is_server_ready()
        for call in (lambda: infer(server, headers=headers), lambda: server.get_model_repository_index(headers)):
            with pytest.raises(InferenceServerException, match="token"):
                call()
        assert infer(server, headers={"authorization": f"Bearer {TOKEN}"}).tolist() == [1, 2, 3]
    with grpc.secure_channel(tcp(guarded), credentials) as channel:
        assert HealthStub(channel).Check(HealthCheckRequest()).status == HealthCheckResponse.SERVING
        stream = channel.stream_stream("/inference.GRPCInferenceService/ModelStreamInfer")
        for call in (
            lambda: channel.unary_unary("/cotile.v1.Cotile/GetStatus")(b"", metadata=list(headers.items())),
            lambda: list(stream(iter([b""]), metadata=list(headers.items()))),
        ):
            with pytest.raises(grpc.RpcError, match="token"):
                call()


def test_plain_text_and_a_wrong_authority_get_no_connection(guarded, keys):
    with pytest.raises(cotile.Unavailable):
        cotile.connect(tcp(guarded), token=TOKEN)
    with pytest.raises(cotile.Unavailable, match=r"(?i)certificate"):
        cotile.connect(tcp(guarded), token=TOKEN, ca=keys / "stranger.pem")


def test_the_command_takes_the_token_and_the_authority_from_the_environment(guarded, keys):
    secrets = {"COTILE_TOKEN": TOKEN, "COTILE_CA": str(keys / "ca.pem")}
    result = guarded.cli("stop", "--address", tcp(guarded), env=secrets)
    assert (result.returncode, "administrators" in result.stderr) == (1, True)


def test_a_pickle_has_the_token_only_if_the_other_process_cannot_get_its_own(guarded, keys, monkeypatch):
    def pickled(address, **options):
        with cotile.connect(address, ca=keys / "ca.pem", **options) as client:
            return pickle.dumps((client, client.model("add")))

    def works(data):
        client, model = pickle.loads(data)
        with client:
            return (model.run({"x": X})["y"] == X + 1).all()

    assert TOKEN.encode() not in pickled(guarded.address, token=TOKEN)
    assert works(pickled(tcp(guarded), token=TOKEN))
    monkeypatch.setenv("COTILE_TOKEN", TOKEN)
    data = pickled(tcp(guarded))
    assert TOKEN.encode() not in data and works(data)
    monkeypatch.delenv("COTILE_TOKEN")
    with pytest.raises(cotile.PermissionDenied, match="COTILE_TOKEN"):
        works(data)


def test_client_certificates_and_a_token_that_a_reload_replaces(start, keys, tmp_path):
    (token := tmp_path / "token").write_text(TOKEN)
    daemon = start(*tls(keys), "--tls-client-ca", keys / "ca.pem", "--token-file", token)

    def connect(who, token=TOKEN):
        own = {"client_cert": keys / f"{who}.pem", "client_key": keys / f"{who}.key"} if who else {}
        cotile.connect(tcp(daemon), "", ca=keys / "ca.pem", token=token, **own).close()

    connect("client")
    for who in (None, "stranger"):
        with pytest.raises(cotile.Unavailable):
            connect(who)
    token.write_text(TOKEN[::-1])
    daemon.process.send_signal(signal.SIGHUP)
    until(lambda: daemon.events("reloaded"))
    connect("client", TOKEN[::-1])
    with pytest.raises(cotile.PermissionDenied):
        connect("client")


def cotiled(folder, *flags):
    command = [sys.executable, "-m", "cotiled", "--socket", folder / "s", "--cache-dir", folder, *flags]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize(
    ("listen", "guards", "allowed"),
    [
        ("0.0.0.0:8001", "", False),
        ("[::]:8001", "token", False),
        ("0.0.0.0:8001", "tls", False),
        ("0.0.0.0:8001", "tls token", True),
        ("0.0.0.0:8001", "tls certificates", True),
        ("[::1]:8001", "", True),
    ],
)
def test_beyond_loopback_it_takes_tls_and_a_token_or_certificates(keys, listen, guards, allowed):
    flags = {
        "tls": tls(keys)[2:],
        "token": ("--token-file", keys / "token"),
        "certificates": ("--tls-client-ca", keys / "ca.pem"),
    }
    result = cotiled(keys, "--check", "--listen", listen, *(flag for guard in guards.split() for flag in flags[guard]))
    assert (result.returncode, "beyond loopback" in result.stderr) == ((0, False) if allowed else (78, True))


def test_a_port_in_use_or_a_wrong_key_ends_the_start_and_says_so(guarded, keys):
    for flags, words in (
        (("--listen", tcp(guarded)), "the port is taken"),
        ((*tls(keys), "--tls-key", keys / "client.key"), "key is bad"),
    ):
        result = cotiled(guarded.folder / "second", *flags)
        assert (result.returncode, words in result.stderr, "Traceback" in result.stderr) == (78, True, False)
