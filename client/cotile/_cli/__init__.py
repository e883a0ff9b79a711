"""The `cotile` command."""

import sys
import warnings

import typer

from cotile._cli import (
    admin,
    cache,
    check,
    compiling,
    daemons,
    doctor,
    execute,
    models,
    reports,
    starting,
    top,
    trace,
    units,
)
from cotile._cli.common import complain
from cotile._cli.usage import App
from cotile_proto import __version__
from cotile_proto.errors import Error

app = App()
for _command in (
    reports.status,
    top.top,
    trace.trace,
    reports.devices,
    doctor.doctor,
    check.check,
    models.run,
    models.load,
    models.rollback,
    models.unload,
    compiling.compile,
    starting.start,
    starting.wait,
    admin.policy,
    admin.reload,
    admin.disconnect,
    admin.drain,
    admin.stop,
    daemons.daemons,
    units.systemd,
):
    app.command(context_settings=starting.SETTINGS if _command is starting.start else None)(_command)
app.command("exec", context_settings=execute.SETTINGS)(execute.execute)
app.add_typer(cache.commands, name="cache")


def _version(asked: bool) -> None:
    if asked:
        print(f"cotile {__version__}")
        raise typer.Exit


@app.callback()
def _cotile(
    version: bool = typer.Option(False, "--version", callback=_version, is_eager=True, help="Show the version."),
) -> None:
    """Share an accelerator tile among many processes, through the cotile daemon."""


def main() -> None:
    warnings.showwarning = lambda message, *_, **__: complain(f"warning: {str(message).removeprefix('cotile: ')}")
    try:
        app(prog_name="cotile")
    except Error as error:
        complain(str(error))
        sys.exit(1)
    except OSError as error:  # A path that this user may not use, or a working directory that is gone.
        gone = isinstance(error, FileNotFoundError) and not error.filename
        complain("the working directory no longer exists" if gone else str(error))
        sys.exit(1)
