"""The settings, from flags, variables and the file."""

import dataclasses
import re
import subprocess
import sys
from pathlib import Path

import pytest

from cotile import InvalidArgument
from cotiled.config import load
from cotiled.config.settings import Settings

SAMPLE = """\
# A comment, with an é.
lts = true
max_store = "2GiB"
model_idle = "5m"
socket_mode = "0660"
administrators = ["root", "@0"]
cache_dir = "cache"

[models.embed]
path = "models/é.onnx"
buckets = { length = [16, 32] }
"""


@pytest.fixture
def read(tmp_path):
    def read_settings(text, environment=(), **flags):
        path = tmp_path / "cotile.toml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load.read(flags, dict(environment), str(path))

    return read_settings


def test_a_reload_needs_no_working_directory(read, tmp_path, monkeypatch):
    (gone := tmp_path / "gone").mkdir()
    monkeypatch.chdir(gone)
    gone.rmdir()
    assert read(SAMPLE, socket="/run/s").lts


def test_values_have_units_and_paths_are_relative_to_the_file(read, tmp_path):
    settings = read(SAMPLE)
    assert (settings.lts, settings.max_store, settings.model_idle, settings.socket_mode) == (True, 2 << 30, 300, 0o660)
    assert settings.administrators == ["0", "@0"]
    assert settings.cache_dir == settings.state_dir == str(tmp_path / "cache")
    assert settings.models["embed"]["path"] == str(tmp_path / "models/é.onnx")
    assert Settings.from_json(settings.to_json()) == settings


@pytest.mark.parametrize(
    "saved",
    [
        SAMPLE.encode("utf-8-sig"),
        SAMPLE.encode("utf-16"),
        SAMPLE.replace("\n", "\r\n"),
        SAMPLE.replace("max_store", "Max-Store"),
        "format = 1\n" + SAMPLE,
    ],
    ids=["BOM", "UTF-16", "CRLF", "spelt as a flag", "with its format"],
)
def test_a_file_reads_the_same_however_it_was_saved(read, saved):
    assert read(saved) == read(SAMPLE)


def test_what_check_prints_reads_back_the_same(read):
    assert read(load.show(read(SAMPLE))) == read(SAMPLE)


def test_a_flag_outranks_a_variable_which_outranks_the_file_which_outranks_oneapi(read):
    assert not read("").lts
    assert read("", {"ONEAPI_LTS": "1"}).lts
    assert not read("lts = false", {"ONEAPI_LTS": "1"}).lts
    assert read("lts = false", {"COTILE_LTS": "on"}).lts
    assert not read("lts = true", {"COTILE_LTS": "on"}, lts="off").lts
    assert read("lts = true", {"COTILE_LTS": ""}).lts


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("max_memroy = 1", "unknown key 'max_memroy'; did you mean 'max_memory'"),
        ("[limits]\nmax_store = 1", "unknown key 'limits'"),
        ("[models]\nmax_store = '1GB'", "max_store is a setting, and comes after [models]"),
        ("lts = 'maybe'", "lts: 'maybe'"),
        ("max_store = -1", "max_store: -1"),
        ("max_store = 0", "max_store: must be above 0"),
        ("max_store = '1,5GB'", "max_store: '1,5GB'"),
        ("max_connections = 1.5", "max_connections: 1.5"),
        ("max_message = '2GiB'", "max_message"),
        ("memory_pressure = 101", "memory_pressure: 101"),
        ("stop_timeout = nan", "stop_timeout: nan"),
        ("socket_mode = 660", "socket_mode: 660"),
        ("socket_group = 'no such group'", "socket_group: there is no group"),
        ("socket_group = 99999999999", "socket_group: 99999999999"),
        ("administrators = ['no such user']", "administrators: there is no user"),
        ("listen = false", "listen: False"),
        ("metrics_listen = '9090'", "metrics_listen: '9090' is not HOST:PORT"),
        ("log_level = 'loud'", "log_level: 'loud' is not one of"),
        ("models.m = {path = 'm', batchng = true}", "models.m: there is no option 'batchng'"),
        ("models.m = {device = 'cpu'}", "models.m: `path` is missing"),
        ("lts = true\nLTS = false", "lts is given twice"),
        ("format = 2", "format is 2, and this cotile reads 1"),
        ("\nlts =\u00a0true", "(at line 2, column 6): 'lts =\\xa0true'"),
        (b"\n# caf\xe9", "line 2 is not UTF-8"),
    ],
)
def test_a_bad_key_or_value_names_itself(read, text, named):
    with pytest.raises(InvalidArgument, match=re.escape(named)):
        read(text)


def test_a_bad_variable_or_flag_names_itself(read):
    with pytest.raises(InvalidArgument, match="COTILE_MAX_STORE: 'lots'"):
        read("", {"COTILE_MAX_STORE": "lots"})
    with pytest.raises(InvalidArgument, match="--max-store: 'lots'"):
        read("", max_store="lots")


def test_the_command_exits_78_for_a_bad_file_and_prints_a_good_one(tmp_path):
    path = tmp_path / "cotile.toml"
    command = [sys.executable, "-m", "cotiled", "--config", path, "--socket", "/tmp/unused", "--check"]
    path.write_text("max_memroy = 1")
    ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.returncode == 78 and f"{path}: unknown key 'max_memroy'" in ended.stderr
    path.write_text(SAMPLE)
    shown = subprocess.check_output([*command, "--native-code", "1,2", "--native-code", "@3"], text=True)
    assert "max_store = 2147483648\n" in shown and 'native_code = ["1", "2", "@3"]\n' in shown


def test_the_manual_gives_every_setting_with_its_default_and_whether_it_reloads(read):
    page = (Path(__file__).parents[2] / "docs/configuration.md").read_text()
    rows = re.findall(r"^\| `(\w+)` \| (?:`(.*?)`)?.*? ?\| (reload|restart) \|", page, re.MULTILINE)
    assert [name for name, _, _ in rows] == [field.name for field in dataclasses.fields(Settings)]
    defaults = read("")
    for name, default, when in rows:
        assert (when == "reload") == load.FIELDS[name].metadata["live"], name
        if default:
            assert read(f"{name} = {default}") == defaults, name
        else:
            assert not getattr(Settings(), name), name
