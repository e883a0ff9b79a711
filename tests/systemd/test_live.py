"""docs/systemd.md, followed to the letter under a live systemd. The tests go in order, on one host."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests import models
from tests.daemon import until
from tests.systemd.host import Host, own_group

MANUAL = (Path(__file__).parents[2] / "docs/systemd.md").read_text()
INSTALL, TRY = re.findall(r"```sh\n(.*?)```", MANUAL, re.DOTALL)[:2]
CONFIG = "/etc/cotile/cotile.toml"

#: Holds a model and a buffer through a restart.
CLIENT = """
import sys, numpy, cotile
client = cotile.connect(device="cpu")
model, buffer = client.load(bytes.fromhex(sys.argv[1])), client.alloc(4)
print(client.status()["pid"], flush=True)
input()
print(model.run({"x": numpy.zeros(1, "f")})["y"], client.status()["pid"], flush=True)
try:
    buffer.read()
except cotile.DeviceLost as error:
    print(error, flush=True)
"""


@pytest.fixture(scope="module")
def host():
    if os.geteuid() or subprocess.run(["unshare", "--user", "--mount", "--pid", "--fork", "true"]).returncode:
        pytest.skip("needs root, and user namespaces")
    if not own_group():
        pytest.skip("needs a kernel with version 1 of control groups")
    with Host() as live:
        live.run("for name in alice bob carol; do useradd -m -U $name; done")
        _, *steps = INSTALL.splitlines()
        live.run("\n".join([f"ln -s {sys.prefix} /opt/cotile", *steps]).replace("sudo ", ""))
        yield live


def shown(host, name, unit="cotiled"):
    return host.run(f"systemctl show --value -p {name} {unit}").stdout.strip()


def restart_under_a_client(host, user, restart, before=""):
    """Returns the daemon's pid afterwards, as a client that was connected throughout finds it."""
    with host.spawn(f"{before} /opt/cotile/bin/python -c '{CLIENT}' {models.add(3).hex()}", user) as client:
        first = client.stdout.readline().strip()
        restart()
        result, error = client.communicate("\n", 90)[0].splitlines()
    assert result.split()[0] == "[3.]" and result.split()[1] != first
    assert error.startswith("the daemon was stopped or restarted")
    return result.split()[1]


def test_a_member_of_both_groups_runs_models_and_kernels(host):
    output = host.run(TRY, "alice").stdout
    assert len(re.findall(r"^verdict +passed", output, re.MULTILINE)) == 2
    assert "may not" not in output and "problem" not in output and "`journalctl -u cotiled`" in output


def test_others_are_told_what_they_lack(host):
    assert "`sudo usermod -aG cotile bob`" in host.run("cotile status", "bob", check=False).stdout
    host.run("usermod -aG cotile bob")
    assert re.search(
        r"^note +access .*\n +fix: .*cotile-kernels", host.run("cotile doctor", "bob").stdout, re.MULTILINE
    )


def test_a_bad_file_fails_the_reload_and_shows_until_it_is_mended(host):
    host.run(f"sed -i '1i max_memroy = 1' {CONFIG}")
    assert host.run("systemctl reload cotiled", check=False).returncode
    until(lambda: shown(host, "StatusText").startswith("1 warning"))
    assert shown(host, "ActiveState") == "active"
    errors = host.run("journalctl --sync; journalctl -u cotiled -p err -o cat").stdout
    assert errors.count("max_memroy") == 2 and '"serving"' not in errors and "<3>" not in errors
    assert "`sudo systemctl reload cotiled`" in host.run("cotile status", "bob").stdout
    host.run(f"sed -i '1c lts = true' {CONFIG}; systemctl reload cotiled")
    until(lambda: "lts waits for a restart" in shown(host, "StatusText"))


def test_a_restart_applies_the_rest_and_is_no_lost_worker(host):
    assert restart_under_a_client(host, "bob", lambda: host.run("systemctl restart cotiled")) == shown(host, "MainPID")
    status = json.loads(host.run("cotile status --json").stdout)
    assert status["policy"]["lts"] and not status["warnings"]
    assert "a worker was lost" not in host.run("journalctl --sync; journalctl -u cotiled").stdout
    assert int(shown(host, "WatchdogTimestampMonotonic")) > int(shown(host, "ActiveEnterTimestampMonotonic"))


def test_cotile_stop_leaves_it_down(host):
    assert "`sudo systemctl start cotiled`" in host.run("cotile stop").stdout
    until(lambda: shown(host, "ActiveState") == "inactive")
    assert "`sudo systemctl start cotiled`" in host.run("cotile devices", "alice", check=False).stdout
    assert shown(host, "NRestarts") == "0"


def test_a_tiles_own_unit_serves_and_reloads(host):
    host.run("systemctl enable --now cotiled@ort:cpu; systemctl reload cotiled@ort:cpu")
    assert "unix:/run/cotile/ort:cpu.sock" in host.run("cotile devices", "alice", check=False).stdout
    assert "ort:cpu" in host.run("COTILE_ADDRESS=unix:/run/cotile/ort:cpu.sock cotile devices", "alice").stdout


def test_no_client_starts_a_daemon_in_place_of_a_users_unit(host):
    host.run("systemctl stop cotiled@ort:cpu; rm -r /etc/cotile; install -d -o carol -m 700 /run/carol")
    session = "export XDG_RUNTIME_DIR=/run/carol;"
    host.run(
        f"{session} SYSTEMD_ENVIRONMENT_GENERATOR_PATH=/nowhere setsid /lib/systemd/systemd --user >/dev/null 2>&1 &",
        "carol",
    )

    def carol(script, check=True):
        return host.run(f"{session} {script}", "carol", check)

    until(lambda: carol("systemctl --user is-active default.target", check=False).returncode == 0)
    carol("cotile systemd --user; systemctl --user daemon-reload; systemctl --user enable --now cotiled")
    carol("systemctl --user reload cotiled")
    pid = restart_under_a_client(host, "carol", lambda: carol("systemctl --user restart cotiled"), session)
    assert pid == carol("systemctl --user show --value -p MainPID cotiled").stdout.strip()
    for command in ("cotile stop", "cotile devices"):
        assert "`systemctl --user start cotiled`" in carol(command, check=False).stdout
