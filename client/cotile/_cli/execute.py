"""`cotile exec`."""

import dataclasses
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

import cotile
from cotile._cli.common import Address, Device, complain, pairs
from cotile._discovery import exec_settings, options
from cotile._discovery.autostart import has_daemon
from cotile._ort.fallback import safety_policy
from cotile_proto.errors import InvalidArgument
from cotile_proto.options import load_options

#: Whatever follows the command's name is the command's.
SETTINGS: dict[str, Any] = {"allow_interspersed_args": False}


def _deaf_flag(command: list[str]) -> str | None:
    """The flag, if any, that makes the command's Python skip the hook. A script's first line may have it."""
    with suppress(OSError), open(shutil.which(command[0]) or "", "rb") as file:
        if (line := file.readline(256)).startswith(b"#!") and b"python" in line:
            command = os.fsdecode(line[2:]).split()
    if not os.path.basename(command[0]).startswith("python"):
        return None
    words = iter(command[1:])
    for word in words:
        if found := re.match(r"-[^-cmWX]*?([EIS])", word):
            return f"-{found[1]}"
        if word in ("-W", "-X"):
            next(words, None)
        elif not re.fullmatch(r"-([^-cmWX]+|[WX].+)", word):  # The program's own arguments follow.
            break
    return None


def _start_watcher() -> str | None:
    """Starts the process that warns of a command that was not served, if it can. Returns its folder of marks."""
    with suppress(OSError):
        ended, marks = os.pidfd_open(os.getpid()), tempfile.mkdtemp(prefix="cotile-exec-")
        for name in ("unserved", "library"):
            Path(marks, name).touch()
        watcher = os.path.join(exec_settings.HOOK, "cotile_watcher.py")
        subprocess.run(
            [sys.executable, "-I", "-S", watcher, marks, str(os.getpid()), str(ended)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[ended],
            cwd="/",
            start_new_session=True,
        )
        return marks
    return None


def execute(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="The program, with its arguments.")],
    device: Device = None,
    batching: Annotated[bool, typer.Option("--batching", help="Let concurrent requests be batched.")] = False,
    bucket: Annotated[
        list[str] | None, typer.Option(metavar="NAME=1,4,16", help="Pad a dimension to these, where a model has it.")
    ] = None,
    priority: Annotated[str | None, typer.Option(metavar="low|normal|high", help="Its requests' priority.")] = None,
    address: Address = None,
    strict: Annotated[bool, typer.Option("--strict", help="Fail where a session would run in-process.")] = False,
    only: Annotated[
        list[str] | None, typer.Option(metavar="GLOB", help="Serve only the models whose path matches.")
    ] = None,
    skip: Annotated[list[str] | None, typer.Option(metavar="GLOB", help="Leave matching models in-process.")] = None,
) -> None:
    """Run a Python program, and all that it starts, with its onnxruntime sessions served by the daemon."""
    _, serving = load_options({"buckets": pairs("--bucket", bucket)})
    buckets = {dim: list(each.sizes) for dim, each in serving.buckets.items()}
    if empty := [dim for dim, sizes in buckets.items() if not sizes]:
        raise InvalidArgument(f"--bucket takes sizes, such as {empty[0]}=1,4,16")
    target = options.resolve({"address": address, "priority": priority, "tile": 0})
    if device:  # A wrong name is told now, not from deep inside the program.
        cotile.connect(address, device, tile=0).close()
    policy = safety_policy(dataclasses.replace(target, autostart=False))
    if flag := _deaf_flag(command):
        skipped = f"Python's {flag} skips cotile's hook, so sessions would run in-process; start it without"
        if strict or policy:
            raise InvalidArgument(skipped)
        complain(f"warning: {skipped}")
    marks = _start_watcher()
    given = {
        "COTILE_ADDRESS": target.address,
        "COTILE_DEVICE": device,
        "COTILE_PRIORITY": priority,
        exec_settings.SETTINGS: exec_settings.ExecSettings(only or [], skip or [], buckets).to_json(),
        exec_settings.BATCHING: "1" if batching else None,
        exec_settings.STRICT: "--strict" if strict else policy,
        exec_settings.PYTHON: sys.executable if has_daemon() else None,
        exec_settings.MARKS: marks,
        "PYTHONPATH": os.pathsep.join(filter(None, (exec_settings.HOOK, os.environ.get("PYTHONPATH")))),
    }
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and the command would inherit that.
        signal.signal(number, signal.SIG_DFL)
    try:
        # The command becomes this process, so its exit status and its signals are its own.
        os.execvpe(command[0], command, os.environ | {name: value for name, value in given.items() if value})
    except (OSError, ValueError) as error:
        if marks:
            Path(marks, "unserved").unlink()
        complain(f"{command[0]!r} cannot be run: {getattr(error, 'strerror', error)}")
        raise typer.Exit(127 if isinstance(error, FileNotFoundError) else 126) from None
