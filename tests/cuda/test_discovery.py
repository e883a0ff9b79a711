"""Which CUDA devices there are, and why there is none."""

import json
import subprocess
import sys
from importlib import metadata

import numpy as np
import pytest

import cotile
from cotile_proto.hardware import NVIDIA, accelerator_vendors
from tests.cuda.models import CPU, CUDA, PRODUCT, W, X

DISCOVER = """
from cotiled.config.settings import Settings
from cotiled.drivers.loader import discover
found = discover("ort", Settings())
print(*(device.name for device in found.devices))
print(*found.problems, sep="\\n")
"""


def test_this_environment_has_no_cpu_wheel():
    assert {each.name for each in metadata.distributions() if "onnxruntime" in each.name} == {"onnxruntime-gpu"}


def test_a_host_without_a_gpu_lists_none_and_runs_on_the_cpu_with_a_warning(start):
    daemon = start(LD_LIBRARY_PATH="", PYTHONPATH="", CUDA_VISIBLE_DEVICES="")  # The mask is for a host with one.
    listed = daemon.cli("devices", "--json")
    assert [device["name"] for device in json.loads(listed.stdout)] == ["ort:cpu"]
    why = "NVIDIA's driver" if NVIDIA in accelerator_vendors() else "this host has no NVIDIA GPU"
    assert f"ort:cuda: {why}" in listed.stderr
    with pytest.warns(UserWarning, match=f"no {CUDA}, so this session runs on ort:cpu"):
        session = cotile.InferenceSession(PRODUCT, providers=[CUDA, CPU], address=daemon.address)
    assert session.get_providers() == [CPU]
    np.testing.assert_allclose(session.run(None, {"x": X})[0], X @ W, atol=1e-6)
    with pytest.raises(cotile.NotFound, match=f"ort:cuda: {why}"):
        daemon.connect("cuda").load(PRODUCT)


def test_four_gpus_are_listed_without_a_context_and_four_ranks_get_one_each(start, tmp_path):
    daemon = start()
    listed = daemon.cli("devices", "--json")
    gpus = [device for device in json.loads(listed.stdout) if device["type"] == "gpu"]
    assert [(gpu["name"], gpu["location"]) for gpu in gpus] == [(f"ort:cuda.{i}", f"0000:a{i}:00.0") for i in range(4)]
    assert (gpus[0]["description"], int(gpus[0]["limits"]["memory_bytes"])) == ("Stub GPU", 1 << 30)
    assert gpus[0]["runtime"]["driver"].endswith("CUDA 13.0")
    assert "ort:tensorrt: it is not offered" in listed.stderr
    assert ("without cuDNN" in listed.stderr) == (gpus[0]["details"]["cudnn"] == "missing")
    assert not daemon.calls("context")

    (model := tmp_path / "model.onnx").write_bytes(PRODUCT)
    code = f"""
import os, sys, cotile, numpy
os.environ["LOCAL_RANK"] = sys.argv[2]
session = cotile.InferenceSession(sys.argv[1], providers={[CUDA, CPU]}, tile="rank")
[y] = session.run(None, dict(x=numpy.ones((1, 8), "f")))
print(session.get_provider_options()["{CUDA}"]["device_id"], y.sum())
"""
    ranks = [daemon.spawn(code, model, rank) for rank in range(4)]
    for rank, process in enumerate(ranks):
        index, total = process.communicate(timeout=150)[0].split()
        assert (int(index), float(total)) == (rank, pytest.approx(W.sum(), abs=0.02))
    workers = {daemon.worker(f"ort:cuda.{rank}"): rank for rank in range(4)}
    assert {call.pid: call.gpu for call in daemon.calls("product")} == workers
    assert {call[:2] for call in daemon.calls("context")} == set(workers.items())


@pytest.mark.parametrize(
    ("settings", "devices", "cause"),
    [
        ({"PYTHONPATH": ""}, 0, "libcublasLt.so.13: cannot open shared object file"),
        ({"STUB_VERSION": "12040"}, 0, "supports CUDA 12.4, and onnxruntime-gpu"),
        ({"STUB_INIT_ERROR": "803"}, 0, "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"),
        ({"CUDA_VISIBLE_DEVICES": "-1"}, 0, "CUDA_VISIBLE_DEVICES is '-1'"),
        ({"STUB_CAPABILITY": "70"}, 0, "compute capability 7.0, and CUDA 13 needs 7.5"),
        ({"STUB_PROHIBITED": "3"}, 3, "GPU 3 (Stub GPU) is in the compute mode PROHIBITED"),
    ],
)
def test_what_cannot_start_is_no_device_and_each_cause_is_given(daemon, settings, devices, cause):
    command, environment = [sys.executable, "-c", DISCOVER], daemon.env | {"ORT_DISABLE_TELEMETRY": "1"} | settings
    output = subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout
    names, *problems = output.splitlines()
    assert len(names.split()) == devices
    assert any(problem.startswith("ort:cuda: ") and cause in problem for problem in problems), problems


def test_the_daemons_mask_chooses_and_numbers_the_gpus(start):
    daemon = start(CUDA_VISIBLE_DEVICES="3,1")
    with daemon.connect("cuda.1") as client:
        assert [device["location"] for device in client.devices()[1:]] == ["0000:a3:00.0", "0000:a1:00.0"]
        client.load(PRODUCT).run({"x": X})
    assert [call.gpu for call in daemon.calls("product")] == [1]


def test_both_wheels_at_once_are_refused_with_the_way_out(start, built, tmp_path):
    (tmp_path / "onnxruntime").symlink_to(built / "site/onnxruntime")
    for wheel in ("onnxruntime", "onnxruntime_gpu"):
        (folder := tmp_path / f"{wheel}-1.32.0.dist-info").mkdir()
        (folder / "RECORD").write_text("onnxruntime/__init__.py,,\n")
    assert "pip uninstall onnxruntime onnxruntime-gpu" in start(PYTHONPATH=tmp_path).cli("devices").stderr
