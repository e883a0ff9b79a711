"""`cotile exec`."""

import os
import signal
import sys
from typing import Annotated, Any

import typer

import cotile
from cotile import _target
from cotile._autostart import has_daemon
from cotile._cli.common import Address, Device, complain

#: Whatever follows the command's name is the command's.
SETTINGS: dict[str, Any] = {"allow_interspersed_args": False}


def execute(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...")],
    device: Device = None,
    batching: Annotated[bool, typer.Option("--batching", help="Let concurrent requests be merged.")] = False,
    priority: Annotated[str | None, typer.Option(help="low, normal or high.")] = None,
    address: Address = None,
) -> None:
    """Run a Python program, and all that it starts, with its onnxruntime sessions served by the daemon."""
    target = _target.resolve({"address": address, "priority": priority, "tile": 0})
    if device:  # A wrong name is told now, not from deep inside the program.
        cotile.connect(address, device, tile=0).close()
    given = {
        "COTILE_ADDRESS": target.address,
        "COTILE_DEVICE": device,
        "COTILE_PRIORITY": priority,
        _target.EXEC_BATCHING: "1" if batching else None,
        _target.EXEC_PYTHON: sys.executable if has_daemon() else None,
        "PYTHONPATH": os.pathsep.join(filter(None, (_target.EXEC_HOOK, os.environ.get("PYTHONPATH")))),
    }
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and the command would inherit that.
        signal.signal(number, signal.SIG_DFL)
    try:
        # The command becomes this process, so its exit status and its signals are its own.
        os.execvpe(command[0], command, os.environ | {name: value for name, value in given.items() if value})
    except (OSError, ValueError) as error:
        complain(f"{command[0]!r} cannot be run: {getattr(error, 'strerror', error)}")
        raise typer.Exit(127 if isinstance(error, FileNotFoundError) else 126) from None
