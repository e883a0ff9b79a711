"""Broken states show in the status, the doctor, the metrics and systemd's status line, until their causes are gone."""

import ctypes
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import urllib.request
from contextlib import closing, suppress

import numpy as np
import pytest
from typer.testing import CliRunner

import cotile
from cotile._cli import app
from cotiled.front.advice import advice_for
from tests import models
from tests.conftest import internal_errors
from tests.daemon import Daemon, until

ZERO = {"x": np.zeros(1, np.float32)}
PTRACE_SEIZE = 0x4206


class Watched(Daemon):
    """A daemon with a configuration file and metrics, which takes the test for systemd."""

    def __init__(self, *flags):
        super().__init__("--metrics-listen", "127.0.0.1:0", *flags)
        self.config, self.line = self.folder / "cotile.toml", ""
        self.config.write_text("")
        self.manager = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.env = {"NOTIFY_SOCKET": str(self.folder / "notify"), "COTILE_CONFIG": str(self.config)}
        self.env["PYTHONPATH"] = str(self.folder)
        self.manager.bind(self.env["NOTIFY_SOCKET"])

    def close(self):
        self.manager.close()
        super().close()

    def status_line(self):
        with suppress(BlockingIOError):
            while message := self.manager.recv(4096, socket.MSG_DONTWAIT).decode():
                self.line = message.partition("STATUS=")[2] or self.line
        return self.line

    def command_line(self, *words):
        return CliRunner().invoke(app, [*words, "--address", self.address])

    def reload(self, text):
        self.status_line()  # The socket holds only a few messages.
        self.config.write_text(text)
        return self.command_line("reload")

    def shows(self, kind=None, words=""):
        """Checks that there is this one warning, or none, wherever warnings are shown. Returns its text."""
        status = self.status()
        assert [detail["kind"] for detail in status["warning_details"]] == [kind] * bool(kind)
        assert words in "".join(status["warnings"]) and words in self.command_line("status").output
        url = f"http://127.0.0.1:{self.events('serving metrics')[0]['port']}/metrics"
        metrics = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url).read().decode()
        assert re.findall(r'^cotile_warning{kind="(\w+)"} 1', metrics, re.MULTILINE) == [kind] * bool(kind)
        assert f"\ncotile_warnings {int(bool(kind))}" in metrics
        until(lambda: words in self.status_line() and self.line.startswith("1 warning" if kind else "Serving"))
        return "".join(status["warnings"])


@pytest.fixture(scope="module")
def watched():
    with Watched("--listen", "127.0.0.1:0") as daemon:
        yield daemon
        assert not internal_errors(daemon)


def test_a_device_that_cannot_be_opened_shows_until_a_reload_has_opened_it(watched):
    (broken := watched.folder / "onnxruntime.py").write_text("raise ImportError")
    with pytest.raises(cotile.Unsupported):
        watched.connect("cpu")
    watched.shows("device", "ort:cpu cannot be opened")
    broken.unlink()
    assert watched.reload("").exit_code == 0 and not watched.status()["warnings"]


def test_a_failed_reload_and_a_setting_that_waits_show_until_they_are_mended(watched):
    with pytest.raises(cotile.InvalidArgument, match=r"not reloaded.*max_memroy"):
        raise watched.reload("max_memroy = 1").exception
    assert re.search(r"max_memroy.*`.*systemctl .*reload ", watched.shows("reload", "was not reloaded"))
    assert "max_memroy" not in watched.line
    with cotile.connect(address := f"127.0.0.1:{watched.events('listening on TCP')[0]['port']}", "") as guest:
        assert "not reloaded" in (told := json.dumps(guest.status())) and str(watched.folder) not in told
    assert isinstance(CliRunner().invoke(app, ["reload", "--address", address]).exception, cotile.PermissionDenied)

    done = watched.reload("lts = true\nmax_batch = 7")
    assert done.exit_code == 0 and "changed max_batch" in done.stdout and "lts waits for a restart" in done.stderr
    assert re.search(r"`.*systemctl .*restart ", watched.shows("restart", "the change to lts waits"))
    watched.config.write_text("")
    watched.process.send_signal(signal.SIGHUP)
    until(lambda: not watched.status()["warnings"])
    watched.shows()


def test_a_named_model_that_cannot_open_or_has_lost_its_files_shows_until_it_is_back(watched):
    done = watched.reload('models.embed = "embed.onnx"')
    assert done.exit_code == 1 and "embed.onnx" in done.stderr
    watched.shows("model", "'embed' could not be loaded")
    (watched.folder / "embed.onnx").write_bytes(models.add(3))
    assert watched.command_line("reload").exit_code == 0 and not watched.status()["warnings"]
    with watched.connect() as client:
        client.load(models.add(3), name="given")
        shutil.rmtree(watched.cache)
        assert len(client.status()["warnings"]) == 2
        assert watched.command_line("reload").exit_code == 0
        assert "`cotile load FILE --name given`" in watched.shows("model", "'given' have gone")
        client.load(models.add(3), name="given")
        assert not client.status()["warnings"]


