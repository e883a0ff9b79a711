"""Named models, and the unloading of those that nobody holds."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import cotile
from tests import models
from tests.conftest import internal_errors
from tests.daemon import Daemon, until
from tests.load import Load, reload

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
