"""`cotile status`, `devices`, `policy`, `stop`, `top`, `doctor` and the help."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest
import typer.main
from typer.testing import CliRunner

from cotile._cli import app
from cotile_proto import paths
from tests import models
from tests.daemon import Daemon, alive, until

#: Markup, a terminal's commands, a new line and a change of direction.
HOSTILE = "[red]\x1b[2J\n\u202e[/x]"
SHOWN = r"[red]\x1b[2J\n\u2"


@pytest.fixture(scope="module")
def busy(tmp_path_factory):
    """A daemon with this process as its client, under a hostile name and with a model under another."""
    (path := tmp_path_factory.mktemp("model") / HOSTILE.replace("/", "")).write_bytes(models.add())
    with Daemon() as daemon, pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [path.name])
        with daemon.connect() as client:
            patch.undo()
            daemon.model = client.load(path)
            daemon.model.run({"x": np.zeros(1, np.float32)})
            yield daemon


def cli(daemon, *arguments):
    result = CliRunner().invoke(app, [*arguments, "--address", daemon.address], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_status_tells_models_of_one_file_name_apart_and_names_a_client_by_its_module(start, tmp_path):
    daemon, folders = start(), ["models--org--embed/snapshots/" + "a" * 40 + "/onnx", "rank/1", "rank/2", "solo"]
    paths = [tmp_path / folder / ("own.onnx" if folder == "solo" else "model.onnx") for folder in folders]
    for amount, path in enumerate(paths):
        path.parent.mkdir(parents=True)
        path.write_bytes(models.add(amount))
    (tmp_path / "solo" / "__main__.py").write_text("import cotile; c = cotile.connect(device='cpu'); print(c.status())")
    with daemon.connect() as client:
        held = [client.load(path) for path in paths]
        labels = [re.sub(r"\(\w{6}\)", "(DIGEST)", model["label"]) for model in client.status()["models"]]
        assert labels == ["org/embed/model.onnx", *["rank/model.onnx (DIGEST)"] * 2, "own.onnx"]
        assert len({line.split("ort:cpu")[0] for line in cli(daemon, "status").splitlines()[-4:]}) == len(held)
    assert "'name': 'solo'" in daemon.python("-m", "solo", cwd=tmp_path).stdout


def test_every_command_has_help():
    commands = typer.main.get_command(app).commands
    assert {
        *["status", "devices", "load", "unload", "run", "compile", "cache", "policy", "top", "doctor", "exec", "stop"]
    } <= commands.keys()
    overview = CliRunner().invoke(app, ["--help"]).stdout
    for name, command in commands.items():
        result = CliRunner().invoke(app, [name, "--help"])
        assert result.exit_code == 0 and command.help.split()[0] in result.stdout
        assert f"  {name} " in overview


def test_status_as_json_has_the_promised_fields(busy):
    status = json.loads(cli(busy, "status", "--json"))
    assert (status["pid"], status["policy"]) == (busy.process.pid, {"lts": False, "sync_each_submission": False})
    assert [(device["name"], device["worker_pid"]) for device in status["devices"]] == [("ort:cpu", busy.worker())]
    assert os.getpid() in [client["pid"] for client in status["clients"]]
    assert [model["device"] for model in status["models"]] == ["ort:cpu"]
    assert status["memory"]["allocated_bytes"] == 0


@pytest.mark.parametrize("command", [["status"], ["top", "--interval", "0.1"]])
def test_hostile_names_stay_text(busy, command):
    text = cli(busy, *command)
    assert text.count(SHOWN) == 2 and str(os.getpid()) in text
    assert all(line.isprintable() for line in text.split("\n"))


def test_devices_lists_the_cpu(daemon):
    assert re.search(r"^ort:cpu +cpu +run", cli(daemon, "devices"), re.MULTILINE)
    assert json.loads(cli(daemon, "devices", "--json"))[0]["name"] == "ort:cpu"


def test_policy_shows_and_switches(busy):
    assert cli(busy, "policy", "--sync-each-submission", "on") == "lts off, sync-each-submission on\n"
    assert json.loads(cli(busy, "policy", "--json"))["sync_each_submission"] is True
    assert cli(busy, "policy", "--sync-each-submission", "off") == "lts off, sync-each-submission off\n"


def test_stop_returns_when_the_daemon_has_gone_and_then_the_commands_say_so(start):
    daemon = start()
    assert cli(daemon, "stop") == "stopped\n"
    assert not alive(daemon.process.pid) and daemon.process.wait() == 0
    result = daemon.cli("status", env={"COTILE_AUTOSTART": "1"})
    assert result.returncode == 1 and result.stderr.startswith("cotile: ") and result.stderr.count("\n") == 1
    result = CliRunner().invoke(app, ["doctor", "--address", daemon.address])
    assert result.exit_code == 1 and re.search(r"^problem +daemon .*\n +fix: start it", result.stdout, re.MULTILINE)


def test_doctor_reports_a_running_daemon(daemon):
    result = CliRunner().invoke(app, ["doctor", "--json", "--address", daemon.address])
    good = {finding["topic"]: finding["text"] for finding in json.loads(result.stdout) if finding["level"] == "ok"}
    assert f"pid {daemon.process.pid}" in good["daemon"] and "ort:cpu" in good["devices"]
    assert "onnxruntime" in good["drivers"]


@pytest.mark.skipif(any(map(os.path.exists, (paths.SYSTEM_CONFIG, paths.SYSTEM_SOCKET))), reason="a system daemon")
def test_doctor_needs_neither_a_daemon_nor_its_libraries_and_starts_none(tmp_path_factory):
    folder = tmp_path_factory.mktemp("d")
    code = (
        "import sys; sys.modules.update(dict.fromkeys(['cotiled', 'onnx', 'onnxruntime', 'psutil', 'structlog']));"
        "from cotile._cli import main; main()"
    )
    environment = os.environ | {"XDG_RUNTIME_DIR": str(folder), "COTILE_AUTOSTART": "1"}
    result = subprocess.run([sys.executable, "-c", code, "doctor"], env=environment, capture_output=True, text=True)
    assert re.search(r"^note +daemon +none is running", result.stdout, re.MULTILINE), result.stderr
    assert not list(folder.iterdir())


@pytest.mark.skipif(not shutil.which("tmux"), reason="tmux is not installed")
def test_top_in_a_terminal_shows_live_rates_and_quits_on_q(busy):
    def tmux(*arguments):
        command = ["tmux", "-f", "/dev/null", "-S", busy.folder / "tmux", *arguments]
        return subprocess.run(command, capture_output=True, text=True).stdout

    def shows_requests():
        busy.model.run({"x": np.zeros(1, np.float32)})
        row = rf"^{re.escape(SHOWN)}\S*\s+{os.getpid()} +\S+ +ort:cpu +(\d+ +)?[1-9]\d* +\d+% "
        return re.search(row, tmux("capture-pane", "-p"), re.MULTILINE)

    top = shlex.join([sys.executable, "-m", "cotile", "top", "--interval", "0.3", "--address", busy.address])
    tmux("new-session", "-d", "-x", "80", "-y", "24", f"{top}; echo status $? $(stty -a | grep -o '.icanon'); cat")
    try:
        until(shows_requests)
        tmux("send-keys", "q")
        until(lambda: tmux("capture-pane", "-p").strip() == "status 0 icanon")
    finally:
        tmux("kill-server")
