"""Named models, and the unloading of those that nobody holds."""

import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import cotile
from cotile_proto.v1.service_pb2 import CacheRequest, Request
from tests import models
from tests.conftest import internal_errors
from tests.daemon import Daemon, until
from tests.load import Load, reload
from tests.raw import Raw, receive

ZERO = {"x": np.zeros(1, np.float32)}


def names(daemon):
    return sorted(name for copy in daemon.status()["models"] for name in copy["names"])


def test_a_name_stays_survives_a_restart_and_is_replaced_under_load(start, tmp_path):
    daemon = start("--model-idle", "0")
    (path := tmp_path / "add.onnx").write_bytes(models.add(1))
    assert daemon.cli("load", path, "--name", "adder").returncode == 0
    path.unlink()
    with Load(daemon, lambda client: client.model("adder")) as load, daemon.connect() as admin:
        for amount in (2, 3, 1, 2):
            admin.load(models.add(amount), "adder").close()
            load.advance()
            assert load.latest == [amount, amount]
        until(lambda: len(daemon.status()["models"]) == 1)
        daemon.stop(signal.SIGKILL)
        daemon.start()
        load.advance()
        assert load.latest == [2, 2]

        admin.unload("adder")
        with pytest.raises(cotile.NotFound, match="no model named 'adder'"):
            admin.model("adder")
        os.kill(daemon.worker(), signal.SIGKILL)  # Its holders keep it, even through this.
        load.advance()
        admin.load(models.add(3), "adder").close()
        load.advance()
        assert load.latest == [3, 3]
        admin.unload("adder")
    until(lambda: not daemon.status()["models"])
    assert not list(daemon.cache.glob("names-v1/*"))


def test_a_rollback_swaps_the_last_two_models_after_a_prune_and_a_restart_and_even_if_the_newer_is_lost(start):
    daemon = start()
    with daemon.connect() as client:
        client.load(models.add(1), "adder").close()
        with pytest.raises(cotile.NotFound, match="has replaced no model"):
            client.rollback("adder")
        digests = {amount: client.load(models.add(amount), "adder").digest for amount in (2, 3, 3)}
        client._ask(Request(cache=CacheRequest(action=CacheRequest.PRUNE)))
        assert {path.parent.name for path in daemon.cache.glob("models-v1/*/data")} == {*digests.values()}
        follower = client.model("adder")
        assert digests[2][:12] in daemon.cli("rollback", "adder").stdout
        assert follower.run(ZERO)["y"] == 2
        assert client.rollback("adder")["digest"] == digests[3] and follower.run(ZERO)["y"] == 3

        daemon.stop()
        shutil.rmtree(daemon.cache / "models-v1" / digests[3])
        (daemon.cache / "names-v1/torn.json").write_text("{")
        daemon.start()
        until(lambda: len(client.status()["warnings"]) == 2)
        client.rollback("adder")
        client.unload("torn")
        assert follower.run(ZERO)["y"] == 2 and not client.status()["warnings"]
        with pytest.raises(cotile.NotFound, match="have gone from the store"):
            client.rollback("adder")
        with pytest.raises(cotile.NotFound, match="no model named 'torn'"):
            client.rollback("torn")

        (file := daemon.cache / "names-v1/adder.json").unlink()
        client.load(models.add(2), "adder")
        assert follower.run(ZERO)["y"] == 2 and json.loads(file.read_text())["format"] == 1


def test_a_rollback_that_waits_for_its_worker_holds_up_no_other_request(daemon):
    with daemon.connect() as client, Raw(daemon) as raw:
        for amount in (1, 2):
            client.load(models.add(amount), "undone").close()
        os.kill(worker := daemon.worker(), signal.SIGSTOP)
        raw.send(raw.front, rollback={"name": "undone"})
        first = raw.ask(raw.front, policy={})
        os.kill(worker, signal.SIGCONT)
        assert first.HasField("policy") and receive(raw.front)[0].HasField("loaded")
        client.unload("undone")


@pytest.mark.parametrize(
    ("graph", "told"),
    [
        ("(float[m] x) => (float[m] y, float[m] z) { y = Abs(x) z = Neg(x) }", ""),
        (
            "(float[n] x) => (float[n] z, float[n] y) { y = Abs(x) z = Neg(x) }",
            "the outputs now come in the order 'z', 'y'",
        ),
        (
            "(double[2] x, double[2] w) => (double[2] y) { y = Add(x, w) }",
            "the input 'x' was tensor(float)[?] and is tensor(double)[2]; the input 'w' is new; "
            "the output 'y' was tensor(float)[?] and is tensor(double)[2]; the output 'z' has gone",
        ),
    ],
)
def test_a_replacement_with_other_inputs_or_outputs_is_warned_of(daemon, recwarn, graph, told):
    with daemon.connect() as giver, daemon.connect() as client:
        giver.load(models.parse("g (float[n] x) => (float[n] y, float[n] z) { y = Neg(x) z = Neg(x) }"), "ports")
        follower = client.model("ports")
        giver.load(models.parse(f"g {graph}"), "ports")
        client.unload("ports")  # Its answer follows the notices.
    warning = f"cotile: 'ports' now has other inputs or outputs: {told}"
    expected = [warning, f"{warning}. `cotile rollback ports` undoes that"] if told else []
    assert sorted(str(each.message) for each in recwarn) == expected and follower.outputs
    assert not told or told in daemon.events("a replacement has other inputs or outputs")[-1]["detail"]


