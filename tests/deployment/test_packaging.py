"""The distribution, as someone outside the checkout gets it."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import zipfile
from email import message_from_bytes
from importlib.metadata import requires
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from protos.generate import generate
from tests import models

ROOT = Path(__file__).parents[2]


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_committed_generated_code_is_current(tmp_path):
    generate(tmp_path)
    made = {path.relative_to(tmp_path): path.read_bytes() for path in tmp_path.rglob("*_pb2.py*")}
    committed = {path.relative_to(ROOT / "protos"): path.read_bytes() for path in ROOT.glob("protos/*/v1/*_pb2.py*")}
    assert made
    assert made == committed, "run `make protos`"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the source distribution, so that this has to be whole too."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT)
    return next(folder.glob("*.whl"))


def metadata_of(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return message_from_bytes(archive.read(next(n for n in archive.namelist() if n.endswith("/METADATA"))))


@pytest.mark.slow
def test_the_base_install_is_the_client_alone(wheel):
    metadata = metadata_of(wheel)
    base = " ".join(line for line in metadata.get_all("Requires-Dist") if "extra ==" not in line)
    assert "grpcio" in base
    assert not any(name in base for name in ("onnx", "structlog", "psutil"))
    assert sorted(metadata.get_all("Provides-Extra")) == [
        "cuda",
        "daemon",
        "daemon-base",
        "http",
        "openvino",
        "qnn",
        "sycl",
    ]


@pytest.mark.parametrize("extra", ["cuda", "daemon", "openvino", "qnn", "sycl"])
def test_each_extra_brings_the_daemon_and_one_wheel_of_onnxruntime(wheel, extra):
    needs = map(Requirement, metadata_of(wheel).get_all("Requires-Dist"))
    names = {need.name for need in needs if need.marker and need.marker.evaluate({"extra": extra})}
    assert "structlog" in names
    assert names & {"onnxruntime", "onnxruntime-gpu"} == {"onnxruntime-gpu" if extra == "cuda" else "onnxruntime"}


def test_the_daemon_takes_no_grpc_service_that_needs_a_newer_protobuf_than_tritonclient_allows():
    ours = {
        each.name: each.specifier
        for each in map(
            Requirement,
            tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["daemon-base"],
        )
    }
    [theirs, *_] = [each.specifier for each in map(Requirement, requires("tritonclient")) if each.name == "protobuf"]
    for name in ("grpcio-reflection", "grpcio-health-checking"):
        assert "7.35.1" in theirs or "1.82.1" not in ours[name]  # The first that needs protobuf 7.


SERVE_AND_RUN = """
import sys, cotile, cotile_proto
assert cotile.__file__.startswith(sys.prefix) and cotile_proto.__file__.startswith(sys.prefix)
print(cotile.InferenceSession(sys.argv[1]).run(None, {"x": [1, 2]})[0].tolist())
"""


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.slow
def test_an_installation_outside_the_checkout_serves_a_model(source, wheel, tmp_path_factory):
    if source == "git" and not (shutil.which("git") and (ROOT / ".git").exists()):
        pytest.skip("this needs git, and a checkout")
    home = tmp_path_factory.mktemp("i")
    run(sys.executable, "-m", "venv", "--without-pip", home / "venv")
    # The libraries are this environment's. Its own cotile, which a .pth file brings in, is not.
    (next(home.glob("venv/lib/*/site-packages")) / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    python, requirement = home / "venv/bin/python", wheel if source == "wheel" else f"git+file://{ROOT}"
    run(python, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--ignore-installed", requirement)
    (home / "add.onnx").write_bytes(models.add())
    places = {"XDG_RUNTIME_DIR": str(home), "XDG_CACHE_HOME": str(home), "COTILE_IDLE_EXIT": "20"}
    options = {"cwd": home, "env": os.environ | places | {"COTILE_AUTOSTART": "1"}}
    assert run(python, "-c", SERVE_AND_RUN, "add.onnx", **options) == "[2.0, 3.0]\n"
    assert run(home / "venv/bin/cotile", "stop", **options) == "stopped\n"
    assert run(home / "venv/bin/cotiled", "--version", **options).startswith("cotiled ")
