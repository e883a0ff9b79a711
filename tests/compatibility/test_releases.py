"""The two promises, against each earlier release as it was: its programs still run, and what it stored opens."""

import asyncio
import io
import pickle
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

import cotile
import cotile.aio
from tests import models, releases
from tests.compatibility import program
from tests.compatibility.program import X
from tests.daemon import Daemon

#: Each kind of value, in the spellings that the first release takes.
pytestmark = pytest.mark.slow

CONFIGURATION = """\ufeffFormat = 1\r
max-pool = "2 MB"\r
LTS = "off"\r
model_idle = "5 min"\r
socket_mode = "0600"\r
administrators = "root, @0"\r
log_level = "INFO"\r
[models]\r
configured = { path = "add5.onnx", batching = "yes", bounds = { n = "1,8" } }\r
"""


@pytest.fixture(scope="module", params=releases.ALL)
def release(request, tmp_path_factory):
    """The variables that make Python use the release."""
    if not releases.in_history(request.param):
        pytest.skip("this checkout lacks the git history that holds the release")
    return releases.install(request.param, tmp_path_factory.mktemp("release"))


@pytest.fixture(scope="module")
def old_daemon(release):
    with Daemon(env=release) as old:
        assert release["PYTHONPATH"] in Path(f"/proc/{old.process.pid}/environ").read_text()
        yield old


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "add.onnx").write_bytes(models.add())
    return tmp_path


def run_program(daemon, env, *arguments):
    done = daemon.python(program.__file__, *arguments, env=env)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith(env.get("PYTHONPATH", str(releases.ROOT)))


def test_the_releases_client_works_with_this_daemon(daemon, release, transport, folder):
    run_program(daemon, release, transport, "use", folder)


def test_this_client_works_with_the_releases_daemon(old_daemon, transport, folder):
    run_program(old_daemon, {}, transport, "use", folder)


def test_the_releases_configuration_store_names_cache_and_packages_open(start, release, folder):
    (folder / "add5.onnx").write_bytes(models.add(5))
    (folder / "cotile.toml").write_bytes(CONFIGURATION.encode())
    external = models.save_external(models.matmul(), folder / "external/model.onnx")
    targets = ["ort:cpu", *(["openvino:cpu"] if find_spec("openvino") else [])]
    daemon = start("--config", folder / "cotile.toml", env=release)
    assert daemon.cli("load", external, "--name", "kept", env=release).returncode == 0
    shipping = ("compile", folder / "add.onnx", "-o", folder / "shipped", *(f"--target={t}" for t in targets))
    assert daemon.cli(*shipping, env=release).returncode == 0
    with daemon.connect() as client:
        client.model("configured")
    daemon.stop()

    daemon.env = {}
    daemon.start()
    x = models.weights(2, 16)
    with daemon.connect() as client:
        assert client.model("configured").run({"x": X})["y"].tolist() == [5, 6, 7]
        for model in (client.model("kept"), client.load(external)):
            assert model.run({"x": x})["y"] == pytest.approx(models.matmul_of(x), abs=1e-5)
        totals = client.status()["totals"]
        assert (totals["uploaded_bytes"], totals["compiles"], totals["cache_hits"]) == (0, 0, 2)
        assert client.load(folder / "shipped").run({"x": X})["y"].tolist() == [1, 2, 3]
    assert daemon.cli("cache", "verify").returncode == 0


class Unpickler(pickle.Unpickler):
    """Notes the paths that a pickle names."""

    def __init__(self, data):
        super().__init__(io.BytesIO(data))
        self.paths = set()

    def find_class(self, module, name):
        self.paths.add(f"{module}.{name}")
        return super().find_class(program.__name__ if module == "__main__" else module, name)


def check_pickled(objects):
    client, (own, awaited) = objects["client"], objects["aio"]
    for model in (objects["model"], objects["named"]):
        assert type(model) is cotile.Model and model.run({"x": X})["y"].tolist() == [1, 2, 3]
    assert client.queue().run(objects["model"], {"x": X}).result(30)["y"].tolist() == [1, 2, 3]
    for session in (objects["session"], objects["subclass"]):
        assert session.run(None, {"x": X})[0].tolist() == [1, 2, 3]
        assert session.get_inputs() == [cotile.NodeArg("x", "tensor(float)", ["n"])]
        session.set_providers(["CPUExecutionProvider"])
    assert (objects["subclass"].note, objects["subclass"].get_session_options().graph_optimization_level) == ("mine", 1)
    assert asyncio.run(awaited.run({"x": X}))["y"].tolist() == [1, 2, 3]
    assert type(own) is cotile.aio.Client and asyncio.run(own.device()) == "ort:cpu"
    assert objects["plain"][:2] == [cotile.connect, cotile.LocalMemory(4)]
    if "kernels" in objects:
        kernels, built, kernel = objects["kernels"]
        (buffer := kernels.alloc(3)).write(X)
        with kernels.queue() as queue:
            queue.launch(built["twice"], 3, [buffer])
            queue.launch(kernel, 3, [buffer])
        assert buffer.read().tolist() == [0, 4, 8]


def test_what_the_release_pickled_loads_and_can_be_pickled_again(daemon, release, transport, folder):
    run_program(daemon, release, transport, "pickle", folder)
    objects = Unpickler((folder / "pickle").read_bytes()).load()
    check_pickled(objects)
    check_pickled(pickle.loads(pickle.dumps(objects)))


def test_new_pickles_name_only_paths_that_stay(daemon, folder):
    run_program(daemon, {}, "direct", "pickle", folder)
    unpickler = Unpickler((folder / "pickle").read_bytes())
    check_pickled(unpickler.load())
    public = {f"{module.__name__}.{name}" for module in (cotile, cotile.aio) for name in module.__all__}
    others = {path for path in unpickler.paths - public if not path.startswith("cotile._pickles.")}
    assert others == {"__main__.Subclass", "cotile_proto.errors.NotFound"}


@pytest.mark.parametrize("old_command", [True, False])
def test_a_session_that_was_pickled_under_exec_loads_under_exec(daemon, release, folder, old_command):
    made = "onnxruntime.InferenceSession('add.onnx')"
    write = f"import onnxruntime, pickle; pickle.dump({made}, open('pickle', 'wb'))"
    read = """import onnxruntime, pickle
session = pickle.load(open('pickle', 'rb'))
print(isinstance(session, onnxruntime.InferenceSession), session.run(None, {'x': [1]})[0])"""
    written = daemon.cli("exec", sys.executable, "-c", write, env=release if old_command else {}, cwd=folder)
    assert written.returncode == 0, written.stderr
    assert daemon.cli("exec", sys.executable, "-c", read, cwd=folder).stdout == "True [2.]\n"
