"""Logs, metrics and reloading: what an operator is told, and what nobody is."""

import os
import pty
import shutil
import signal
import subprocess
import sys
import urllib.request

import numpy as np
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

import cotile
from tests import models
from tests.conftest import internal_errors
from tests.daemon import Daemon, until
from tests.raw import Raw

TOKEN = "a-token-for-the-tests-4711"
HOSTILE = 'x\x1b[2J\n{"event": "forged"}'


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("visibility")
    (folder / "token").write_text(TOKEN)
    (folder / "cotile.toml").write_text("")
    flags = ["--log-level", "debug", "--metrics-listen", "127.0.0.1:0", "--config", folder / "cotile.toml"]
    with Daemon(*flags, "--listen", "127.0.0.1:0", "--token-file", folder / "token") as own:
        own.config = folder / "cotile.toml"
        yield own
        assert not internal_errors(own)


def metrics(daemon):
    port = daemon.events("serving metrics")[0]["port"]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{port}/metrics", timeout=30) as response:
        families = text_string_to_metric_families(response.read().decode())
    return {(s.name, *sorted(s.labels.values())): s.value for family in families for s in family.samples}


def test_metrics_count_what_happened(watched):
    with watched.connect() as client:
        model, buffer = client.load(models.LOOKUP, "lookup"), client.alloc(1024, "uint8")
        before = metrics(watched).get(("cotile_model_requests_total", "lookup", "ort:cpu"), 0)
        for _ in range(3):
            model.run({"index": np.array([1])})
        with pytest.raises(cotile.InvalidArgument):
            model.run({"index": np.array([99])})
        until(lambda: metrics(watched)["cotile_model_requests_total", "lookup", "ort:cpu"] == before + 4)
        now = metrics(watched)
        assert now["cotile_model_failures_total", "lookup", "ort:cpu"] >= 1
        assert now["cotile_latency_seconds_count", "ort:cpu"] == now["cotile_requests_total", "ort:cpu"] >= 4
        assert now["cotile_memory_bytes", "allocated", "ort:cpu"] == buffer.read().size
        assert now["cotile_clients",] == 1 and now["cotile_policy", "lts"] == 0
        os.kill(watched.worker(), signal.SIGKILL)
        until(lambda: metrics(watched)["cotile_worker_restarts_total", "ort:cpu"] == 1)


def test_metrics_are_off_unless_asked_for(daemon):
    assert not psutil.Process(daemon.process.pid).net_connections("inet")


def test_log_events_carry_the_client_and_the_request(watched, transport):
    with watched.connect(transport=transport) as client:
        model = client.load(models.LOOKUP)
        [me] = [entry["id"] for entry in client.status()["clients"] if entry["device"]][-1:]
        with pytest.raises(cotile.NotFound):
            client.model("nothing")
        with pytest.raises(cotile.InvalidArgument):
            client.queue().run(model, {"index": np.array([99])}).wait()
    refused = watched.events("a request was refused")[-1]
    assert (refused["client"], refused["client_pid"], refused["operation"]) == (me, os.getpid(), "load")
    [failed] = until(lambda: [event for event in watched.events("a request failed") if event["client"] == me])
    assert failed["request"] > refused["request"] > 0 and failed["process"] == "worker"


def test_the_log_holds_no_token_key_or_tensor_data_even_at_debug(watched):
    address = f"127.0.0.1:{watched.events('listening on TCP')[0]['port']}"
    with pytest.raises(cotile.PermissionDenied):
        cotile.connect(address, token="a-wrong-token-for-the-tests")
    with cotile.connect(address, token=TOKEN) as client:
        key = client._link().welcome.key
        with pytest.raises(cotile.InvalidArgument, match="918273645"):
            client.load(models.LOOKUP, log_level="verbose").run({"index": np.array([918273645])})
    until(lambda: not watched.status()["clients"])
    log = (watched.folder / "log").read_text()
    assert not [secret for secret in (TOKEN, "a-wrong-token", key, "918273645") if secret in log]


def test_errors_carry_no_server_paths(start, tmp_path):
    daemon = start()
    short = models.save_external(models.matmul(), tmp_path / "model.onnx")
    os.truncate(tmp_path / "weights.bin", 8)
    unknown = models.parse("g (float[1] x) => (float[1] y) { y = NoSuchOperator(x) }")
    mismatched = models.parse("g (float[2,3] x) => (float[2,3] y) { y = MatMul(x, w) }", w=models.weights(5, 5))
    messages = []
    with daemon.connect() as client:

        def fail(source):
            with pytest.raises(cotile.Error) as failure:
                client.load(source)
            messages.append(str(failure.value))

        for source in (short, unknown, mismatched, models.matmul()[:200]):
            fail(source)
        shutil.rmtree(daemon.cache)
        daemon.cache.write_text("in the way")
        fail(models.add(5))
        messages.append(str(client.devices()))
    assert not [text for text in messages if daemon.folder.name in text or sys.prefix in text]


def test_a_terminal_gets_a_console_log_in_which_clients_text_stays_text(tmp_path):
    daemon, (screen, terminal) = Daemon(), pty.openpty()
    daemon.process = subprocess.Popen([*daemon.command, "--log-level", "debug"], stderr=terminal)
    shown = bytearray()

    def read_up_to(words):
        while words not in shown:
            shown.extend(os.read(screen, 65536))

    os.close(terminal)
    try:
        read_up_to(b"serving")
        Raw(daemon, name=HOSTILE, version="\x1b[2J").__exit__()
        read_up_to(b"a client left")
    finally:
        daemon.close()
        os.close(screen)
    assert b"forged" in shown and b"\x1b[2J" not in shown and b'\n{"event' not in shown
    assert b"\x1b[0m" in shown


def test_clients_text_forges_no_json_event(watched):
    with Raw(watched, name=HOSTILE):
        assert watched.events("a client came")[-1]["name"] == HOSTILE
    assert not watched.events("forged")


def test_sighup_applies_what_it_can_says_what_it_cannot_and_survives_a_bad_file(watched):
    def reload(text, event):
        count = len(watched.events(event))
        watched.config.write_text(text)
        watched.process.send_signal(signal.SIGHUP)
        return until(lambda: watched.events(event)[count:])[0]

    with watched.connect() as client:
        held = client.alloc(4)
        text = "sync_each_submission = true\nlts = true\nlog_level = 'error'"  # A flag outranks the last.
        assert reload(text, "reloaded")["applied"] == ["sync_each_submission"]
        assert watched.events("these settings change only at a restart")[-1]["settings"] == ["lts"]
        assert client.policy() == {"lts": False, "sync_each_submission": True}
        refusal = reload("max_memroy = 1", "the configuration was not reloaded; the old one stays")
        assert "did you mean 'max_memory'" in refusal["error"]
        assert client.policy()["sync_each_submission"]
        reload("", "reloaded")
        assert not client.policy()["sync_each_submission"] and not held.read().any()