def test_a_cache_that_cannot_be_written_shows(watched):
    watched.cache.mkdir(exist_ok=True)
    watched.cache.rename(aside := watched.folder / "aside")
    watched.cache.touch()
    assert "storage" in {detail["kind"] for detail in watched.status()["warning_details"]}
    watched.cache.unlink()
    aside.rename(watched.cache)
    assert not watched.status()["warnings"]


@pytest.mark.slow
def test_a_stuck_process_and_a_model_that_did_not_come_back_show_until_they_are_mended(watched):
    def warnings():
        return "\n".join(watched.status()["warnings"])

    assert watched.reload("").exit_code == 0
    with watched.connect() as client:
        client.load(models.add(3), name="given")
    # A parent cannot reap a child that another process traces, just as it cannot reap one that is stuck in a driver.
    if ctypes.CDLL(None).ptrace(PTRACE_SEIZE, pid := watched.worker(), None, None):
        pytest.skip("this machine does not allow ptrace")
    broken = watched.folder / "sitecustomize.py"
    broken.write_text("import sys\nif 'cotiled.tile' in sys.orig_argv: sys.modules['onnxruntime'] = None")
    try:
        os.kill(pid, signal.SIGKILL)
        until(lambda: "'given' did not come back" in warnings())
        broken.unlink()
        assert watched.reload("").exit_code == 0
        watched.shows("device", f"the killed process {pid} is stuck")
    finally:
        os.waitpid(pid, 0)
    assert not warnings()


def test_a_planned_stop_is_no_lost_worker_and_says_who_starts_the_daemon_again(watched):
    clients = [watched.connect("cpu", transport, reconnect=0) for transport in ("direct", "grpc")]
    held = [(client.alloc(4), client.load(models.add(3))) for client in clients]
    lost = watched.events("a worker was lost")
    os.kill(watched.worker(), signal.SIGTERM)  # As `scancel` does, to all of a job's processes.
    assert all(model.run(ZERO)["y"] == 3 for _, model in held)
    assert re.search(r"leaves it down until you run `.*systemctl .*start ", watched.command_line("stop").stdout)
    assert watched.process.wait() == 0 and watched.events("a worker was lost") == lost
    for client, (buffer, _) in zip(clients, held, strict=True):
        with client, pytest.raises(cotile.DeviceLost, match=r"^the daemon was stopped or restarted"):
            buffer.read()


def test_a_missing_device_shows_and_fails_the_doctor():
    with Watched("--only-device", "cuda:0") as daemon:
        until(lambda: daemon.status()["warnings"])
        assert "the drivers are 'ort'" in daemon.shows("device", "cuda:0, the daemon's only_device, is missing")
        assert until(lambda: daemon.events("a warning began"))[0]["kind"] == "device"
        doctor = daemon.command_line("doctor")
        assert doctor.exit_code == 1 and re.search(r"^problem +daemon +cuda:0.*\n +fix: ", doctor.stdout, re.MULTILINE)


def test_the_journal_gets_priorities_and_a_redirected_log_none():
    ours, journal = socket.socketpair()
    with ours, journal, closing(Daemon("--max-cache", "lots")) as daemon:
        stream = os.fstat(journal.fileno())
        environment = os.environ | {"JOURNAL_STREAM": f"{stream.st_dev}:{stream.st_ino}"}
        subprocess.run(daemon.command, stderr=journal, env=environment)
        assert ours.recv(4096).startswith(b"<3>cotiled: --max-cache")
        assert subprocess.run(daemon.command, capture_output=True, env=environment).stderr.startswith(b"cotiled: ")


@pytest.mark.parametrize(
    ("environment", "groups", "started_by", "restart"),
    [
        ({"SYSTEMD_EXEC_PID": "7"}, "0::/system.slice/cotiled.service", "systemd", "`sudo systemctl restart cotiled`"),
        (
            {"NOTIFY_SOCKET": "/n"},
            "2:cpu:/other.service\n1:name=systemd:/system.slice/system-cotiled.slice/cotiled@sycl:gpu.0.service",
            "systemd",
            "`sudo systemctl restart cotiled@sycl:gpu.0`",
        ),
        (
            {"SYSTEMD_EXEC_PID": "7", "MANAGERPID": "5"},
            "0::/user.slice/user-9.slice/user@9.service/app.slice/mine.service",
            "systemd",
            "`systemctl --user restart mine`",
        ),
        ({"SYSTEMD_EXEC_PID": "6", "INVOCATION_ID": "a"}, "0::/app.slice/terminal.service", "hand", "the command"),
        ({"COTILED_AUTOSTARTED": "1"}, "", "client", "the next client"),
        ({"COTILED_AUTOSTARTED": "1", "SLURM_JOB_ID": "3"}, "0::/slurmd.service", "job", "`cotile start`"),
    ],
)
def test_the_advice_fits_how_the_daemon_was_started(environment, groups, started_by, restart):
    advice = advice_for(environment, 7, groups, "", journal=False)
    assert advice.started_by == started_by and restart in advice.restart