def test_a_client_that_opens_a_name_while_it_is_replaced_ends_on_the_new_model(daemon):
    with daemon.connect() as admin, daemon.connect() as client, ThreadPoolExecutor(1) as pool:
        held = [admin.load(models.add(amount), "raced") for amount in (1, 2)]
        for amount in (1, 2) * 4:
            replacing, opened = pool.submit(admin.load, models.add(amount), "raced"), []
            while not replacing.done() and len(opened) < 50:
                opened.append(client.model("raced"))
            held.append(replacing.result())
            assert all(model.run(ZERO)["y"] == amount for model in opened)
        admin.unload("raced")


def test_a_bad_name_or_a_bad_replacement_changes_nothing(client):
    client.load(models.add(3), "steady")
    with pytest.raises(cotile.InvalidArgument, match="no model name"):
        client.load(models.add(3), "../steady")
    with pytest.raises(cotile.InvalidModel):
        client.load(b"not a model", "steady")
    assert client.model("steady").run(ZERO)["y"] == 3
    client.unload("steady")
    with pytest.raises(cotile.NotFound):
        client.unload("steady")


def test_naming_the_same_model_with_other_bounds_changes_them(client):
    for most in (8, 2):
        client.load(models.add(3), "bounded", bounds={"n": (1, most)})
    with pytest.raises(cotile.InvalidArgument, match="bound"):
        client.model("bounded").run({"x": np.zeros(4, np.float32)})
    client.unload("bounded")


def test_configured_models_follow_the_file_at_each_reload(start, tmp_path):
    config, path = tmp_path / "cotile.toml", tmp_path / "add.onnx"
    path.write_bytes(models.add(1))
    models.save_external(models.matmul(), tmp_path / "big" / "model.onnx")
    config.write_text('[models]\nadder = "add.onnx"\nlost = "lost.onnx"\nbig = {path = "big", batching = true}\n')
    daemon = start("--config", config)
    with Load(daemon, lambda client: client.model("adder")) as load, daemon.connect() as client:
        x = models.weights(2, 16)
        np.testing.assert_allclose(client.model("big").run({"x": x})["y"], models.matmul_of(x), atol=1e-5)
        with pytest.raises(cotile.NotFound, match="could not be loaded") as refusal:
            client.model("lost")
        assert str(tmp_path) not in str(refusal.value) and "lost.onnx" in client.status()["warnings"][0]
        with pytest.raises(cotile.PermissionDenied, match="configuration"):
            client.unload("adder")

        path.write_bytes(models.add(2))
        config.write_text('models.adder = "add.onnx"\n')
        reload(daemon)
        until(lambda: load.latest == [2, 2])
        assert names(daemon) == ["adder"] and not client.status()["warnings"]

        path.write_bytes(b"half a file")
        reload(daemon)
        until(lambda: client.status()["warnings"])
        load.advance()
        assert load.latest == [2, 2]


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    config = tmp_path_factory.mktemp("roomy") / "cotile.toml"
    config.write_text("")
    with Daemon("--config", config) as own:
        yield own, config
        assert not internal_errors(own)


@pytest.mark.parametrize("setting", ["model_idle = 0.2", "memory_pressure = 1"])
def test_a_model_that_nobody_holds_is_unloaded_and_its_memory_returns(roomy, setting):
    if "pressure" in setting and psutil.virtual_memory().percent < 1:
        pytest.skip("needs a host whose memory is 1% full")
    daemon, config = roomy
    config.write_text("memory_pressure = 100")
    reload(daemon)
    with daemon.connect() as client:
        held = client.load(models.add(3))
        held.run(ZERO)
        worker = psutil.Process(daemon.worker())
        before = worker.memory_info().rss
        with client.load(models.matmul(3000)) as large:  # 36 MB
            large.run({"x": models.weights(1, 3000)})
        assert len(client.status()["models"]) == 2 and worker.memory_info().rss > before + 30e6
        config.write_text(setting)
        reload(daemon)
        until(lambda: [copy["digest"] for copy in client.status()["models"]] == [held.digest])
        until(lambda: worker.memory_info().rss < before + 10e6)
        assert held.run(ZERO)["y"] == 3
