"""`cotile start` and `cotile wait`."""

import os
import subprocess
import time
import tomllib
from pathlib import Path
from typing import Annotated, Any

import typer

import cotile
from cotile._cli.common import Address, complain, running, show
from cotile._cli.formats import describe_policy
from cotile._discovery import autostart, environment, services
from cotile_proto import batch_jobs, paths
from cotile_proto.errors import InvalidArgument, Unavailable
from cotile_proto.text import listed, parse_seconds

#: The flags that `start` does not know are the daemon's.
SETTINGS: dict[str, Any] = {"ignore_unknown_options": True}
#: With one of these, `cotiled` prints something and exits.
_ONLY_PRINTING = {"--check", "--version", "-h"}


def start(
    flags: Annotated[list[str] | None, typer.Argument(metavar="FLAGS", help="Any that `cotiled --help` lists.")] = None,
    log: Annotated[
        str | None, typer.Option(metavar="FILE", help="Append the log to this file. By default it is SOCKET.log.")
    ] = None,
) -> None:
    """Start a daemon, and return when it is ready.

    In a batch job the daemon is that job's, and ends with it.
    """
    command, variables = [*autostart.daemon_command(), *(flags or ())], environment.environment()
    if _ONLY_PRINTING.intersection(command):
        raise typer.Exit(subprocess.run(command).returncode)
    wanted = _settings_of(command, variables)
    path = wanted["socket"]
    if unit := services.start_command(path):
        raise InvalidArgument(f"systemd runs the daemon at unix:{path}; run `{unit}`, or choose another --socket")
    if log:
        Path(log).touch()  # A file that cannot be written is named as the cause.

    def launch() -> autostart.Launch:
        cores = environment.cores() if batch_jobs.is_task(os.environ) else os.sched_getaffinity(0)
        return autostart.Launch(command, variables, cores, log or path + ".log", append=bool(log), folder=None)

    client, pid = autostart.start(path, launch, lambda: running(f"unix:{path}"))
    with client:
        status = client.status()
    if status["pid"] != pid:
        _check_running_one(path, status, wanted, any_will_do=not flags)
    _report(client.address, status, "is ready" if status["pid"] == pid else "was running already")
    if os.environ.get("COTILE_ADDRESS", paths.user_socket()).removeprefix("unix:") not in (path, ""):
        complain(f"for clients to find it, set COTILE_ADDRESS=unix:{path}")


def _settings_of(command: list[str], variables: dict[str, str]) -> dict[str, Any]:
    """Has the daemon's own parser check the flags, and returns all the settings that they come to."""
    checked = subprocess.run(
        [*command, "--check"], env=variables, capture_output=True, text=True, errors="surrogateescape"
    )
    if checked.returncode:
        complain(checked.stderr.strip().removeprefix("cotiled: "))
        raise typer.Exit(checked.returncode)
    return tomllib.loads(checked.stdout)


def _check_running_one(path: str, status: dict[str, Any], wanted: dict[str, Any], *, any_will_do: bool) -> None:
    """Refuses a daemon that another process started, unless it is the one that was asked for."""
    there = f"a daemon (pid {status['pid']}) is already running at unix:{path}"
    if status["draining"]:
        raise Unavailable(f"{there}, and is draining; `cotile drain` waits for its exit")
    if any_will_do:
        others = [name for name, on in status["policy"].items() if wanted.get(name) and not on]
    else:
        try:
            has = tomllib.loads(Path(paths.settings_file(path)).read_text(errors="surrogateescape"))
        except FileNotFoundError:
            raise InvalidArgument(f"{there}; stop it first") from None
        others = [name for name, value in (has | status["policy"]).items() if wanted.get(name) != value]
    if others:
        raise InvalidArgument(f"{there}, and differs in {listed(others)}; stop it first")


def wait(
    timeout: Annotated[str, typer.Option(metavar="TIME", help="How long to wait.")] = "60s", address: Address = None
) -> None:
    """Wait until the daemon is ready. It starts none."""
    seconds = parse_seconds("--timeout", timeout)
    if not (address or os.environ.get("COTILE_ADDRESS")) and batch_jobs.job_of(os.environ):
        paths.make_private_folder(os.path.dirname(paths.user_socket()))
        address = f"unix:{paths.user_socket()}"  # The job's own, even where the system's daemon answers already.
    give_up = time.monotonic() + seconds
    while True:
        try:
            with running(address) as client:
                status = client.status()
            if status["draining"]:
                raise Unavailable("the daemon is draining")
            return _report(client.address, status, "is ready")
        except cotile.Unavailable as error:
            if time.monotonic() >= give_up:
                raise Unavailable(f"no daemon was ready on {os.uname().nodename} in {seconds:g} s: {error}") from None
        time.sleep(0.1)


def _report(address: str, status: dict[str, Any], state: str) -> None:
    host = f" on {os.uname().nodename}" * bool(batch_jobs.job_of(os.environ))
    show(f"cotiled {state}{host} at {address}, pid {status['pid']}; {describe_policy(status['policy'])}")
    for warning in status["warnings"]:
        complain(f"warning: {warning}")
