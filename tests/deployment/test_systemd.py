"""The units, as `cotile systemd` installs them into a temporary root. tests/systemd runs them."""

import fnmatch
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from cotile._discovery import services
from cotiled.config import load

SHIPPED = Path(__file__).parents[2] / "systemd"
SYSTEM, TEMPLATE = "etc/systemd/system/cotiled.service", "etc/systemd/system/cotiled@.service"
USER = "config/systemd/user/cotiled.service"
NVIDIA = "etc/systemd/system/cotile-nvidia.service"


def needs(*programs):
    return pytest.mark.skipif(not all(map(shutil.which, programs)), reason=f"needs {' and '.join(programs)}")


def run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


def install(root, *flags):
    environment = os.environ | {"XDG_CONFIG_HOME": "/config"}
    return run(sys.executable, "-m", "cotile", "systemd", "--root", root, *flags, env=environment, umask=0o077)


def values(unit, key):
    return re.findall(rf"^{key}=(.*)$", unit, re.MULTILINE)


@pytest.fixture(scope="module")
def root():
    with tempfile.TemporaryDirectory(prefix="cotile-") as folder:  # A socket's path must be short.
        os.chmod(folder, 0o755)
        for flags in ((), ("--user",)):
            result = install(folder, *flags)
            assert result.returncode == 0, result.stderr
        yield Path(folder)


@needs("systemd-analyze")
@pytest.mark.parametrize("unit", [SYSTEM, TEMPLATE, USER, NVIDIA])
def test_systemd_finds_nothing_wrong(root, unit, tmp_path):
    scope = "--user" if unit == USER else "--system"
    environment = os.environ | {"XDG_RUNTIME_DIR": str(tmp_path)}
    result = run("systemd-analyze", scope, "verify", "--recursive-errors=no", root / unit, env=environment)
    assert (result.returncode, "cotile" in result.stderr) == (0, False), result.stderr


@needs("systemd-analyze")
@pytest.mark.parametrize("unit", [SYSTEM, TEMPLATE])
def test_the_exposure_is_2_0_or_better(root, unit):
    result = run("systemd-analyze", "security", "--offline=true", root / unit)
    assert float(re.search(r"exposure level for \S+ ([\d.]+)", result.stdout)[1]) <= 2.0


def test_the_device_filter_admits_every_class_that_gpu_drivers_register(root):
    unit = (root / SYSTEM).read_text()
    patterns = [line.removesuffix(" rw") for line in values(unit, "DeviceAllow")]
    for name in ("drm", "accel", "kfd", "nvidia", "nvidiactl", "nvidia-frontend", "nvidia-uvm", "nvidia-caps"):
        assert any(fnmatch.fnmatch(f"char-{name}", pattern) for pattern in patterns), name
    assert all(Path(NVIDIA).name in values(unit, key)[0].split() for key in ("Wants", "After"))


def test_the_template_differs_from_the_system_unit_only_in_its_places():
    one, other = (set((SHIPPED / Path(name).name).read_text().splitlines()) for name in (SYSTEM, TEMPLATE))
    differing = {line.partition("=")[0] for line in one ^ other if not line.startswith("#")}
    assert differing == {"Description", "ExecStart", "ExecReload", "EnvironmentFile", "StateDirectory"}


@needs("systemd-sysusers")
@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_sysusers_makes_a_user_that_may_open_the_devices(root):
    assert run("systemd-sysusers", f"--root={root}").returncode == 0
    assert (root / "etc/passwd").read_text().startswith("cotile:")
    assert re.findall(r"^(\w+):.*:cotile$", (root / "etc/group").read_text(), re.MULTILINE) == ["render", "video"]
    assert re.search(r"^cotile-kernels:.*:$", (root / "etc/group").read_text(), re.MULTILINE)


def test_the_configuration_is_valid_with_every_example_switched_on(root, tmp_path):
    (tmp_path / "token").write_text("a-token-of-some-length")
    text = re.sub(r"^#(?=[\w\[])", "", (root / "etc/cotile/cotile.toml").read_text(), flags=re.MULTILINE)
    (tmp_path / "all.toml").write_text(
        re.sub('"@adm"|"users"|"@cotile-kernels"', '"0"', text.replace("/etc/cotile", str(tmp_path)))
    )
    settings = load.read({}, {}, str(tmp_path / "all.toml"))
    assert settings.lts and settings.models["embed"]["batching"]


def test_installing_again_keeps_the_configuration_and_follows_the_program(tmp_path):
    (program := tmp_path / "100% mine/bin/cotiled").parent.mkdir(parents=True)
    assert "--cotiled" in install(tmp_path, "--cotiled", program).stderr
    program.touch(0o755)
    (config := tmp_path / "etc/cotile/cotile.toml").parent.mkdir(parents=True)
    config.write_text("lts = true")
    program.parent.chmod(0o700)
    done = install(tmp_path, "--cotiled", program)
    assert f"kept {config}" in done.stdout and "chmod -R a+rX" in done.stderr
    assert config.read_text() == "lts = true"
    [command] = values((tmp_path / SYSTEM).read_text(), "ExecStart")
    assert shlex.split(command)[0].replace("%%", "%") == str(program)


def test_a_users_unit_has_their_socket_only_where_their_manager_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    (tmp_path / "config/systemd/user/default.target.wants/cotiled.service").mkdir(parents=True)
    assert not services.start_command(own := f"{tmp_path}/cotile/cotile.sock")
    (tmp_path / "systemd").mkdir()
    assert services.start_command(own) == "systemctl --user start cotiled"
    assert not services.start_command(f"{tmp_path}/cotile/job-7.sock")
