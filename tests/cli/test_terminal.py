"""Every command of `cotile`, and `cotiled`, on a terminal of 80 columns and in a pipe that is closed."""

import os
import pty
import re
import signal
import subprocess
import sys
import termios
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest
import typer.main
from hypothesis import given
from hypothesis import strategies as st

from cotile import _cli
from cotile._cli.tables import Table
from cotile_proto.hardware import INTEL, NVIDIA, accelerator_vendors
from cotile_proto.terminal import wrap
from cotiled.config import command as daemon_command
from tests import models

NAME = "sentence-transformers.paraphrase-multilingual-MiniLM-L12-v2"
FILE = "a-model-that-was-exported-with-a-long-name_quantized.onnx"
PROGRAM = "a-program-whose-name-is-rather-long-for-a-column.py"


def commands(command=None, words=()):
    command = command or typer.main.get_command(_cli.app)
    yield pytest.param(words, command, id=" ".join(words) or "cotile")
    for word, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, (*words, word))


every_command = pytest.mark.parametrize(("words", "command"), list(commands()))


def on_terminal(*arguments, main=_cli.main):
    """Runs a command in this process, and returns its exit status and what a terminal of 80 columns got."""
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 80))

    def read():
        data = b""
        with open(ours, "rb", 0) as screen, suppress(OSError):
            while more := screen.read(4096):
                data += more
        progress_bar = r"\x1b\[\?25l.*?\x1b\[\?25h"
        return re.sub(rf"{progress_bar}|\x1b\[[\d;]*[mAK]|\r", "", data.decode(), flags=re.DOTALL)

    with ThreadPoolExecutor(1) as pool, pytest.MonkeyPatch.context() as patch:
        text = pool.submit(read)
        with open(theirs, "w") as screen, pytest.raises(SystemExit) as ended:
            for name, value in {"stdout": screen, "stderr": screen, "argv": ["", *map(str, arguments)]}.items():
                patch.setattr(sys, name, value)
            patch.setenv("COLUMNS", "80")
            patch.setattr("warnings.showwarning", None)
            main()
    # Only a word that is longer than a line, or a command to copy, may be left for the terminal to continue.
    long = [line for line in text.result().splitlines() if len(line) > 80 and " " in line.strip()]
    assert not [line for line in long if "fix: pip " not in line]
    return ended.value.code or 0, text.result()


def has_whole(text, expected):
    return " ".join(expected.split()) in " ".join(text.split())


@every_command
def test_the_help_is_whole(words, command):
    status, text = on_terminal(*words, "--help")
    assert status == 0 and text.startswith(f"Usage: {' '.join(['cotile', *words])} [OPTIONS]")
    assert command.help and has_whole(text, command.help)
    for parameter in command.params:
        assert parameter.help and has_whole(text, parameter.help), parameter.name
    for word, inner in getattr(command, "commands", {}).items():
        assert has_whole(text, word + " " + inner.help.partition("\n\n")[0])


@every_command
def test_an_option_without_its_value_shows_its_syntax(words, command):
    for option in command.params:
        if option.param_type_name == "option" and not option.is_flag:
            status, text = on_terminal(*words, option.opts[0])
            syntax = re.search(r"^usage: (-\w, )?(--\S+) (\S+)", text, re.MULTILINE)
            assert status == 2 and syntax[2] in option.opts and has_whole(text, option.help), text
            assert syntax[3] == (option.metavar or syntax[2][2:].upper())


@pytest.mark.parametrize(
    ("arguments", "syntax"),
    [
        ("load m.onnx --bucket 4", "--bucket NAME=1,4,16"),
        ("load m.onnx --bucket n=many", "--bucket NAME=1,4,16"),
        ("load m.onnx --bound n=4", "--bound NAME=LOW,HIGH"),
        ("load m.onnx --dim n=x", "--dim NAME=SIZE"),
        ("load m.onnx --pad x=y", "--pad INPUT=VALUE"),
        ("compile m.onnx -o out --mode fast", "--mode aot|jit"),
        ("compile m.onnx", "-o, --output DIR"),
        ("exec --priority urgent -- true", "--priority low|normal|high"),
        ("top --interval soon", "--interval SECONDS"),
        ("cache prune --keep lots", "--keep SIZE"),
        ("unload", "cotile unload [OPTIONS] NAME"),
    ],
)
def test_a_bad_value_shows_the_options_syntax(daemon, arguments, syntax, tmp_path, monkeypatch):
    (tmp_path / "m.onnx").write_bytes(models.add())
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COTILE_ADDRESS", daemon.address)
    status, text = on_terminal(*arguments.split())
    assert status in (1, 2) and f"\nusage: {syntax}" in text, text


