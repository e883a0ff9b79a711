"""Loading models as users have them, sound or not."""

import os
import shutil
import sys

import numpy as np
import onnx
import pytest

import cotile
from tests import models
from tests.compile.support import Terminal, X, check, external, half_made, total
from tests.daemon import until


def test_a_second_load_sends_no_bytes_and_a_changed_weight_only_its_file(daemon, transport, tmp_path):
    seed = 40 + len(transport)
    source = models.save_external(models.matmul(seed=seed), tmp_path / "m.onnx")
    for change, sent in ((0, None), (0, 0), (100, (tmp_path / "weights.bin").stat().st_size)):
        (tmp_path / "weights.bin").write_bytes(models.weights(16, 16, seed=seed + change).tobytes())
        before = daemon.status()["totals"]
        with daemon.connect(transport=transport) as client:
            check(client.load(source), seed + change)
        assert sent in (None, total(daemon, "uploaded_bytes") - before["uploaded_bytes"])
        assert total(daemon, "compiles") - before["compiles"] == (sent != 0)


def test_links_into_a_hugging_face_cache_load(client, tmp_path):
    models.save_external(models.matmul(seed=5), tmp_path / "model.onnx", "model.onnx_data")
    (snapshot := tmp_path / "snapshots" / "main" / "onnx").mkdir(parents=True)
    (tmp_path / "blobs").mkdir()
    for name, blob in (("model.onnx", "0a"), ("model.onnx_data", "1b")):
        (tmp_path / name).rename(tmp_path / "blobs" / blob)
        (snapshot / name).symlink_to(f"../../../blobs/{blob}")
    check(client.load(snapshot / "model.onnx"), seed=5)


def test_external_data_in_a_subfolder_loads_and_a_model_in_bytes_finds_none(client, tmp_path, monkeypatch):
    model, data = external(models.matmul(seed=6), location="./data/w", offset=8)
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "w").write_bytes(bytes(8) + data)
    onnx.save(model, tmp_path / "m.onnx")
    monkeypatch.chdir(tmp_path)
    check(client.load("m.onnx"), seed=6)
    with pytest.raises(cotile.InvalidModel, match="load it by its path"):
        client.load(model.SerializeToString())


@pytest.mark.parametrize(
    ("location", "error", "words"),
    [
        ("../outside", cotile.InvalidModel, "not a file inside its folder"),
        ("{folder}/outside", cotile.InvalidModel, "not a file inside its folder"),
        ("link", cotile.InvalidModel, "leads out of its folder"),
        ("pipe", cotile.InvalidModel, "not a regular file"),
        ("absent", cotile.NotFound, "absent"),
        ("short", cotile.InvalidModel, "1000 bytes, shorter than the 1024"),
    ],
)
def test_unsound_external_data_is_refused_and_nothing_outside_is_sent(daemon, client, tmp_path, location, error, words):
    model, data = external(models.matmul(seed=7), location=location.format(folder=tmp_path))
    (folder := tmp_path / "model").mkdir()
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    (tmp_path / "outside").write_bytes(data)
    (folder / "link").symlink_to("../outside")
    (folder / "short").write_bytes(data[:1000])
    os.mkfifo(folder / "pipe")
    with pytest.raises(error, match=words):
        client.load(folder / "m.onnx")
    stored = daemon.cache.glob("models-v1/*/data")
    assert data not in [path.read_bytes() for path in stored if path.stat().st_size == len(data)]


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"<html>Not Found</html>", "not an ONNX model"),
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
        (models.matmul()[:600], "truncated"),
        (models.parse("g (float[1] x) => (float[1] y) { y = Relu(x) }", opset=99), "opset is too new"),
        (models.parse("g (float[1] x) => (float[1] y) { y = Unheard(x) }"), "Unheard"),
        (models.parse("g (bfloat16[1] x) => (bfloat16[1] y) { y = Tan(x) }", opset=22), "Tan"),
    ],
    ids=["html", "empty", "lfs", "truncated", "opset", "operator", "kernel"],
)
def test_a_bad_model_gets_an_error_that_names_the_cause_and_no_server_path(daemon, client, data, words):
    good, worker = client.load(models.matmul()), daemon.worker()
    with pytest.raises((cotile.InvalidModel, cotile.CompileError), match=words) as caught:
        client.load(data)
    for secret in (str(daemon.folder), sys.prefix, ".work", "cotile-main"):
        assert secret not in str(caught.value)
    check(good)
    assert daemon.worker() == worker and not half_made(daemon.cache)


def test_an_initializer_that_is_also_an_input_may_be_left_out_or_supplied(client, tmp_path):
    model = models.parse("g (float[2] x, float[2] b) => (float[2] y) { y = Add(x, b) }", b=np.float32([10, 20]))
    for given in (model, models.save_external(model, tmp_path / "m.onnx")):
        loaded, x = client.load(given), np.float32([1, 2])
        assert loaded.run({"x": x})["y"].tolist() == [11, 22]
        assert loaded.run({"x": x, "b": x})["y"].tolist() == [2, 4]
        assert loaded.run({"x": x})["y"].tolist() == [11, 22]


def test_one_client_unloads_or_exits_and_another_never_notices(start, transport):
    daemon = start("--model-idle", 0)

    def holders():
        return [model["clients"] for model in daemon.status()["models"]]

    with daemon.connect(transport=transport) as client, daemon.connect(transport=transport) as leaving:
        ours, theirs = client.load(models.COUNT), [leaving.load(models.COUNT, name="count"), leaving.load(models.COUNT)]
        assert holders() == [2]
        running = client.queue().run(ours, models.count(200_000))
        leaving.unload("count")
        theirs[0].close()
        leaving.close()
        until(lambda: holders() == [1])
        assert running.result() and ours.run(models.count(3))["y"] == [3]
        assert len(daemon.events("loaded")) == 1
        ours.close()
        until(lambda: holders() == [])


@pytest.mark.slow
def test_a_model_over_2_gb_loads_from_another_directory_with_a_progress_bar(start, tmp_path):
    if shutil.disk_usage(tmp_path).free < 8 << 30:
        pytest.skip("this machine lacks 8 GiB of free disk")
    rows, text = 2**25 + 2**18, "g (int64[n] index) => (float[n,16] y) { y = Gather(table, index) }"
    model, _ = external(models.parse(text, table=X), location="table.bin")
    model.graph.initializer[0].dims[0] = rows
    onnx.save(model, tmp_path / "big.onnx")
    with open(tmp_path / "table.bin", "wb") as file:
        file.seek((rows - 2) * 64)
        file.write(X.tobytes())
    code = f"""if True:
        import cotile, re, sys
        y = cotile.connect().load(sys.argv[1]).run({{"index": [0, {rows - 1}]}})["y"]
        peak = re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
        print("got", y[:, 0].tolist(), "streamed" if int(peak) < 500_000 else "held whole")
    """
    with Terminal(start(), "-c", code, tmp_path / "big.onnx", cwd="/") as terminal:
        shown = terminal.read()
    assert f"got {[0.0, X[1, 0].item()]} streamed" in shown
    assert "big.onnx: sending" in shown and "%" in shown