def test_the_daemons_help_is_whole_and_its_errors_show_one_flag():
    def main():
        daemon_command.parser().parse_args()

    status, text = on_terminal("--help", main=main)
    assert status == 0
    for action in daemon_command.parser()._actions:
        assert has_whole(text, action.help) and re.search(rf"{action.option_strings[-1]}\s", text)
    status, text = on_terminal("--max-cache", main=main)
    assert status == 2 and "\nusage: --max-cache SIZE" in text and text.count("\n") == 2
    bad = subprocess.run([sys.executable, "-m", "cotiled", "--models", "embed"], capture_output=True, text=True)
    assert bad.returncode == 78 and "\nusage: --models NAME=PATH" in bad.stderr


def test_no_report_breaks_a_long_name(daemon, tmp_path, monkeypatch):
    (path := tmp_path / FILE).write_bytes(models.add(1917))
    np.save(tmp_path / "x.npy", np.zeros(100, np.float32))
    monkeypatch.setenv("COTILE_ADDRESS", daemon.address)
    monkeypatch.setattr(sys, "argv", [PROGRAM])
    with daemon.connect("cpu"):
        for arguments, names in [
            (["load", path, "--name", NAME], [NAME]),
            (["run", NAME, tmp_path / "x.npy"], ["float32", "1917."]),
            (["status"], [NAME, PROGRAM, "sync-each-submission"]),
            (["top", "--once", "--interval", "0.1"], [NAME, PROGRAM]),
            (["cache", "list"], [FILE]),
            (["devices"], ["ort:cpu"]),
            (["doctor"], [daemon.address + ",", "ort:cpu"]),
            (["daemons"], [daemon.address]),
            (["wait"], [daemon.address]),
            (["rollback", NAME], [f"'{NAME}'"]),
            (["unload", NAME], [NAME]),
            (["run", NAME], [f"'{NAME}';"]),
        ]:
            text = on_terminal(*arguments)[1]
            assert set(names) <= {*text.split(), *text.replace(",", " ").split()}, text
            assert ("check the driver" in text) <= bool(accelerator_vendors())


@pytest.mark.parametrize("arguments", ["cotile --help", "cotile status --json", "cotiled --check", "cotiled --help"])
def test_a_closed_pipe_is_quiet(daemon, arguments):
    unread, pipe = os.pipe()
    os.close(unread)
    command, environment = [sys.executable, "-m", *arguments.split()], os.environ | {"COTILE_ADDRESS": daemon.address}
    ended = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, env=environment, text=True)
    os.close(pipe)
    assert ended.stderr == "" and ended.returncode in (0, 128 + signal.SIGPIPE)


words = st.text("ab-.", min_size=1, max_size=70)
cells = st.lists(words, min_size=1, max_size=3).map(" ".join)


@given(st.lists(st.tuples(cells, st.integers(0, 10**9), cells, cells), max_size=5), st.integers(30, 120))
def test_a_table_keeps_every_word_whole_and_in_order(rows, width):
    laid_out = Table(("NAME", "COUNT>", "DEVICE", "WHY"), rows).lay_out(width)
    for row, lines in zip(rows, laid_out[1:], strict=True):
        assert " ".join(lines).split() == " ".join(map(str, row)).split()
        assert all(len(line) <= width or " " not in line for line in lines)


def test_a_command_in_a_message_stays_on_one_line():
    assert wrap("to restart it, run `cotile stop` now", 28, "  ") == ["to restart it, run", "  `cotile stop` now"]


def test_only_gpus_and_npus_count_as_hardware(tmp_path):
    def plug(slot, vendor, kind):
        (folder := tmp_path / "sys/bus/pci/devices" / slot).mkdir(parents=True)
        (folder / "vendor").write_text(f"{vendor:#06x}\n")
        (folder / "class").write_text(f"{kind:#08x}\n")

    plug("bridge", INTEL, 0x060000)
    plug("console", 0x1A03, 0x030000)
    assert not accelerator_vendors(tmp_path)
    plug("gpu", NVIDIA, 0x030200)
    plug("npu", INTEL, 0x120000)
    assert accelerator_vendors(tmp_path) == {INTEL, NVIDIA}
